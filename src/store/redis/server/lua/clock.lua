-- The server's time at the start of the script, in microseconds and in milliseconds.

local function read()
  local time = redis.call('TIME')
  return time[1] * 1000000 + time[2]
end

local micros, format = read(), string.format

return {
  micros = micros,
  now = math.floor(micros / 1000),
  -- When a key ends whose PTTL was just read. Counting from the start would make that too early.
  after = function(millis) return math.floor(read() / 1000) + millis end,
  -- Lua's own conversion to text rounds numbers as large as these.
  digits = function(number) return format('%.0f', number) end,
}
