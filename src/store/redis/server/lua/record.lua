-- The record of holds, on a server that may evict a lock key.
--
-- It is a hash with no expiry, which `volatile-*` policies never evict. A lock's name leads to these
-- lines: when the lock ends, the hash with its second copy, the lock key's value, and a score and a
-- member for each entry of its line key from the score `kept_from`.
--
-- A cluster keeps two copies. That in the shard's hash is always in use, so `allkeys-*` policies
-- spare it. That in the slot's own hash moves with the slot. Elsewhere `second` is nil.

local clock, main, kept_from = ...
local call, digits, now = redis.call, clock.digits, clock.now
local record = {}

-- By lock: the text to write, false to delete it, or line.lua's key if it has to be read.
local changes, seconds = {}, {}

-- Returns the value, the expiry and the line's entries of a lock that has not ended. A lock that
-- this script has changed cannot have been evicted since.
function record.get(lock, second)
  if changes[lock] ~= nil then return end
  local text = second and call('HGET', second, lock) or main and call('HGET', main, lock)
  if not text then return end
  local expiry, value, entries = string.match(text, '^(%d+)\n[^\n]*\n([^\n]+)(.*)$')
  if tonumber(expiry) >= now then return value, tonumber(expiry), entries end
end

function record.has_any(...)
  for _, text in ipairs(call('HMGET', main, ...)) do
    if text then return true end
  end
end

-- Notes a lone holder. `expiry` is text.
function record.put(lock, second, value, expiry)
  changes[lock], seconds[lock] = expiry .. '\n' .. (second or '') .. '\n' .. value, second
end

function record.drop(lock, second)
  changes[lock], seconds[lock] = false, second
end

-- Notes that a key has changed in some other way.
function record.touch(key)
  changes[key.lock], seconds[key.lock] = key, key.second
end

local function describe(key)
  local value = call('GET', key.lock)
  if not value or not string.find(value, '^%w+/[xs%d]+/%d+$') then return false end
  local lines = { digits(clock.after(call('PTTL', key.lock))), key.second or '', value }
  if key.has_line then
    local entries = call('ZRANGEBYSCORE', key.line, kept_from, '+inf', 'WITHSCORES')
    for index = 1, #entries, 2 do
      lines[#lines + 1] = entries[index + 1] .. ' ' .. entries[index]
    end
  end
  return table.concat(lines, '\n')
end

-- Ends every script that has changed a lock.
function record.save()
  local fields, dropped = {}, {}
  for lock, text in pairs(changes) do
    if type(text) == 'table' then text = describe(text) end
    local second = seconds[lock]
    if text then
      local length = #fields
      fields[length + 1], fields[length + 2] = lock, text
      if second then redis.pcall('HSET', second, lock, text) end
    else
      dropped[#dropped + 1] = lock
      if second then redis.pcall('HDEL', second, lock) end
    end
  end
  if main and #fields > 0 then call('HSET', main, unpack(fields)) end
  if main and #dropped > 0 then call('HDEL', main, unpack(dropped)) end
end

-- Drops a page's records of holders that died. Returns the next cursor, and how many it dropped.
function record.sweep(cursor)
  local page, dropped = call('HSCAN', main, cursor, 'COUNT', 200), 0
  for index = 1, #page[2], 2 do
    local lock, text = page[2][index], page[2][index + 1]
    local expiry, second = string.match(text, '^(%d+)\n(.-)\n')
    if expiry and tonumber(expiry) < now then
      dropped = dropped + call('HDEL', main, lock)
      if second ~= '' and redis.pcall('HGET', second, lock) == text then call('HDEL', second, lock) end
    end
  end
  return page[1], dropped
end

return record
