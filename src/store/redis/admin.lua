-- Everything but batches. Follows counter.lua and line.lua.
--
-- KEYS, after the counter: a lock key, for `inspect` and `release`.
-- ARGV[3]: what to do.
--   watch    Looks for a loss of data. Adds to the reply for how many ms nothing is granted.
--   check    Also writes, as a grant would.
--   inspect  Adds to the reply the number of waiting claims, the holders' mode, and (id, ms left)
--            for each holder.
--   release  The same, and then removes those holders.

local action = ARGV[3]
if action == 'check' then next_number() end
if #KEYS == 1 then
  reply[3] = closed and math.ceil((closed_until - micros) / 1000) or 0
  return reply
end

local key = load(KEYS[2], true)
local holders = {}
if key.holder == GROUP then
  local group = call('ZRANGEBYSCORE', key.line, digits(now), '+inf', 'WITHSCORES')
  for index = 1, #group, 2 do
    holders[#holders + 1] = { group[index], group[index + 1] - now }
  end
elseif key.holder then
  holders[1] = { key.holder, call('PTTL', key.lock) }
end
reply[3] = call('ZCOUNT', key.line, LAST_PLACE, '(' .. digits(-now))
reply[4], reply[5] = key.mode or 'x', holders

if action == 'release' then
  call('DEL', key.lock)
  key.holder = nil
  drop_expired_holders(key)
  for _, holder in ipairs(holders) do
    if holder[1] ~= FOREIGN then tell(holder[1], holder[1]) end
  end
  settle(key)
end
return reply
