-- The operations of a batch, and the short paths for keys with no line. Follows counter.lua.
--
-- KEYS, after the counter: each operation's lock key. Arguments are what a batch costs most, so
-- each operation has no other of its own.
-- ARGV[3]: the operations' claim ids, joined.
-- ARGV[4]: their terms, as "<how many in a row> <terms>," for each run of equal ones.
-- ARGV[5]: the number of leading withdrawals.

local sub, ids = string.sub, ARGV[3]
local count, withdrawals = #ids / 32, tonumber(ARGV[5])

local function id_of(index)
  return sub(ids, 32 * index - 31, 32 * index)
end

-- Adds an answer to the reply. `ok` and what follows it are from pcall: one bad key fails alone.
local function report(index, failed, ok, status, value)
  if not ok then status, value = failed, type(status) == 'table' and status.err or status end
  local length = #reply
  reply[length + 1], reply[length + 2], reply[length + 3] = index, status, value
end

-- Never shortens the lease. Returns whether the key was still there.
local function extend(lock, lease)
  local lasts = call('PTTL', lock)
  return call('PEXPIRE', lock, lasts > tonumber(lease) and digits(lasts) or lease) == 1
end

-- Whether any key of this batch has a line. Mostly none has, and often no key at all.
local any_line = false
if not now then read_clock() end
if count > 0 and lines_until >= now then
  local lines = {}
  for index = 1, count do lines[index] = LINE .. KEYS[index + 1] end
  any_line = call('EXISTS', unpack(lines)) > 0
end

-- The operations left for the long path, as (index, terms, whether the key may have a line) in a
-- row. Once a key has one, its later operations are left too, and so keep their order.
local left, is_left = {}, {}

-- Takes all the keys of a run, if all are idle and distinct. It names each twice, which for a long
-- name costs more than it saves.
local function take_all(from, last, tail, lease)
  local entries, length, seen = {}, 0, {}
  for index = from, last do
    local lock = KEYS[index + 1]
    if seen[lock] or is_left[lock] or #lock > 256 then return false end
    seen[lock], entries[length + 1], entries[length + 2] = true, lock, id_of(index) .. tail
    length = length + 2
  end
  if redis.pcall('MSETNX', unpack(entries)) ~= 1 then return false end
  local expiry = digits(now + lease)
  for index = from, last do call('PEXPIREAT', KEYS[index + 1], expiry) end
  return true
end

-- `read_terms` turns text into a table, and `tail_for` gives the end of a lock's value if such a
-- claim may simply take an idle key. Returns whether one did. Terms may bring a `short_path` of
-- their own, which returns true if it served the operation. If it fails, the long path says why.
local function run_short_paths(read_terms, tail_for)
  local finished, finished_count, last, took_idle, values = {}, 0, 0, false
  local find, try = string.find, redis.pcall

  for length, text in string.gmatch(ARGV[4], '(%d+) ([^,]*),') do
    local terms, from = read_terms(text), last + 1
    last = last + length
    local withdraws = from <= withdrawals and not terms.takes_long_path
    local tail, short_path = from > withdrawals and tail_for(terms), terms.short_path
    if tail and last > from and not any_line and take_all(from, last, tail, terms.lease) then
      took_idle, from = true, last + 1
    end

    for index = from, last do
      local lock = KEYS[index + 1]
      local lined = is_left[lock] or any_line and call('EXISTS', LINE .. lock) == 1
      local value = tail and not lined and id_of(index) .. tail
      local set = value and try('SET', lock, value, 'NX', 'PX', terms.lease)
      if set and set.ok then
        took_idle = true
      elseif withdraws and not lined then
        -- Nobody waits, so one DEL serves the whole batch.
        values = values or call('MGET', unpack(KEYS, 2, withdrawals + 1))
        if values[index] and find(values[index], id_of(index), 1, true) == 1 then
          finished_count = finished_count + 1
          finished[finished_count] = lock
        end
      elseif lined or not short_path or select(2, pcall(short_path, index, terms)) ~= true then
        local at = #left
        left[at + 1], left[at + 2], left[at + 3], is_left[lock] = index, terms, lined, true
      end
    end
    if last == withdrawals and finished_count > 0 then call('DEL', unpack(finished)) end
  end
  return took_idle
end

