-- What the scripts for batches have in common. Follows line.lua.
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

-- Whether any key of this batch has a line. Mostly none has, and often no key at all.
local any_line = false
if not now then read_clock() end
if count > 0 and lines_until >= now then
  local lines = {}
  for index = 1, count do lines[index] = LINE .. KEYS[index + 1] end
  any_line = call('EXISTS', unpack(lines)) > 0
end

local function has_line(index)
  return call('EXISTS', LINE .. KEYS[index + 1]) == 1
end

-- Returns the key and the claim id of an operation, for the long path.
local function operands(index, lined)
  local key = load(KEYS[index + 1], lined)
  drop_expired_holders(key)
  return key, id_of(index)
end

-- Adds an answer to the reply. `ok` and what follows it are from pcall: one bad key fails alone.
local function report(index, failed, ok, status, value)
  if not ok then status, value = failed, type(status) == 'table' and status.err or status end
  local length = #reply
  reply[length + 1], reply[length + 2], reply[length + 3] = index, status, value
end

-- Takes all the keys of a run, if all are idle and distinct.
local function take_all(from, last, tail, lease)
  local entries, length, seen = {}, 0, {}
  for index = from, last do
    local lock = KEYS[index + 1]
    if seen[lock] then return false end
    seen[lock], entries[length + 1], entries[length + 2] = true, lock, id_of(index) .. tail
    length = length + 2
  end
  if redis.pcall('MSETNX', unpack(entries)) ~= 1 then return false end
  local expiry = digits(now + lease)
  for index = from, last do call('PEXPIREAT', KEYS[index + 1], expiry) end
  return true
end

-- `read_terms` turns text into a table, `tail_for` gives the end of a lock's value if such a claim
-- may simply take an idle key, and `apply` is the long path. Returns whether an idle key was taken.
local function run_batch(read_terms, tail_for, apply)
  local values = withdrawals > 0 and call('MGET', unpack(KEYS, 2, withdrawals + 1))
  local finished, finished_count, changed, last, took_idle = {}, 0, {}, 0, false
  local find, try = string.find, redis.pcall

  for length, text in string.gmatch(ARGV[4], '(%d+) ([^,]*),') do
    local terms, from = read_terms(text), last + 1
    last = last + length
    if from <= withdrawals then
      -- The short path of a withdrawal: nobody waits, so one DEL serves the whole batch.
      for index = from, last do
        local lock, value = KEYS[index + 1], values[index]
        local lined = (any_line or made_line) and has_line(index)
        if lined or changed[lock] or terms.takes_long_path then
          changed[lock] = true
          apply(index, terms, lined)
        elseif value and find(value, id_of(index), 1, true) == 1 then
          finished_count = finished_count + 1
          finished[finished_count] = lock
        end
      end
      if last == withdrawals and finished_count > 0 then call('DEL', unpack(finished)) end
    else
      -- The short paths of new claims: one MSETNX for all, or else one SET NX for each.
      local tail = tail_for(terms)
      local all_may_be_idle = tail and last > from and not (any_line or made_line)
      if all_may_be_idle and take_all(from, last, tail, terms.lease) then
        took_idle = true
      else
        for index = from, last do
          local lined = (any_line or made_line) and has_line(index)
          local value = not lined and tail and id_of(index) .. tail
          local set = value and try('SET', KEYS[index + 1], value, 'NX', 'PX', terms.lease)
          if set and set.ok then took_idle = true else apply(index, terms, lined) end
        end
      end
    end
  end
  return took_idle
end

