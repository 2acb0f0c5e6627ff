-- The start of every script: the grant counter, and what it tells of lost data.
--
-- KEYS[1]: the counter, "<last number> <first number> <closed until> <lines until>". The last is in
-- milliseconds, and no line key outlasts it. The others are in microseconds.
-- ARGV[1]: the highest number that the caller has seen there, or 0.
-- ARGV[2]: how long, in milliseconds, the leases that the caller knows of may still run.
--
-- Every reply begins with the last number, and with 1 if the caller's number shows a loss.

local call, KEYS, ARGV = redis.call, KEYS, ARGV
local micros, now

-- What a lock's name follows in that of its line key. A cluster demands that the caller list those
-- keys too, which it does after the lock keys.
local LINE = string.sub(KEYS[1], 1, -#'grants' - 1) .. 'line:'

local function read_clock()
  local time = call('TIME')
  micros = time[1] * 1000000 + time[2]
  now = math.floor(micros / 1000)
end

-- Lua's own conversion to text rounds numbers this large.
local function digits(number)
  return string.format('%.0f', number)
end

local last, first, closed_until, lines_until =
  string.match(call('GET', KEYS[1]) or '', '^(%d+) (%d+) (%d+) (%d+)$')
local reply = { tonumber(last) or 0, 0 }
closed_until, lines_until = tonumber(closed_until) or 0, tonumber(lines_until) or 0

local function write_number(number)
  local text = digits(number)
  local closed = closed_until > micros and digits(closed_until) or '0'
  call('SET', KEYS[1], text .. ' ' .. (first or text) .. ' ' .. closed .. ' ' .. digits(lines_until))
  reply[1], first = number, first or text
  return text
end

local function number_above(floor)
  if not now then read_clock() end
  return write_number(math.max(floor + 1, micros))
end

local function next_number()
  return number_above(reply[1])
end

-- A counter that went back, or that began after the caller last saw it, was lost, and leases with
-- it. Beginning it anew shows the loss to every other instance too.
local seen = tonumber(ARGV[1])
if seen > 0 and (reply[1] < seen or tonumber(first) > seen) then
  read_clock()
  if reply[1] < seen then first = nil end
  -- A counter can be far ahead of the clock.
  local lost_by = math.min(tonumber(first) or micros, micros)
  closed_until = math.max(closed_until, lost_by + ARGV[2] * 1000)
  number_above(math.max(seen, reply[1]))
  reply[2] = 1
end

-- While lost leases may still run, nothing is granted.
if closed_until > 0 and not now then read_clock() end
local closed = closed_until > 0 and closed_until > micros

