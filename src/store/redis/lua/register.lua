-- Notes on the witness under which generation each slot has holds, and until when.
--
-- KEYS: the witness's counter, and its record, whose loss that counter shows.
-- ARGV, from the fourth: (slot, generation, lease in ms) for each slot.
--
-- The reply goes on, for each slot, with the ms for which holds of another generation may still run.

local clock = load_clock()
local counter, reply = load_counter(clock).open(KEYS[1])

for at = 4, #ARGV, 3 do
  local field, generation = 'tower-lock:_slot:' .. ARGV[at], ARGV[at + 1]
  local known, ends = string.match(redis.call('HGET', KEYS[2], field) or '', '^(%d+) (%d+)$')
  ends = tonumber(ends) or 0
  local wait = known ~= generation and math.max(ends - clock.now, 0) or 0
  -- The register itself may be among what was lost.
  if counter.closed and known ~= generation then
    wait = math.max(wait, math.ceil((counter.closed_until - clock.micros) / 1000))
  end
  if wait == 0 then
    ends = math.max(ends, clock.now + ARGV[at + 2] + 1)
    -- A full server lets a script go on writing once it has begun to, and renewals have to work.
    redis.call('HDEL', KEYS[2], field)
    redis.call('HSET', KEYS[2], field, generation .. ' ' .. clock.digits(ends))
  end
  reply[#reply + 1] = wait
end
reply[1] = counter.last
return reply
