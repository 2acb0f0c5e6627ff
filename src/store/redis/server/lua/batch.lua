-- The operations of a batch, and their answers. Arguments are what a batch costs most, so an
-- operation has none of its own but its lock key.
--
-- ARGV[4]: the operations' claim ids, joined.
-- ARGV[5]: their terms, as "<how many in a row> <terms>," for each run of equal ones.
-- ARGV[6]: the number of leading withdrawals.

local reply = ...
local call, sub, ids = redis.call, string.sub, ARGV[4]

-- The operations left for the long path, as (index, terms, whether the key may have a line) in a
-- row. Once a key has one, its later operations are left too, and so keep their order.
local left, is_left = {}, {}

return {
  count = #ids / 32,
  withdrawals = tonumber(ARGV[6]),
  -- Gives each run's length and terms.
  runs = string.gmatch(ARGV[5], '(%d+) ([^,]*),'),
  left = left,
  is_left = is_left,

  id_of = function(index) return sub(ids, 32 * index - 31, 32 * index) end,

  leave = function(index, lock, terms, lined)
    local at = #left
    left[at + 1], left[at + 2], left[at + 3], is_left[lock] = index, terms, lined, true
  end,

  -- Adds an answer to the reply. `ok` and what follows it are from pcall: one bad key fails alone,
  -- with the status -1.
  report = function(index, ok, status, value)
    if not ok then status, value = -1, type(status) == 'table' and status.err or status end
    local length = #reply
    reply[length + 1], reply[length + 2], reply[length + 3] = index, status, value
  end,

  -- Never shortens the lease, and always writes. Returns the new one, if the key was still there.
  extend = function(lock, lease)
    local lasts = math.max(call('PTTL', lock), tonumber(lease))
    return call('PEXPIRE', lock, string.format('%.0f', lasts)) == 1 and lasts
  end,
}
