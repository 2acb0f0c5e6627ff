-- Applies a batch of operations on claims. This is the one copy of the claim rule outside Rust.
--
-- KEYS: the grant counter, each operation's lock key, then each operation's line key.
-- ARGV: the prefix of wake-up channels, the number of leading withdrawals, then for each operation
--       its claim id and its terms: "<w|r|t|q> <x|s|permits> <lease ms> <waiting lease ms>".
--
-- The lock key is a string with an expiry, as in the SET NX PX recipe: "<id>/<mode>/<grant>". It
-- is all that a lone holder needs. Several holders show as the id GROUP, and stand in the line.
-- The line key is a sorted set with three bands of scores:
--   id         +expiry         a holder in a group
--   id         -expiry         the lease of a waiting claim
--   id/mode    number - 2^53   the place of a waiting claim
--
-- The reply is the batch's grant number, then (index, status, value) for each operation, except
-- withdrawals that succeeded and claims that found their key idle and got that number.

local ABSENT, GRANTED, WAITING, MISMATCH, FAILED = 0, 1, 2, 3, 4
local GROUP, FOREIGN = '00000000000000000000000000000000', 'foreign'
local FIRST_PLACE, LAST_PLACE = -2 ^ 53, '-100000000000000'

local call, KEYS, ARGV = redis.call, KEYS, ARGV
local count, withdrawals = (#KEYS - 1) / 2, tonumber(ARGV[2])
local values = call('MGET', unpack(KEYS, 1, withdrawals + 1))
local any_line = call('EXISTS', unpack(KEYS, count + 2)) > 0
local last_number = tonumber(values[1]) or 0
local micros, now

local function read_clock()
  local time = call('TIME')
  micros = time[1] * 1000000 + time[2]
  now = math.floor(micros / 1000)
end

-- Lua's own conversion to text rounds numbers this large.
local function digits(number)
  return string.format('%d', number)
end

local function next_number()
  if not now then read_clock() end
  last_number = math.max(last_number + 1, micros)
  local number = digits(last_number)
  call('SET', KEYS[1], number)
  return number
end

local function load(lock, line, has_line)
  local key = { lock = lock, line = line, has_line = has_line }
  local value = call('GET', lock)
  if value then
    key.holder, key.mode, key.grant = string.match(value, '^(%x+)/([xs%d]+)/(%d+)$')
    if not key.holder or #key.holder ~= #GROUP then key.holder, key.mode = FOREIGN, 'x' end
  end
  if has_line then
    -- A group whose lock key is gone holds nothing.
    call('ZREMRANGEBYSCORE', line, 0, key.holder == GROUP and digits(now - 1) or '+inf')
  end
  return key
end

local function write_lock(key, ...)
  call('SET', key.lock, key.holder .. '/' .. key.mode .. '/' .. key.grant, ...)
end

local function add_to_line(key, score, member)
  call('ZADD', key.line, digits(score), member)
  key.has_line, any_line = true, true
end

local function keep_line_until(key, expiry)
  if now + call('PTTL', key.line) < expiry + 100 then
    call('PEXPIREAT', key.line, digits(expiry + 200))
  end
end

-- A group's lock key lasts exactly as long as its longest lease.
local function fit_group(key)
  local expiry = tonumber(call('ZRANGE', key.line, -1, -1, 'WITHSCORES')[2])
  if expiry and expiry > 0 then
    call('PEXPIREAT', key.lock, digits(expiry))
    keep_line_until(key, expiry)
  else
    call('DEL', key.lock)
    key.holder = nil
  end
end

local function may_join(key, mode)
  if not key.holder then return true end
  if mode == 'x' or mode ~= key.mode then return false end
  if mode == 's' then return true end
  return (key.holder == GROUP and call('ZCOUNT', key.line, 0, '+inf') or 1) < tonumber(mode)
end

local function grant(key, id, mode, expiry)
  if not key.holder then
    key.holder, key.mode, key.grant = id, mode, next_number()
    return write_lock(key, 'PXAT', digits(expiry))
  end
  if key.holder ~= GROUP then
    local left = call('PTTL', key.lock)
    read_clock()
    add_to_line(key, now + left, key.holder)
    key.holder = GROUP
    write_lock(key, 'KEEPTTL')
  end
  add_to_line(key, expiry, id)
  fit_group(key)
end

-- Grants from the front of the line while the rule allows. Returns whether anyone still waits.
local function settle(key)
  while key.has_line do
    local place = call('ZRANGEBYSCORE', key.line, '-inf', LAST_PLACE, 'LIMIT', 0, 1)[1]
    if not place then break end
    local id, mode = string.match(place, '^(%x+)/(.+)$')
    local expiry = -(tonumber(call('ZSCORE', key.line, id)) or 0)
    if expiry > now and not may_join(key, mode) then return true end
    call('ZREM', key.line, place, id)
    if expiry > now then
      grant(key, id, mode, expiry)
      -- A user without channel rights still locks; its waiters retry.
      redis.pcall('PUBLISH', ARGV[1] .. string.sub(id, 1, 16), id .. '/' .. key.grant)
    end
  end
  return false
end

local function withdraw(key, id, terms)
  if key.holder == id then
    call('DEL', key.lock)
    key.holder = nil
  elseif call('ZREM', key.line, id, id .. '/' .. terms.mode) > 0 and key.holder == GROUP then
    fit_group(key)
  end
  settle(key)
  return ABSENT, 0
end

local function wait(key, id, terms)
  add_to_line(key, -(now + terms.waiting_lease), id)
  keep_line_until(key, now + terms.waiting_lease)
  return WAITING, key.holder == FOREIGN and 0 or 1
end

local function renew_or_place(key, id, terms)
  local someone_waits = settle(key)
  if key.holder == id then
    call('PEXPIRE', key.lock, terms.lease)
    if key.mode == 'x' and terms.mode == 's' then
      key.mode = 's'
      write_lock(key, 'KEEPTTL')
      settle(key)
    end
    return GRANTED, tonumber(key.grant)
  end

  local score = key.has_line and tonumber(call('ZSCORE', key.line, id))
  if score and score > 0 then
    grant(key, id, key.mode, now + terms.lease)
    return GRANTED, tonumber(key.grant)
  elseif score and -score > now then
    return wait(key, id, terms)
  elseif score then
    call('ZREM', key.line, id, id .. '/' .. terms.mode)
  end

  if terms.action == 'r' then return ABSENT, 0 end
  if key.holder and terms.mode ~= key.mode and tonumber(terms.mode) and tonumber(key.mode) then
    return MISMATCH, tonumber(key.mode)
  end
  if not someone_waits and may_join(key, terms.mode) then
    grant(key, id, terms.mode, now + terms.lease)
    return GRANTED, tonumber(key.grant)
  end
  if terms.action == 't' then return ABSENT, 0 end
  add_to_line(key, FIRST_PLACE + next_number(), id .. '/' .. terms.mode)
  return wait(key, id, terms)
end

local known_terms = {}
local function terms_of(index)
  local text = ARGV[2 * index + 2]
  local terms = known_terms[text]
  if not terms then
    local action, mode, lease, waiting_lease = string.match(text, '^(%a) (%w+) (%d+) (%d+)$')
    terms = { action = action, mode = mode, lease = lease, waiting_lease = waiting_lease }
    known_terms[text] = terms
  end
  return terms
end

local reply = { 0 }

local function apply(index, has_line)
  if not now then read_clock() end
  local terms = terms_of(index)
  local key = load(KEYS[index + 1], KEYS[count + index + 1], has_line)
  return (terms.action == 'w' and withdraw or renew_or_place)(key, ARGV[2 * index + 1], terms)
end

-- One bad key fails alone.
local function apply_alone(index, has_line)
  local ok, status, value = pcall(apply, index, has_line)
  if not ok then status, value = FAILED, type(status) == 'table' and status.err or status end
  if not ok or index > withdrawals then
    local length = #reply
    reply[length + 1], reply[length + 2], reply[length + 3] = index, status, value
  end
end

local function has_line(index)
  return any_line and call('EXISTS', KEYS[count + index + 1]) == 1
end

-- The short path of a withdrawal: nobody waits, so one DEL serves the whole batch.
local finished, find = {}, string.find
for index = 1, withdrawals do
  local value = values[index + 1]
  if has_line(index) then
    apply_alone(index, true)
  elseif value and find(value, ARGV[2 * index + 1], 1, true) == 1 then
    finished[#finished + 1] = KEYS[index + 1]
  end
end
if #finished > 0 then call('DEL', unpack(finished)) end

-- The short path of a new claim: one SET NX. Grants of different keys can share a number.
local batch_grant
local function take_idle(index, terms)
  if not terms.tail then
    if not batch_grant then
      local ok, number = pcall(next_number)
      if not ok then return false end
      batch_grant, reply[1] = number, tonumber(number)
    end
    terms.tail = '/' .. terms.mode .. '/' .. batch_grant
  end
  local value = ARGV[2 * index + 1] .. terms.tail
  local set = redis.pcall('SET', KEYS[index + 1], value, 'NX', 'PX', terms.lease)
  return set and set.ok
end

for index = withdrawals + 1, count do
  local terms, lined = terms_of(index), has_line(index)
  local is_new = terms.action == 't' or terms.action == 'q'
  if lined or not is_new or not take_idle(index, terms) then apply_alone(index, lined) end
end

return reply
