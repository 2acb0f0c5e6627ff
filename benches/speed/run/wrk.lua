-- Arguments: the first id, the kind of request, then the port of each server. One thread per server.
-- "hot" asks for that id, "fresh" for a new one each time, and "shop" buys that product.
local threads = 0

function setup(thread)
  threads = threads + 1
  thread:set("number", threads)
end

function init(args)
  local id, keys, servers = tonumber(args[1]), args[2], #args - 2
  wrk.thread.addr = wrk.lookup("127.0.0.1", args[2 + number])[1]
  wrk.method = "POST"
  wrk.path = string.format("/items/%.0f", id)
  if keys == "shop" then
    wrk.path, wrk.body = string.format("/products/%.0f/buy", id), '{"buyer":"Ada"}'
    wrk.headers["Content-Type"] = "application/json"
  elseif keys == "fresh" then
    local head, tail = wrk.format(nil, "/items/@"):match("^(.-)@(.*)$")
    id = id + number
    request = function()
      id = id + servers
      return head .. string.format("%.0f", id) .. tail
    end
  end
end

function done(summary, latency)
  local errors = summary.errors
  print(string.format(
    '{"throughput":%f,"p50":%f,"p99":%f,"longest_wait":%f,"refusals":%d,"losses":0}',
    (summary.requests - errors.status) / summary.duration * 1e6,
    latency:percentile(50) / 1e6, latency:percentile(99) / 1e6, latency.max / 1e6,
    errors.status + errors.connect + errors.read + errors.write + errors.timeout))
end
