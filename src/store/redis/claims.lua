-- The long path of claims: the operations that lone.lua left. Follows line.lua.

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

-- What follows the expiry is a score and a member to add as well.
local function wait(key, id, expiry, ...)
  call('ZADD', key.line, string.format('%.17g', -expiry), id, ...)
  keep_line_until(key, expiry)
  return WAITING, key.holder == FOREIGN and 0 or 1
end

local function renew_lone_holder(key, terms)
  if not extend(key.lock, terms.lease) then return ABSENT, 0 end
  if key.mode == 'x' and terms.mode == 's' then
    key.mode = 's'
    write_lock(key, 'KEEPTTL')
    settle(key)
  end
  return GRANTED, tonumber(key.grant)
end

local function renew_or_place(key, id, terms)
  local someone_waits = settle(key)
  -- Also a claim that is here already: it may have come before the loss was noticed.
  if closed and terms.action ~= 'r' then
    return CLOSED, math.ceil((closed_until - micros) / 1000)
  end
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
  if key.holder and terms.mode ~= key.mode and tonumber(terms.mode) and tonumber(key.mode) then
    return MISMATCH, tonumber(key.mode)
  end
  if not someone_waits and may_join(key, terms.mode) then
    grant(key, id, terms.mode, now + terms.lease)
    return GRANTED, tonumber(key.grant)
  end
  if terms.action == 't' then return ABSENT, 0 end
  local place = digits(FIRST_PLACE + next_number())
  return wait(key, id, now + terms.waiting_lease, place, id .. '/' .. terms.mode)
end

local function apply(index, terms, lined)
  local key = load_live(KEYS[index + 1], lined)
  return (terms.action == 'w' and withdraw or renew_or_place)(key, id_of(index), terms)
end

for at = 1, #left, 3 do
  local index = left[at]
  local ok, status, value = pcall(apply, index, left[at + 1], left[at + 2])
  if not ok or index > withdrawals then report(index, FAILED, ok, status, value) end
end
return reply
