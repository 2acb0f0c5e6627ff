-- Reads "<action> <x|s|permits> <lease ms> <waiting lease ms, with line.lua's fraction>".
--
-- The actions are w(ithdraw), r(enew), t(ry), q(ueue), and k(eep): a renewal that puts its hold
-- back after a loss of data, and that has its grant number in place of a waiting lease.

local clock, batch, record = ...
local sub, call = string.sub, redis.call
local GRANTED = 1

-- Renews a claim that has its key to itself, in the same mode. Returns whether it is one.
local function renew_lone(index, lock, value, terms, second)
  if not value or sub(value, 1, 32) ~= batch.id_of(index) then return false end
  local grant_at = 33 + #terms.infix
  if sub(value, 33, grant_at - 1) ~= terms.infix then return false end
  local expiry = terms.expiry
  if not terms.has_gt or call('PEXPIREAT', lock, expiry, 'GT') == 0 then
    local lasts = batch.extend(lock, terms.lease)
    if not lasts then return false end
    if record then expiry = clock.digits(clock.after(lasts)) end
  end
  if record then record.put(lock, second, value, expiry) end
  batch.report(index, true, GRANTED, tonumber(sub(value, grant_at)))
  return true
end

return function(text)
  local action, mode, lease, last = string.match(text, '^(%a) (%w+) (%d+) ([%d.]+)$')
  local terms = { action = action, mode = mode, lease = lease, waiting_lease = last }
  if action == 'k' then terms.action, terms.kept, terms.waiting_lease = 'r', last, 0 end
  if terms.action == 'r' then
    terms.short_path, terms.infix = renew_lone, '/' .. mode .. '/'
    terms.expiry = clock.digits(clock.now + lease)
    -- Redis 7 brought both this field and the option GT.
    terms.has_gt = rawget(redis, 'REDIS_VERSION_NUM')
  end
  terms.places = action == 't' or action == 'q'
  return terms
end
