-- One replica gives its changes and takes the others', in one step. Of two versions of an entry the later stamp wins.
-- ARGV: the schema, its cursor (0 for everything), the seconds that a deletion is kept, its name, and the seconds that
-- its lease lasts; then name, stamp, value for each change.
local entries, changes, deletions, counter, schema, receipt, leases, cursors = unpack(KEYS)
local cursor, kept, replica, lease = ARGV[2], tonumber(ARGV[3]), ARGV[4], tonumber(ARGV[5])

redis.call("SETNX", schema, ARGV[1])
if redis.call("GET", schema) ~= ARGV[1] then
  return redis.error_reply("it was written by a newer egressgate")
end
-- Without its receipt, this store has lost data or forgotten the replica, which must then compare everything.
if cursor ~= "0" and redis.call("GET", receipt) ~= cursor then
  return false
end

local now = tonumber(redis.call("TIME")[1])
redis.call("SETNX", counter, 1)
for at = 6, #ARGV, 3 do
  local name, stamp, value = ARGV[at], ARGV[at + 1], ARGV[at + 2]
  local held = redis.call("HGET", entries, name)
  if not held or (tonumber(string.match(held, "^%d+")) or 0) < tonumber(stamp) then
    redis.call("HSET", entries, name, stamp .. " " .. value)
    redis.call("ZADD", changes, redis.call("INCR", counter), name)
    if value == "" then
      redis.call("ZADD", deletions, now, name)
    else
      redis.call("ZREM", deletions, name)
    end
  end
end
for _, name in ipairs(redis.call("ZRANGEBYSCORE", deletions, 0, now - kept, "LIMIT", 0, 100)) do
  redis.call("HDEL", entries, name)
  redis.call("ZREM", changes, name)
  redis.call("ZREM", deletions, name)
end

-- A replica's cursor acknowledges every change up to it. `now` is rounded down, so a lease is kept a second longer.
redis.call("ZADD", leases, now + lease + 1, replica)
redis.call("HSET", cursors, replica, cursor)
for _, gone in ipairs(redis.call("ZRANGEBYSCORE", leases, 0, now)) do
  redis.call("ZREM", leases, gone)
  redis.call("HDEL", cursors, gone)
end
local latest = redis.call("GET", counter)
local acknowledged = tonumber(latest)
for _, other in ipairs(redis.call("ZRANGEBYSCORE", leases, 0, "+inf")) do
  if other ~= replica then
    acknowledged = math.min(acknowledged, tonumber(redis.call("HGET", cursors, other) or 0))
  end
end

local answer = { latest, acknowledged }
redis.call("SET", receipt, answer[1], "EX", math.floor(kept / 2))
for _, name in ipairs(redis.call("ZRANGEBYSCORE", changes, "(" .. cursor, "+inf")) do
  table.insert(answer, name)
  table.insert(answer, redis.call("HGET", entries, name) or "0 ")
end
return answer
