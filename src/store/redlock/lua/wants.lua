-- Who is trying for a key. It keeps its notes in the line key.
--
-- A want is no claim: it says whom to wake, and makes later waiters stand back so that votes do not
-- split. Its ticket comes from the instance, so every node sorts wants alike.
--   "<ticket> <instance> <mode> <expiry> <woken: 0|1>"    at the score WANT

local clock, Line = ...
local call, digits, now = redis.call, clock.digits, clock.now
local WANT = -1
-- In milliseconds: a few of a waiter's retries, and the time that a woken one has to come.
local WANT_LASTS, WOKEN_WANT_LASTS = 300, 50

local function add_want(key, ticket, instance, mode, expiry, woken)
  Line.add(key, WANT, table.concat({ ticket, instance, mode, digits(expiry), woken }, ' '))
end

-- Takes the place of whatever its instance wanted before.
local function want(key, id, terms)
  add_want(key, terms.ticket, string.sub(id, 1, 16), terms.mode, now + WANT_LASTS, 0)
  Line.keep_until(key, now + WANT_LASTS)
end

-- Removes the want of this claim's instance and those that have expired. Returns the others,
-- oldest first.
local function other_wants(key, id)
  local wants, own = {}, string.sub(id, 1, 16)
  if not key.has_line then return wants end
  for _, member in ipairs(call('ZRANGEBYSCORE', key.line, WANT, WANT)) do
    local ticket, instance, mode, expiry, woken = string.match(member, '^(%d+) (%x+) (%w+) (%d+) (.)$')
    if instance == own or tonumber(expiry) <= now then
      call('ZREM', key.line, member)
    else
      wants[#wants + 1] =
        { member = member, ticket = ticket, instance = instance, mode = mode, woken = woken == '1' }
    end
  end
  return wants
end

local function is_later(other, id, ticket)
  local difference = other.ticket - ticket
  if difference ~= 0 then return difference > 0 end
  for index = 1, 16 do
    difference = string.byte(other.instance, index) - string.byte(id, index)
    if difference ~= 0 then return difference > 0 end
  end
end

-- Wakes the wants that the key has room for, or only those older than this claim's ticket. Returns
-- whether that leaves room for the claim.
local function wake(key, id, terms)
  local ahead = { holder = key.holder, mode = key.mode, line = key.line, promised = 0 }
  for _, other in ipairs(other_wants(key, id)) do
    if terms.ticket and is_later(other, id, terms.ticket) then break end
    if not Line.has_room(ahead, other.mode) then return false end
    if not other.woken then
      add_want(key, other.ticket, other.instance, other.mode, now + WOKEN_WANT_LASTS, 1)
      call('ZREM', key.line, other.member)
      Line.tell(other.instance, '=' .. key.lock)
    end
    if ahead.holder then
      ahead.promised = ahead.promised + 1
    else
      ahead.holder, ahead.mode = other.instance, other.mode
    end
  end
  return Line.has_room(ahead, terms.mode)
end


return { add = want, wake = wake, LASTS = WANT_LASTS }
