-- A slot's grant counter, and what it tells of lost data.
--
-- Its value is "<last number> <first number> <closed until> <lines until>". The last is in
-- milliseconds, and no line key outlasts it. The others are in microseconds.
--
-- Where keys may be evicted, a counter is anchored: the record of holds (record.lua) has a copy of
-- it, and its first number has a leading zero. The copy stands in for an evicted counter, and the
-- zero shows that a missing record was evicted.

local clock = ...
local call, digits, micros = redis.call, clock.digits, clock.micros
local COPY = 'tower-lock:_'
local Counter = {}

local function parse(key, text)
  local last, first, closed_until, lines_until =
    string.match(text or '', '^(%d+) (%d+) (%d+) (%d+)$')
  closed_until = tonumber(closed_until) or 0
  return {
    key = key,
    -- What the names of the slot's other keys begin with.
    prefix = string.sub(key, 1, -#'grants' - 1),
    last = tonumber(last) or 0,
    first = first,
    closed_until = closed_until,
    -- While lost leases may still run, nothing is granted.
    closed = closed_until > micros,
    lines_until = tonumber(lines_until) or 0,
  }
end
Counter.parse = parse

local function is_marked(first)
  return first and string.byte(first) == 48
end

function Counter.write(counter, number)
  local last = digits(number)
  local first = counter.first or last
  if counter.anchor and not is_marked(first) then first = '0' .. first end
  local closed = counter.closed_until > micros and digits(counter.closed_until) or '0'
  local text = last .. ' ' .. first .. ' ' .. closed .. ' ' .. digits(counter.lines_until)
  if counter.anchor then call('HSET', counter.anchor, COPY, text) end
  call('SET', counter.key, text)
  counter.last, counter.first = number, first
  return last
end

-- Returns the next number as text.
function Counter.advance(counter, floor)
  return Counter.write(counter, math.max(math.max(counter.last, floor or 0) + 1, micros))
end

-- `since` is in microseconds, and `lasting` in milliseconds.
function Counter.close(counter, since, lasting, floor)
  counter.closed_until = math.max(counter.closed_until, since + lasting * 1000)
  counter.closed = counter.closed_until > micros
  Counter.advance(counter, floor)
end

-- Opens the counter that a script's first three arguments are about, and begins the reply.
--   ARGV[1]: the highest number that the caller has seen there, or 0.
--   ARGV[2]: for how many milliseconds a loss of data closes it.
--   ARGV[3]: `anchor` if holds are recorded and the counter is anchored, `record` if only the first.
-- The reply has the last number, which the script fills in, and 1 if a loss was found.
function Counter.open(key)
  local anchor = ARGV[3] == 'anchor' and string.sub(key, 1, -#'grants' - 1) .. 'holds'
  local copy = anchor and call('HGET', anchor, COPY)
  local counter, seen = parse(key, call('GET', key) or copy), tonumber(ARGV[1])
  counter.anchor = anchor

  -- A counter that went back, or that began after the caller last saw it, was lost, and leases with
  -- it. Beginning it anew shows the loss to every other instance too.
  local is_news = counter.last < seen or anchor and not copy and is_marked(counter.first)
  if is_news or seen > 0 and tonumber(counter.first) > seen then
    if is_news then counter.first = nil end
    -- A counter can be far ahead of the clock.
    Counter.close(counter, math.min(tonumber(counter.first) or micros, micros), ARGV[2], seen)
    return counter, { 0, 1 }
  end
  if anchor and not copy then pcall(Counter.advance, counter) end
  return counter, { 0, 0 }
end

return Counter
