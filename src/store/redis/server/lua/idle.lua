-- The short paths within one slot, for keys with no line. Lock keys follow the counter in KEYS.
--
-- `read_terms` turns text into a table. `tail_for` gives the end of a lock's value if such a claim
-- may simply take an idle key. Terms may bring a `short_path` of their own, which gets the lock's
-- value and returns true if it served the operation. If it fails, the long path says why.
-- Returns whether a claim took an idle key.

local clock, batch, counter, record, read_terms, tail_for = ...
local call, try, find, KEYS = redis.call, redis.pcall, string.find, KEYS
local id_of, is_left, withdrawals = batch.id_of, batch.is_left, batch.withdrawals
local LINE = counter.prefix .. 'line:'

-- Whether any key of this batch has a line. Mostly none has, and often no key at all.
local any_line = false
if batch.count > 0 and counter.lines_until >= clock.now then
  local lines = {}
  for index = 1, batch.count do lines[index] = LINE .. KEYS[index + 1] end
  any_line = call('EXISTS', unpack(lines)) > 0
end

-- Takes all the keys of a run, if all are idle and distinct. It names each twice, which for a long
-- name costs more than it saves.
local function take_all(from, last, tail, expiry)
  local entries, length, seen = {}, 0, {}
  for index = from, last do
    local lock = KEYS[index + 1]
    if seen[lock] or is_left[lock] or #lock > 256 then return false end
    seen[lock], entries[length + 1], entries[length + 2] = true, lock, id_of(index) .. tail
    length = length + 2
  end
  if record and record.has_any(unpack(KEYS, from + 1, last + 1)) then return false end
  if try('MSETNX', unpack(entries)) ~= 1 then return false end
  for at = 1, length, 2 do
    call('PEXPIREAT', entries[at], expiry)
    if record then record.put(entries[at], nil, entries[at + 1], expiry) end
  end
  return true
end

local finished, finished_count, last, took_idle = {}, 0, 0, false
for length, text in batch.runs do
  local terms, from = read_terms(text), last + 1
  last = last + length
  local withdraws = from <= withdrawals and not terms.takes_long_path
  local tail, short_path = from > withdrawals and tail_for(terms), terms.short_path
  local expiry = tail and (record or last > from) and clock.digits(clock.now + terms.lease)
  if tail and last > from and not any_line and take_all(from, last, tail, expiry) then
    took_idle, from = true, last + 1
  end

  local values
  for index = from, last do
    local lock, served = KEYS[index + 1], false
    local lined = is_left[lock] or any_line and call('EXISTS', LINE .. lock) == 1
    if lined then
      served = false
    elseif tail then
      local value = not (record and record.get(lock)) and id_of(index) .. tail
      local set = value and try('SET', lock, value, 'NX', 'PX', terms.lease)
      served = set and set.ok
      took_idle = took_idle or served
      if served and record then record.put(lock, nil, value, expiry) end
    elseif withdraws or short_path then
      values = values or call('MGET', unpack(KEYS, from + 1, last + 1))
      local value = values[index - from + 1]
      if short_path then
        served = select(2, pcall(short_path, index, lock, value, terms)) == true
      elseif value and find(value, id_of(index), 1, true) == 1 then
        -- Nobody waits, so one DEL serves the whole batch.
        served, finished_count = true, finished_count + 1
        finished[finished_count] = lock
        if record then record.drop(lock) end
      else
        served = not (record and record.get(lock))
      end
    end
    if not served then batch.leave(index, lock, terms, lined) end
  end
  if last == withdrawals and finished_count > 0 then call('DEL', unpack(finished)) end
end
return took_idle
