-- Reads "<action> <x|s|permits> <lease ms> <waiting lease ms, with line.lua's fraction>".
--
-- The actions are w(ithdraw), r(enew), t(ry), q(ueue), and k(eep): a renewal that puts its hold
-- back after a loss of data, and that has its grant number in place of a waiting lease.

local clock, batch, record, renewed = ...
local find, call, id_of = string.find, redis.call, batch.id_of

-- Renews a claim that has its key to itself, in the same mode. Returns whether it is one.
-- Its answer is its lock's value in `renewed`, which costs a fraction of a report.
local function renew_lone(index, lock, value, terms, second)
  if not value or find(value, id_of(index), 1, true) ~= 1 then return false end
  if find(value, terms.infix, 33, true) ~= 33 then return false end
  local expiry = terms.expiry
  if not terms.has_gt or call('PEXPIREAT', lock, expiry, 'GT') == 0 then
    local lasts = batch.extend(lock, terms.lease)
    if not lasts then return false end
    if record then expiry = clock.digits(clock.after(lasts)) end
  end
  if record then record.put(lock, second, value, expiry) end
  renewed[#renewed + 1] = value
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
