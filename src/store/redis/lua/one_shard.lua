-- The script for a batch on all the slots of one shard of a cluster. It declares no keys, and each
-- of its commands stays within a slot. An operation whose slot is elsewhere fails alone.
--
-- ARGV[7]: the hash tag of the witness, the slot whose counter shows the shard's loss of data.
-- ARGV[8]: the hash tags of the operations' slots, joined.
-- ARGV, from the ninth: their lock keys.
--
-- The reply is that of one_slot.lua.

local call, ARGV = redis.call, ARGV
local clock = load_clock()
local now = clock.now
local Counter = load_counter(clock)

local function counter_of(tag)
  return 'tower-lock:' .. tag .. '_grants'
end

-- A witness that is on its way to another shard must not stop this one.
local has_witness, witness, reply = pcall(Counter.open, counter_of(ARGV[7]))
if not has_witness then
  local failure = type(witness) == 'table' and witness.err or witness
  if not string.find(failure, 'non local', 1, true) then return { err = failure } end
  witness, reply = Counter.parse(counter_of(ARGV[7])), { 0, 0 }
end
local main = has_witness and witness.prefix .. 'holds'
local record = ARGV[3] ~= '' and load_record(clock, main, '0')
local batch, renewed = load_batch(reply), {}
local id_of, is_left = batch.id_of, batch.is_left
local read_terms = load_terms(clock, batch, record, renewed)

-- Grants of different keys can share a number. It is on the witness too, so that a shard that goes
-- back to an older copy of its data is noticed.
local number, number_text
local function draw_number()
  if number then return end
  number_text = has_witness and Counter.advance(witness) or clock.digits(clock.micros)
  number = tonumber(number_text)
end

-- The slots whose counter has the batch's number, with the time that none of their lines outlasts.
local numbered = { [ARGV[7]] = has_witness and witness.lines_until or nil }

local function take(index, lock, tag, terms, second)
  draw_number()
  local lines_until = numbered[tag]
  if not lines_until then
    local key = counter_of(tag)
    local text = call('GET', key) or '0 ' .. number_text .. ' 0 0'
    local last, rest, until_text = string.match(text, '^(%d+)( %d+ 0 (%d+))$')
    if not last or tonumber(last) >= number then return false end
    call('SET', key, number_text .. rest)
    lines_until = tonumber(until_text)
    numbered[tag] = lines_until
  end
  if lines_until >= now and call('EXISTS', 'tower-lock:' .. tag .. '_line:' .. lock) == 1 then
    return false
  end
  if record and record.get(lock, second) then return false end
  local value = id_of(index) .. '/' .. terms.mode .. '/' .. number_text
  if not call('SET', lock, value, 'NX', 'PX', terms.lease) then return false end
  if record then record.put(lock, second, value, clock.digits(now + terms.lease)) end
  return true
end

local function withdraw(index, lock, tag, _, second)
  if call('EXISTS', 'tower-lock:' .. tag .. '_line:' .. lock) == 1 then return false end
  if string.sub(call('GET', lock) or '', 1, 32) ~= id_of(index) then return false end
  call('DEL', lock)
  if record then record.drop(lock, second) end
  return true
end

local function renew(index, lock, _, terms, second)
  return terms.short_path(index, lock, call('GET', lock), terms, second)
end

local function second_of(tag)
  return record and 'tower-lock:' .. tag .. '_holds' or nil
end

local next_tag, tags, last = string.gmatch(ARGV[8], '%b{}'), {}, 0
for length, text in batch.runs do
  local terms, from = read_terms(text), last + 1
  last = last + length
  local short_path = from <= batch.withdrawals and withdraw
    or terms.short_path and renew
    or terms.places and not witness.closed and take
  for index = from, last do
    local lock, tag = ARGV[index + 8], next_tag()
    local tries = short_path and not is_left[lock]
    if not tries or select(2, pcall(short_path, index, lock, tag, terms, second_of(tag))) ~= true then
      tags[index] = tag
      batch.leave(index, lock, terms, true)
    end
  end
end
reply[3], reply[4] = number or 0, table.concat(renewed, ' ')

if #batch.left > 0 then
  pcall(draw_number)
  local Line = load_line(clock, Counter, record)
  local counters = { [ARGV[7]] = has_witness and witness or nil }
  load_claims(clock, batch, Counter, Line, witness, function(index)
    local tag, lock = tags[index], ARGV[index + 8]
    local counter = counters[tag] or Counter.parse(counter_of(tag), call('GET', counter_of(tag)))
    counters[tag] = counter
    counter.closed = counter.closed or witness.closed
    counter.closed_until = math.max(counter.closed_until, witness.closed_until)
    -- In a slot that is half moved, this fails before anything is written.
    local has_line = call('EXISTS', counter.prefix .. 'line:' .. lock) == 1
    return Line.load(counter, lock, has_line, second_of(tag))
  end)
end
if record then record.save() end
reply[1] = witness.last
return reply
