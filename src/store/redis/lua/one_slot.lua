-- The script for a batch on one server, or on one slot of a cluster.
--
-- KEYS: the counter, then each operation's lock key.
--
-- The reply goes on with the batch's grant number, which each claim that finds its key idle gets,
-- and the values of the locks whose lone holders were renewed, in order and joined by spaces. Then
-- comes (index, status, value) for the other operations, except leading withdrawals that succeeded.

local clock = load_clock()
local Counter = load_counter(clock)
local counter, reply = Counter.open(KEYS[1])
local record = ARGV[3] ~= '' and load_record(clock, counter.prefix .. 'holds', '0')
local batch, renewed = load_batch(reply), {}
reply[3], reply[4] = 0, ''

-- Grants of different keys can share a number.
local number
local function tail_for(terms)
  if counter.closed or not terms.places then return end
  if not number then
    local ok, text = pcall(Counter.advance, counter)
    if not ok then return end
    number, reply[3] = text, counter.last
  end
  return '/' .. terms.mode .. '/' .. number
end

load_idle(clock, batch, counter, record, load_terms(clock, batch, record, renewed), tail_for)
if renewed[1] then reply[4] = table.concat(renewed, ' ') end

-- Most batches end here: defining the long path would cost a small one more than its commands do.
if #batch.left > 0 then
  local Line = load_line(clock, Counter, record)
  load_claims(clock, batch, Counter, Line, counter, function(index, lined)
    return Line.load(counter, KEYS[index + 1], lined)
  end)
end
if record then record.save() end
-- No watch sweeps the record of a slot that has its own calls.
if ARGV[3] == 'record' and batch.withdrawals > 0 then record.sweep(0) end
reply[1] = counter.last
return reply
