-- Tells a slot's record of holds from any that it had before, by when it began.
--
-- KEYS: the slot's counter, and its record.

local FIELD = 'tower-lock:_began'
local clock = load_clock()
local began = redis.call('HGET', KEYS[2], FIELD)
if not began then
  began = clock.digits(clock.micros)
  redis.call('HSET', KEYS[2], FIELD, began)
end
return { 0, 0, tonumber(began) }
