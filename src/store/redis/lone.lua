-- Claims that have their key to themselves. Most batches have no others, and end here: defining the
-- long path would cost a small one more than its commands do. Follows batch.lua.
--
-- Terms are "<w|r|t|q> <x|s|permits> <lease ms> <waiting lease ms, with line.lua's fraction>".
--
-- The reply goes on with the batch's grant number, which each claim that finds its key idle gets,
-- then (index, status, value) for the other operations, except leading withdrawals that succeeded.
-- Every GRANTED has written something, or a WAIT after the script would not cover it.

local ABSENT, GRANTED, WAITING, MISMATCH, CLOSED, FAILED = 0, 1, 2, 3, 4, 5

reply[3] = 0

local function renew_if_unchanged(index, terms)
  local lock, start = KEYS[index + 1], id_of(index) .. '/' .. terms.mode .. '/'
  local value = call('GET', lock)
  if value and sub(value, 1, #start) == start and extend(lock, terms.lease) then
    report(index, FAILED, true, GRANTED, tonumber(sub(value, #start + 1)))
    return true
  end
end

local function read_terms(text)
  local action, mode, lease, waiting_lease = string.match(text, '^(%a) (%w+) (%d+) ([%d.]+)$')
  local terms = { action = action, mode = mode, lease = lease, waiting_lease = waiting_lease }
  if action == 'r' then terms.short_path = renew_if_unchanged end
  return terms
end

-- Grants of different keys can share a number.
local batch_grant
local function tail_for(terms)
  if closed or terms.action ~= 't' and terms.action ~= 'q' then return end
  if not batch_grant then
    local ok, number = pcall(next_number)
    if not ok then return end
    batch_grant, reply[3] = number, reply[1]
  end
  return '/' .. terms.mode .. '/' .. batch_grant
end

run_short_paths(read_terms, tail_for)
if #left == 0 then return reply end

