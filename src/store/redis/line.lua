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

local GROUP, FOREIGN = 'group', 'foreign'
local FIRST_PLACE, LAST_PLACE = -2 ^ 53, '-100000000000000'

local function load(lock, has_line)
  if not now then read_clock() end
  local key = { lock = lock, line = LINE .. lock, has_line = has_line }
  local value = call('GET', lock)
  if value then
    key.holder, key.mode, key.grant = string.match(value, '^(%w+)/([xs%d]+)/(%d+)$')
    if key.holder ~= GROUP and #(key.holder or '') ~= 32 then key.holder, key.mode = FOREIGN, 'x' end
  end
  return key
end

-- Also the whole of a group whose lock key is gone.
local function drop_expired_holders(key)
  if key.has_line then
    call('ZREMRANGEBYSCORE', key.line, '0', key.holder == GROUP and digits(now - 1) or '+inf')
  end
end

local function load_live(lock, has_line)
  local key = load(lock, has_line)
  drop_expired_holders(key)
  return key
end

-- Returns whether the instance is known to listen. A user without channel rights still locks.
local function tell(id, message)
  local heard = redis.pcall('PUBLISH', 'tower-lock:wake:' .. string.sub(id, 1, 16), message)
  return type(heard) == 'number' and heard > 0
end

local function write_lock(key, ...)
  call('SET', key.lock, key.holder .. '/' .. key.mode .. '/' .. key.grant, ...)
end

local function add_to_line(key, score, member)
  call('ZADD', key.line, digits(score), member)
  key.has_line = true
end

local function keep_line_until(key, expiry)
  if now + call('PTTL', key.line) < expiry + 100 then
    call('PEXPIREAT', key.line, digits(expiry + 200))
  end
  if lines_until < expiry + 200 then
    lines_until = expiry + 1200
    if first then write_number(reply[1]) else next_number() end
  end
end

-- A group's lock key lasts exactly as long as its longest lease.
local function fit_group(key)
  local expiry = tonumber(call('ZRANGE', key.line, -1, -1, 'WITHSCORES')[2])
  if expiry and expiry > 0 then
    write_lock(key, 'PXAT', digits(expiry))
    keep_line_until(key, expiry)
  else
    call('DEL', key.lock)
    key.holder = nil
  end
end

local function may_join(key, mode)
  if closed then return false end
  if not key.holder then return true end
  if mode == 'x' or mode ~= key.mode then return false end
  if mode == 's' then return true end
  local holders = key.holder == GROUP and call('ZCOUNT', key.line, 0, '+inf') or 1
  return holders + (key.promised or 0) < tonumber(mode)
end

local function grant(key, id, mode, expiry)
  if not key.holder then
    key.holder, key.mode, key.grant = id, mode, next_number()
    return write_lock(key, 'PXAT', digits(expiry))
  end
  if key.holder ~= GROUP then
    local lasts = call('PTTL', key.lock)
    read_clock()
    add_to_line(key, now + lasts, key.holder)
    key.holder = GROUP
  end
  add_to_line(key, expiry, id)
  fit_group(key)
end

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
local function settle(key)
  while key.has_line do
    local place = call('ZRANGEBYSCORE', key.line, '-inf', LAST_PLACE, 'LIMIT', '0', '1')[1]
    if not place then break end
    local id, mode = string.match(place, '^(%x+)/(.+)$')
    local expiry = -(tonumber(call('ZSCORE', key.line, id)) or 0)
    if expiry > now and not may_join(key, mode) then return true end
    call('ZREM', key.line, place, id)
    if expiry > now then hand_over(key, id, mode, expiry) end
  end
  return false
end

