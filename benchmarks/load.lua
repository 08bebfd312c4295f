-- Posts the bodies in a file in turn, and prints the results as one line of JSON.
-- Each body follows a line with its length and the length of its JSON, or 0 if it is all JSON.
-- A second argument is an API key.
local requests, turn = {}, 0

function init(args)
  local file = io.open(args[1], "rb")
  for line in file:lines() do
    local length, json_length = line:match("(%d+) (%d+)")
    local headers = {["Content-Type"] = "application/json"}
    if json_length ~= "0" then headers = {["Inference-Header-Content-Length"] = json_length} end
    if args[2] then headers["Authorization"] = "Bearer " .. args[2] end
    requests[#requests + 1] = wrk.format("POST", nil, headers, file:read(tonumber(length)))
  end
end

function request()
  turn = turn % #requests + 1
  return requests[turn]
end

function done(summary, latency)
  local errors = summary.errors
  print(string.format(
    '{"per_second": %f, "p50_ms": %f, "p99_ms": %f, "errors": %d}',
    summary.requests / summary.duration * 1e6, latency:percentile(50) / 1e3, latency:percentile(99) / 1e3,
    errors.connect + errors.read + errors.write + errors.status + errors.timeout))
end
