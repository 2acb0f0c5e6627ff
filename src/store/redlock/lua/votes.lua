-- The script for one node's votes on a ballot.
--
-- KEYS: the counter, then each step's lock key.
-- ARGV, from the seventh: the number to raise the counter to, the instance's usual lease in
-- milliseconds, the founders.
-- Terms are "<withdraw|renew|take|restore> <x|s|permits> <lease ms> <slot> <ticket, if it waits>".
--
-- The reply goes on with the counter as it was, the time, the server's run id, the founders, 1 if an
-- empty ballot finds that the node abstains, then (index, status, value) for each step whose answer
-- is not a yes for slot 0.

local clock = load_clock()
local call, digits, now, micros = redis.call, clock.digits, clock.now, clock.micros
local Counter = load_counter(clock)
local counter, reply = Counter.open(KEYS[1])
-- A permit's slot must outlast an eviction too, so the whole line is recorded.
local record = ARGV[3] ~= '' and load_record(clock, counter.prefix .. 'holds', '-inf')
local batch = load_batch(reply)
local count, withdrawals, left = batch.count, batch.withdrawals, batch.left
local Line = load_line(clock, Counter, record)
local GROUP, grant, has_room = Line.GROUP, Line.grant, Line.has_room
local wants = load_wants(clock, Line)
local want, wake = wants.add, wants.wake

local NO, YES, MISMATCH, ABSTAINS = 0, 1, 2, 3
-- A permit's slot stands in the line key as "<id>#", at the score FIRST_SLOT - slot.
local FIRST_SLOT = -2

local number, usual_lease = ARGV[7], tonumber(ARGV[8])
local raises = count == 0
reply[3], reply[4], reply[5], reply[6] = counter.last > 0 and counter.last or micros, micros, '', ''
reply[7] = 0

-- The founders are the run ids of the nodes when none had ever voted. They have forgotten nothing.
local founders_key, founders, is_founder, uptime = KEYS[1] .. ':founders'
if count == 0 or count > withdrawals then
  local info = call('INFO', 'server')
  local run_id = string.match(info, 'run_id:(%x+)')
  uptime = (string.match(info, 'uptime_in_seconds:(%-?%d+)') - 1) * 1000 + now % 1000
  founders = call('GET', founders_key)
  if not founders and ARGV[9] ~= '' then
    founders = ARGV[9]
    call('SET', founders_key, founders)
  end
  is_founder = founders and string.find(founders, run_id, 1, true)
  reply[5], reply[6] = run_id, founders or ''
end

-- Any other node may have forgotten a lease from before its start. That, or a loss of data, stops
-- new votes, but not the repair of a valid hold.
local function abstains(lease)
  return counter.closed or not is_founder and uptime < math.max(lease, usual_lease)
end

local function may_vote(terms)
  if abstains(terms.lease) then return false end
  if not founders then
    call('SET', founders_key, 'none')
    founders = 'none'
  end
  return true
end

local function group_expiry(key, id)
  return key.holder == GROUP and tonumber(call('ZSCORE', key.line, id))
end

local function holds(key, id)
  return key.holder == id or group_expiry(key, id)
end

local function slot_is_free(key, slot)
  local score = digits(FIRST_SLOT - slot)
  local member = call('ZRANGEBYSCORE', key.line, score, score)[1]
  if member and holds(key, string.sub(member, 1, 32)) then return false end
  if member then call('ZREM', key.line, member) end
  return true
end

local function take_slot(key, id, terms, slot)
  Line.add(key, FIRST_SLOT - slot, id .. '#')
  Line.keep_until(key, now + terms.lease)
end

local function place(key, id, terms, slot)
  grant(key, id, terms.mode, now + terms.lease, number)
  if terms.permits then take_slot(key, id, terms, slot) end
  return YES, slot
end

local actions = {}

