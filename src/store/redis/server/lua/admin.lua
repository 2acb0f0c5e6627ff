-- The script for everything but batches.
--
-- KEYS: the counter, and a lock key for `inspect` and `release`.
-- ARGV[4]: what to do.
--   watch    Looks for a loss of data, and sweeps the record of holds from the cursor in ARGV[5].
--            Adds to the reply for how many ms nothing is granted, the counter's age in ms, the
--            next cursor, and how many holds it swept.
--   check    Also writes, as a grant would.
--   close    Also closes the counter for the milliseconds in ARGV[6].
--   inspect  Adds to the reply the number of waiting claims, the holders' mode, the age of their
--            grant in ms or -1, and (id, ms left) for each holder. On a cluster, ARGV[5] is the
--            shard's record of holds.
--   release  The same, and then removes those holders.

local call, action = redis.call, ARGV[4]
local clock = load_clock()
local now, digits = clock.now, clock.digits
local Counter = load_counter(clock)
local counter, reply = Counter.open(KEYS[1])
local holds = ARGV[3] ~= '' and counter.prefix .. 'holds'

local function watch()
  if action == 'check' then Counter.advance(counter) end
  if action == 'close' then Counter.close(counter, clock.micros, ARGV[6]) end
  reply[3] = math.max(math.ceil((counter.closed_until - clock.micros) / 1000), 0)
  reply[4] = math.max(math.floor((clock.micros - (counter.first or clock.micros)) / 1000), 0)
  reply[5], reply[6] = '0', 0
  if holds then reply[5], reply[6] = load_record(clock, holds).sweep(ARGV[5]) end
end

local function report()
  local second = holds and ARGV[5] ~= '' and holds or nil
  local record = holds and load_record(clock, second and ARGV[5] or holds, '0')
  local Line = load_line(clock, Counter, record)
  local key, holders = Line.load(counter, KEYS[2], true, second), {}
  if key.holder == Line.GROUP then
    local group = call('ZRANGEBYSCORE', key.line, digits(now), '+inf', 'WITHSCORES')
    for index = 1, #group, 2 do
      holders[#holders + 1] = { group[index], group[index + 1] - now }
    end
  elseif key.holder then
    holders[1] = { key.holder, call('PTTL', key.lock) }
  end
  reply[3] = call('ZCOUNT', key.line, Line.LAST_PLACE, '(' .. digits(-now))
  -- Grant numbers follow the clock, unless the counter is far ahead of it.
  local age = key.grant and math.floor((clock.micros - key.grant) / 1000)
  reply[4], reply[5] = key.mode or 'x', age and age > -1000 and math.max(age, 0) or -1
  reply[6] = holders
  if action == 'inspect' then return end

  Line.free(key)
  Line.drop_expired_holders(key)
  for _, holder in ipairs(holders) do
    if holder[1] ~= Line.FOREIGN then Line.tell(holder[1], holder[1]) end
  end
  Line.settle(key)
  if record then record.save() end
end

if action == 'inspect' or action == 'release' then report() else watch() end
reply[1] = counter.last
return reply
