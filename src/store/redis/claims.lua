-- Applies a batch of operations on claims. Follows counter.lua and line.lua.
--
-- KEYS, after the counter: each operation's lock key, then each operation's line key.
-- ARGV, from the third: the number of leading withdrawals, then for each operation its claim id
-- and its terms: "<w|r|t|q> <x|s|permits> <lease ms> <waiting lease ms>".
--
-- The reply goes on with the batch's grant number, then (index, status, value) for each operation,
-- except leading withdrawals that succeeded and claims that found their key idle and got that
-- number. Every GRANTED has written something, or a WAIT after the script would not cover it.

local ABSENT, GRANTED, WAITING, MISMATCH, CLOSED, FAILED = 0, 1, 2, 3, 4, 5

local count, withdrawals = (#KEYS - 1) / 2, tonumber(ARGV[3])
local any_line = call('EXISTS', unpack(KEYS, count + 2)) > 0
reply[3] = 0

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

local function wait(key, id, expiry)
  add_to_line(key, -expiry, id)
  keep_line_until(key, expiry)
  return WAITING, key.holder == FOREIGN and 0 or 1
end

local function renew_lone_holder(key, terms)
  local lease = math.max(call('PTTL', key.lock), terms.lease)
  if call('PEXPIRE', key.lock, digits(lease)) == 0 then return ABSENT, 0 end
  if key.mode == 'x' and terms.mode == 's' then
    key.mode = 's'
    write_lock(key, 'KEEPTTL')
    settle(key)
  end
  return GRANTED, tonumber(key.grant)
end

local function renew_or_place(key, id, terms)
  local someone_waits = settle(key)
  if key.holder == id then return renew_lone_holder(key, terms) end

  local score = key.has_line and tonumber(call('ZSCORE', key.line, id))
  if score and score > 0 then
    grant(key, id, key.mode, math.max(score, now + terms.lease))
    return GRANTED, tonumber(key.grant)
  elseif score and -score > now then
    return wait(key, id, math.max(-score, now + terms.waiting_lease))
  elseif score then
    call('ZREM', key.line, id, id .. '/' .. terms.mode)
  end

  if terms.action == 'r' then return ABSENT, 0 end
  if closed then return CLOSED, math.ceil((closed_until - micros) / 1000) end
  if key.holder and terms.mode ~= key.mode and tonumber(terms.mode) and tonumber(key.mode) then
    return MISMATCH, tonumber(key.mode)
  end
  if not someone_waits and may_join(key, terms.mode) then
    grant(key, id, terms.mode, now + terms.lease)
    return GRANTED, tonumber(key.grant)
  end
  if terms.action == 't' then return ABSENT, 0 end
  add_to_line(key, FIRST_PLACE + next_number(), id .. '/' .. terms.mode)
  return wait(key, id, now + terms.waiting_lease)
end

local known_terms = {}
local function terms_of(index)
  local text = ARGV[2 * index + 3]
  local terms = known_terms[text]
  if not terms then
    local action, mode, lease, waiting_lease = string.match(text, '^(%a) (%w+) (%d+) (%d+)$')
    terms = { action = action, mode = mode, lease = lease, waiting_lease = waiting_lease }
    terms.is_new = action == 't' or action == 'q'
    known_terms[text] = terms
  end
  return terms
end

local function apply(index, has_line)
  local terms = terms_of(index)
  local key = load(KEYS[index + 1], KEYS[count + index + 1], has_line)
  drop_expired_holders(key)
  return (terms.action == 'w' and withdraw or renew_or_place)(key, ARGV[2 * index + 2], terms)
end

-- One bad key fails alone.
local function apply_alone(index, has_line)
  local ok, status, value = pcall(apply, index, has_line)
  if not ok then status, value = FAILED, type(status) == 'table' and status.err or status end
  if not ok or index > withdrawals then
    local length = #reply
    reply[length + 1], reply[length + 2], reply[length + 3] = index, status, value
  end
  any_line = any_line or made_line
end

local function has_line(index)
  return call('EXISTS', KEYS[count + index + 1]) == 1
end

-- The short path of a withdrawal: nobody waits, so one DEL serves the whole batch.
if withdrawals > 0 then
  local values = call('MGET', unpack(KEYS, 2, withdrawals + 1))
  local finished, changed, find = {}, {}, string.find
  for index = 1, withdrawals do
    local lock, value = KEYS[index + 1], values[index]
    if any_line and (changed[lock] or has_line(index)) then
      changed[lock] = true
      apply_alone(index, true)
    elseif value and find(value, ARGV[2 * index + 2], 1, true) == 1 then
      finished[#finished + 1] = lock
    end
  end
  if #finished > 0 then call('DEL', unpack(finished)) end
end

-- The short path of a new claim: one SET NX. Grants of different keys can share a number.
local batch_grant
local function take_idle(index, terms)
  if not terms.tail then
    if closed then return false end
    if not batch_grant then
      local ok, number = pcall(next_number)
      if not ok then return false end
      batch_grant, reply[3] = number, reply[1]
    end
    terms.tail = '/' .. terms.mode .. '/' .. batch_grant
  end
  local value = ARGV[2 * index + 2] .. terms.tail
  local set = redis.pcall('SET', KEYS[index + 1], value, 'NX', 'PX', terms.lease)
  return set and set.ok
end

for index = withdrawals + 1, count do
  local terms, lined = terms_of(index), any_line and has_line(index)
  if lined or not terms.is_new or not take_idle(index, terms) then apply_alone(index, lined) end
end

return reply
