-- The claims on one key. This is the one copy of the claim rule outside Rust.
--
-- The lock key is a string with an expiry, as in the SET NX PX recipe: "<id>/<mode>/<grant>". It
-- is all that a lone holder needs. Several holders show as the id GROUP, and stand in the line.
-- The line key is a sorted set with three bands of scores:
--   id         +expiry         a holder in a group
--   id         -expiry         the lease of a waiting claim
--   id/mode    number - 2^53   the place of a waiting claim
-- A waiting claim's expiry may have a fraction, which names the lease that it wants with its grant:
-- in 1024ths, a power of ten and then two digits, so that 310 stands for 10 * 10^3 ms.

local clock, Counter, record = ...
local call, digits, now = redis.call, clock.digits, clock.now
local GROUP, FOREIGN, LAST_PLACE = 'group', 'foreign', '-100000000000000'
local Line = { GROUP = GROUP, FOREIGN = FOREIGN, FIRST_PLACE = -2 ^ 53, LAST_PLACE = LAST_PLACE }

local function changed(key)
  if record then record.touch(key) end
end
Line.changed = changed

local function add(key, score, member)
  call('ZADD', key.line, digits(score), member)
  key.has_line = true
end
Line.add = add

local function keep_until(key, expiry)
  if now + call('PTTL', key.line) < expiry + 100 then
    call('PEXPIREAT', key.line, digits(expiry + 200))
  end
  local counter = key.counter
  if counter.lines_until < expiry + 200 then
    counter.lines_until = expiry + 1200
    if counter.first then Counter.write(counter, counter.last) else Counter.advance(counter) end
  end
end
Line.keep_until = keep_until

-- Redis 6.0 has no PXAT.
local function set_until(lock, value, expiry)
  call('SET', lock, value, 'PX', digits(math.max(expiry - now, 1)))
end

-- Puts back what was evicted, and returns the lock key's value.
local function restore(key, value)
  local recorded, expiry, entries = record.get(key.lock, key.second)
  key.recorded = recorded
  if not recorded or value and value ~= recorded then return value end
  local lacks_line = entries ~= '' and call('EXISTS', key.line) == 0
  if value and not lacks_line then return value end
  -- With memory full, only a script that has written already may go on to use more.
  call('DEL', key.lock)
  set_until(key.lock, recorded, expiry)
  if lacks_line then
    for score, member in string.gmatch(entries, '\n(%S+) ([^\n]+)') do
      add(key, tonumber(score), member)
    end
    keep_until(key, expiry)
  end
  return recorded
end

-- Also the whole of a group whose lock key is gone.
function Line.drop_expired_holders(key)
  if key.has_line then
    call('ZREMRANGEBYSCORE', key.line, '0', key.holder == GROUP and digits(now - 1) or '+inf')
  end
end

-- `second` is as in record.lua.
function Line.load(counter, lock, has_line, second)
  local line = counter.prefix .. 'line:' .. lock
  local key = { counter = counter, lock = lock, line = line, has_line = has_line, second = second }
  local value = call('GET', lock)
  if record then value = restore(key, value) end
  if value then
    key.holder, key.mode, key.grant = string.match(value, '^(%w+)/([xs%d]+)/(%d+)$')
    if key.holder ~= GROUP and #(key.holder or '') ~= 32 then key.holder, key.mode = FOREIGN, 'x' end
  end
  return key
end

-- Returns whether the instance is known to listen. A user without channel rights still locks.
local function tell(id, message)
  local heard = redis.pcall('PUBLISH', 'tower-lock:wake:' .. string.sub(id, 1, 16), message)
  return type(heard) == 'number' and heard > 0
end
Line.tell = tell

-- With no expiry, the lock key keeps the one that it has.
local function write_lock(key, expiry)
  local value = key.holder .. '/' .. key.mode .. '/' .. key.grant
  if expiry then set_until(key.lock, value, expiry) else call('SET', key.lock, value, 'KEEPTTL') end
  changed(key)
end
Line.write_lock = write_lock

local function free(key)
  call('DEL', key.lock)
  key.holder = nil
  changed(key)
end
Line.free = free

-- A group's lock key lasts exactly as long as its longest lease.
local function fit_group(key)
  local expiry = tonumber(call('ZRANGE', key.line, -1, -1, 'WITHSCORES')[2])
  if not expiry or expiry <= 0 then return free(key) end
  write_lock(key, expiry)
  keep_until(key, expiry)
end
Line.fit_group = fit_group

local function has_room(key, mode)
  if not key.holder then return true end
  if mode == 'x' or mode ~= key.mode then return false end
  if mode == 's' then return true end
  local holders = key.holder == GROUP and call('ZCOUNT', key.line, 0, '+inf') or 1
  return holders + (key.promised or 0) < tonumber(mode)
end
Line.has_room = has_room

-- A claim that finds the key idle gets `number`, or else the counter's next.
local function grant(key, id, mode, expiry, number)
  if not key.holder then
    key.holder, key.mode, key.grant = id, mode, number or Counter.advance(key.counter)
    return write_lock(key, expiry)
  end
  if key.holder ~= GROUP then
    add(key, clock.after(call('PTTL', key.lock)), key.holder)
    key.holder = GROUP
  end
  add(key, expiry, id)
  fit_group(key)
end
Line.grant = grant

-- Only an instance that is still there gets the lease that it wants. It is asked first, since one
-- that hears without being counted must not be promised what it does not get.
local function hand_over(key, id, mode, expiry)
  local wanted, promise = expiry % 1 * 1024, ''
  if wanted > 0 and tell(id, '') then
    local lease = wanted % 100 * 10 ^ math.floor(wanted / 100)
    expiry, promise = math.max(expiry, now + lease), '/' .. digits(lease)
  end
  grant(key, id, mode, expiry)
  tell(id, id .. '/' .. key.grant .. promise)
end

-- Grants from the front of the line while the rule allows. Returns whether anyone still waits.
function Line.settle(key)
  while key.has_line do
    local place = call('ZRANGEBYSCORE', key.line, '-inf', LAST_PLACE, 'LIMIT', '0', '1')[1]
    if not place then break end
    local id, mode = string.match(place, '^(%x+)/(.+)$')
    local expiry = -(tonumber(call('ZSCORE', key.line, id)) or 0)
    if expiry > now and (key.counter.closed or not has_room(key, mode)) then return true end
    call('ZREM', key.line, place, id)
    if expiry > now then hand_over(key, id, mode, expiry) end
  end
  return false
end

return Line
