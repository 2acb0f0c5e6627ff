-- The long path: the operations that the short paths left.
--
-- `load_key` takes an operation's index and whether its key may have a line. `witness` is the
-- counter that shows a loss of data. Every GRANTED has written something, or a WAIT after the script
-- would not cover it.

local clock, batch, Counter, Line, witness, load_key = ...
local call, digits, now = redis.call, clock.digits, clock.now
local settle, grant, GROUP = Line.settle, Line.grant, Line.GROUP
local ABSENT, GRANTED, WAITING, MISMATCH, CLOSED = 0, 1, 2, 3, 4
-- In microseconds. New instances claim nothing under a younger counter, as in node.rs.
local ROLL_CALL = 1000000

local function withdraw(key, id, terms)
  if key.holder == id then
    Line.free(key)
  elseif call('ZREM', key.line, id, id .. '/' .. terms.mode) > 0 and key.holder == GROUP then
    Line.fit_group(key)
  elseif key.recorded and string.sub(key.recorded, 1, 32) == id then
    -- Another client has taken its evicted key.
    Line.changed(key)
  end
  settle(key)
  return ABSENT, 0
end

-- What follows the expiry is a score and a member to add as well.
local function wait(key, id, expiry, ...)
  call('ZADD', key.line, string.format('%.17g', -expiry), id, ...)
  Line.keep_until(key, expiry)
  return WAITING, key.holder == Line.FOREIGN and 0 or 1
end

local function renew_lone_holder(key, terms)
  if not batch.extend(key.lock, terms.lease) then return ABSENT, 0 end
  Line.changed(key)
  if key.mode == 'x' and terms.mode == 's' then
    key.mode = 's'
    Line.write_lock(key)
    settle(key)
  end
  return GRANTED, tonumber(key.grant)
end

-- A long lease outlasts the closure, so its holder takes the key back while nobody can have had it.
local function keep(key, id, terms)
  local is_untouched = witness.closed and clock.micros - witness.first < ROLL_CALL
  if not is_untouched or not Line.has_room(key, terms.mode) then return ABSENT, 0 end
  grant(key, id, terms.mode, now + terms.lease, terms.kept)
  return GRANTED, tonumber(key.grant)
end

local function renew_or_place(key, id, terms)
  local someone_waits, counter = settle(key), key.counter
  -- Also a claim that is here already: it may have come before the loss was noticed.
  if counter.closed and terms.places then
    return CLOSED, math.ceil((counter.closed_until - clock.micros) / 1000)
  end
  if key.holder == id then return renew_lone_holder(key, terms) end

  local score = key.has_line and tonumber(call('ZSCORE', key.line, id))
  if score and score > 0 then
    grant(key, id, key.mode, math.max(score, now + terms.lease))
    return GRANTED, tonumber(key.grant)
  elseif score and -score > now then
    return wait(key, id, math.max(-score, now + terms.waiting_lease))
  elseif score then
    call('ZREM', key.line, id, id .. '/' .. terms.mode)
  end

  if terms.kept then return keep(key, id, terms) end
  if not terms.places then return ABSENT, 0 end
  if key.holder and terms.mode ~= key.mode and tonumber(terms.mode) and tonumber(key.mode) then
    return MISMATCH, tonumber(key.mode)
  end
  if not someone_waits and Line.has_room(key, terms.mode) then
    grant(key, id, terms.mode, now + terms.lease)
    return GRANTED, tonumber(key.grant)
  end
  if terms.action == 't' then return ABSENT, 0 end
  local place = digits(Line.FIRST_PLACE + Counter.advance(counter))
  return wait(key, id, now + terms.waiting_lease, place, id .. '/' .. terms.mode)
end

local function apply(index, terms, lined)
  local key = load_key(index, lined)
  Line.drop_expired_holders(key)
  return (terms.action == 'w' and withdraw or renew_or_place)(key, batch.id_of(index), terms)
end

local left = batch.left
for at = 1, #left, 3 do
  local index = left[at]
  local ok, status, value = pcall(apply, index, left[at + 1], left[at + 2])
  if not ok or index > batch.withdrawals then batch.report(index, ok, status, value) end
end