-- With a ticket it undoes a minority, and the instance goes on wanting the key.
function actions.withdraw(key, id, terms)
  if key.holder == id then
    Line.free(key)
  elseif key.holder == GROUP and call('ZREM', key.line, id) > 0 then
    Line.fit_group(key)
  elseif terms.ticket then
    return YES, 0
  end
  if terms.permits then call('ZREM', key.line, id .. '#') end
  wake(key, id, terms)
  if terms.ticket then want(key, id, terms) end
  return YES, 0
end

function actions.renew(key, id, terms)
  local expiry = group_expiry(key, id)
  if expiry then
    grant(key, id, key.mode, math.max(expiry, now + terms.lease))
  elseif key.holder ~= id or not batch.extend(key.lock, terms.lease) then
    return NO, 0
  elseif key.mode == 'x' and terms.mode == 's' then
    key.mode = 's'
    Line.write_lock(key)
    wake(key, id, terms)
  end
  Line.changed(key)
  if not terms.permits then return YES, 0 end
  local score = call('ZSCORE', key.line, id .. '#')
  if not score then return NO, 0 end
  Line.keep_until(key, now + terms.lease)
  return YES, FIRST_SLOT - score
end

function actions.take(key, id, terms)
  if holds(key, id) then return actions.renew(key, id, terms) end
  if not may_vote(terms) then return ABSTAINS, 0 end
  if key.holder and terms.permits and tonumber(key.mode) and key.mode ~= terms.mode then
    return MISMATCH, tonumber(key.mode)
  end
  if terms.ticket and not wake(key, id, terms) then
    want(key, id, terms)
    return NO, 0
  end
  if not has_room(key, terms.mode) then return NO, 0 end
  local slot = terms.slot
  while terms.permits and not slot_is_free(key, slot) do slot = (slot + 1) % terms.permits end
  return place(key, id, terms, slot)
end

-- Puts back a claim that a majority has just renewed.
function actions.restore(key, id, terms)
  local has_slot = not terms.permits or slot_is_free(key, terms.slot)
  if holds(key, id) then
    if terms.permits and has_slot then take_slot(key, id, terms, terms.slot) end
    return actions.renew(key, id, terms)
  end
  if not has_slot or not has_room(key, terms.mode) then return NO, 0 end
  return place(key, id, terms, terms.slot)
end

local function read_terms(text)
  local action, mode, lease, slot, ticket = string.match(text, '^(%a+) (%w+) (%d+) (%d+) (%d*)$')
  local terms = { action = action, mode = mode, lease = lease, slot = tonumber(slot) }
  terms.permits, terms.ticket = tonumber(mode), ticket ~= '' and ticket
  terms.takes_long_path = terms.ticket
  return terms
end

local function tail_for(terms)
  if terms.action ~= 'take' or terms.permits then return end
  local ok, votes = pcall(may_vote, terms)
  return ok and votes and '/' .. terms.mode .. '/' .. number
end

local function apply(index, terms, lined)
  local key = Line.load(counter, KEYS[index + 1], lined)
  Line.drop_expired_holders(key)
  local status, value = actions[terms.action](key, batch.id_of(index), terms)
  -- Only wants can be left in the line of a key that nobody holds.
  if key.has_line and not key.holder then call('PEXPIRE', key.line, wants.LASTS) end
  return status, value
end

local took_idle = load_idle(clock, batch, counter, record, read_terms, tail_for)
for at = 1, #left, 3 do
  local index = left[at]
  local ok, status, value = pcall(apply, index, left[at + 1], left[at + 2])
  if not ok or status ~= YES or value ~= 0 then batch.report(index, ok, status, value) end
  raises = raises or index > withdrawals and status ~= NO
end

local raised = math.max(reply[3], tonumber(number))
if count == 0 then
  -- An empty ballot is also the test that the node can write.
  Counter.write(counter, raised)
  reply[7] = abstains(0) and 1 or 0
elseif (raises or took_idle) and raised > counter.last then
  pcall(Counter.write, counter, raised)
end
if record then record.save() end
reply[1] = counter.last
return reply
