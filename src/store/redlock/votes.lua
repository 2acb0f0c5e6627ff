-- One node's votes on a ballot. Follows batch.lua and wants.lua.
--
-- ARGV, from the sixth: the number to raise the counter to, the instance's usual lease in
-- milliseconds, the founders.
-- Terms are "<withdraw|renew|take|restore> <x|s|permits> <lease ms> <slot> <ticket, if it waits>".
--
-- The reply goes on with the counter as it was, the time, the server's run id and the founders,
-- then (index, status, value) for each step whose answer is not a yes for slot 0.

local NO, YES, MISMATCH, ABSTAINS, FAILED = 0, 1, 2, 3, 4
-- A permit's slot stands in the line key as "<id>#", at the score FIRST_SLOT - slot.
local FIRST_SLOT = -2

local number, usual_lease = ARGV[6], tonumber(ARGV[7])
local raises = count == 0
if not now then read_clock() end
reply[3], reply[4], reply[5], reply[6] = reply[1] > 0 and reply[1] or micros, micros, '', ''

-- A loss of data stops new votes here, but not the repair of a valid hold.
local lost_data = closed
closed = false

-- The founders are the run ids of the nodes when none had ever voted. They have forgotten nothing.
local founders_key, founders, is_founder, uptime = KEYS[1] .. ':founders'
if count == 0 or count > withdrawals then
  local info = call('INFO', 'server')
  local run_id = string.match(info, 'run_id:(%x+)')
  uptime = (string.match(info, 'uptime_in_seconds:(%-?%d+)') - 1) * 1000 + now % 1000
  founders = call('GET', founders_key)
  if not founders and ARGV[8] ~= '' then
    founders = ARGV[8]
    call('SET', founders_key, founders)
  end
  is_founder = founders and string.find(founders, run_id, 1, true)
  reply[5], reply[6] = run_id, founders or ''
end

-- Any other node may have forgotten a lease from before its start.
local function may_vote(terms)
  if lost_data or not is_founder and uptime < math.max(terms.lease, usual_lease) then return false end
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
  add_to_line(key, FIRST_SLOT - slot, id .. '#')
  keep_line_until(key, now + terms.lease)
end

local function place(key, id, terms, slot)
  if key.holder then
    grant(key, id, terms.mode, now + terms.lease)
  else
    key.holder, key.mode, key.grant = id, terms.mode, number
    write_lock(key, 'PX', terms.lease)
  end
  if terms.permits then take_slot(key, id, terms, slot) end
  return YES, slot
end

local actions = {}

-- With a ticket it undoes a minority, and the instance goes on wanting the key.
function actions.withdraw(key, id, terms)
  if key.holder == id then
    call('DEL', key.lock)
    key.holder = nil
  elseif key.holder == GROUP and call('ZREM', key.line, id) > 0 then
    fit_group(key)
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
  elseif key.holder ~= id or not extend(key.lock, terms.lease) then
    return NO, 0
  elseif key.mode == 'x' and terms.mode == 's' then
    key.mode = 's'
    write_lock(key, 'KEEPTTL')
    wake(key, id, terms)
  end
  if not terms.permits then return YES, 0 end
  local score = call('ZSCORE', key.line, id .. '#')
  if not score then return NO, 0 end
  keep_line_until(key, now + terms.lease)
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
  if not may_join(key, terms.mode) then return NO, 0 end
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
  if not has_slot or not may_join(key, terms.mode) then return NO, 0 end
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
  local key = load_live(KEYS[index + 1], lined)
  local status, value = actions[terms.action](key, id_of(index), terms)
  -- Only wants can be left in the line of a key that nobody holds.
  if key.has_line and not key.holder then call('PEXPIRE', key.line, WANT_LASTS) end
  return status, value
end

local took_idle = run_short_paths(read_terms, tail_for)
for at = 1, #left, 3 do
  local index = left[at]
  local ok, status, value = pcall(apply, index, left[at + 1], left[at + 2])
  if not ok or status ~= YES or value ~= 0 then report(index, FAILED, ok, status, value) end
  raises = raises or index > withdrawals and status ~= NO
end

local raised = math.max(reply[3], tonumber(number))
if count == 0 then
  -- An empty ballot is also the test that the node can write.
  write_number(raised)
elseif (raises or took_idle) and raised > reply[1] then
  pcall(write_number, raised)
end
return reply
