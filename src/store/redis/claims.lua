-- Applies a batch of operations on claims. Follows batch.lua.
--
-- Terms are "<w|r|t|q> <x|s|permits> <lease ms> <waiting lease ms>".
--
-- The reply goes on with the batch's grant number, then (index, status, value) for each operation,
-- except leading withdrawals that succeeded and claims that found their key idle and got that
-- number. Every GRANTED has written something, or a WAIT after the script would not cover it.

local ABSENT, GRANTED, WAITING, MISMATCH, CLOSED, FAILED = 0, 1, 2, 3, 4, 5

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

-- Never shortens the lease. Returns whether the key was still there.
local function extend(lock, terms)
  local left = call('PTTL', lock)
  return call('PEXPIRE', lock, left > terms.millis and digits(left) or terms.lease) == 1
end

local function renew_lone_holder(key, terms)
  if not extend(key.lock, terms) then return ABSENT, 0 end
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

local function read_terms(text)
  local action, mode, lease, waiting_lease = string.match(text, '^(%a) (%w+) (%d+) (%d+)$')
  local terms = { action = action, mode = mode, lease = lease, waiting_lease = waiting_lease }
  terms.millis = tonumber(lease)
  return terms
end

-- Grants of different keys can share a number.
local batch_grant
local function tail_for(terms)
  if closed or terms.action ~= 't' and terms.action ~= 'q' then return end
  if not batch_grant then
    local ok, number = pcall(next_number)
    if not ok then return end
    batch_grant, reply[3] = number, reply[1]
  end
  return '/' .. terms.mode .. '/' .. batch_grant
end

local function apply(index, terms, lined)
  if terms.action == 'r' and not lined then
    -- The short path of a renewal: the claim holds its key alone, in the same mode.
    local lock, start = KEYS[index + 1], id_of(index) .. '/' .. terms.mode .. '/'
    local value = call('GET', lock)
    if value and sub(value, 1, #start) == start and extend(lock, terms) then
      return GRANTED, tonumber(sub(value, #start + 1))
    end
  end
  local key, id = operands(index, lined)
  return (terms.action == 'w' and withdraw or renew_or_place)(key, id, terms)
end

run_batch(read_terms, tail_for, function(index, terms, lined)
  local ok, status, value = pcall(apply, index, terms, lined)
  if not ok or index > withdrawals then report(index, FAILED, ok, status, value) end
end)
return reply
