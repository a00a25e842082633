"""The registry's Lua scripts. Redis runs each whole or not at all. registry.py lists the keys."""

ADAPTER_KEYS = ("adapter", "dropped")
"""Each is followed by `:<name>`."""
SHARED_KEYS = (
    *("names", "counters", "steered", "pins", "references"),
    *("places", "garbage", "stamp", "leases", "doomed"),
)

_PRELUDE = f"""
local {", ".join((*ADAPTER_KEYS, *SHARED_KEYS))} = unpack(KEYS)

local function discard(digest)
  redis.call('ZADD', garbage, redis.call('INCR', stamp), digest)
end

local function release(digest)
  if redis.call('HINCRBY', references, digest, -1) == 0 then
    redis.call('HDEL', references, digest)
    discard(digest)
  end
end

local function record(number)
  return redis.call('HGET', adapter, 'v:' .. number)
end

local function activate(number)
  redis.call('HSET', adapter, 'active', number)
  redis.call('HDEL', adapter, 's:' .. number)
end

-- Pins `name` with that record, or returns what would run out. Pins that already take more than
-- `room`, as after a restart with fewer slots, may stay as long as they do not grow.
local function pin(name, content, room)
  local fields, others = cjson.decode(content), redis.call('HGETALL', pins)
  local bytes, limits = fields.own_bytes, cjson.decode(room)
  for _, each in ipairs(fields.tables) do
    bytes = {{bytes[1] + each[2][1], bytes[2] + each[2][2]}}
  end
  local wants = {{slots = 1, heads = math.min(#fields.tables, 1), bytes = bytes}}
  for _, kind in ipairs({{'slots', 'heads', 'bytes'}}) do
    local function share(of) return kind == 'bytes' and of.bytes[limits.width] or of[kind] end
    local taken, had = share(wants), 0
    for index = 1, #others, 2 do
      local own = share(cjson.decode(others[index + 1]))
      if others[index] == name then had = own else taken = taken + own end
    end
    if share(wants) > had and taken > limits[kind] then return kind end
  end
  redis.call('HSET', pins, name, cjson.encode(wants))
end

local function changed(number, before, gone)
  local state = redis.call('HMGET', adapter, 'active', 'pinned', 'min_replicas')
  return {{'done', number, record(number), record(state[1]), state, before, gone}}
end
"""

RESERVE = (
    _PRELUDE
    + """
local digest, place = unpack(ARGV)
redis.call('HSETNX', places, digest, place)
if redis.call('HEXISTS', references, digest) == 0 then discard(digest) end
return redis.call('HGET', places, digest)
"""
)

PUBLISH = (
    _PRELUDE
    + """
local name, digest, place, content, mode, keep, room = unpack(ARGV)
if redis.call('HGET', places, digest) ~= place then
  redis.call('SADD', doomed, place)
  return {'expired'}
end
local active = redis.call('HGET', adapter, 'active')
local number = redis.call('HGET', adapter, 'd:' .. digest)
local had = number or redis.call('SISMEMBER', dropped, string.sub(digest, 1, 16)) == 1
if active and (mode == 'create' or (mode == 'once' and had)) then return {'exists'} end
local before, activates = active and record(active), not active or mode ~= 'stage'
if activates and redis.call('HEXISTS', pins, name) == 1 then
  local lacking = pin(name, content, room)
  if lacking then return {lacking} end
end

if not number then
  number = tostring(redis.call('HINCRBY', counters, name, 1))
  redis.call('HSET', adapter, 'v:' .. number, content, 'd:' .. digest, number, 's:' .. number, 1)
  redis.call('HINCRBY', references, digest, 1)
  redis.call('ZREM', garbage, digest)
  redis.call('ZADD', names, 0, name)
end
if activates then
  active = number
  activate(number)
end

local numbers, gone = {}, {}
for _, field in ipairs(redis.call('HKEYS', adapter)) do
  numbers[#numbers + 1] = string.match(field, '^v:(.*)')
end
table.sort(numbers, function(a, b) return tonumber(a) < tonumber(b) end)
for _, old in ipairs(numbers) do
  if #numbers - #gone > tonumber(keep) and old ~= active and old ~= number then
    local own = cjson.decode(record(old)).digest
    redis.call('HDEL', adapter, 'v:' .. old, 's:' .. old, 'd:' .. own)
    redis.call('SADD', dropped, string.sub(own, 1, 16))
    release(own)
    gone[#gone + 1] = old
  end
end

local failed = string.match(redis.call('HGET', adapter, 'error') or '', '^Version (%d+):')
-- The files of this version have just been written anew.
if failed and (failed == number or not record(failed)) then redis.call('HDEL', adapter, 'error') end
return changed(number, before, gone)
"""
)

STEER = (
    _PRELUDE
    + """
local name, number, pinned, min_replicas, room = unpack(ARGV)
local state = redis.call('HMGET', adapter, 'active', 'pinned', 'min_replicas')
if not state[1] then return {'unknown'} end
if number == '' then number = state[1] end
if pinned == '' then pinned = state[2] or '0' end
if min_replicas == '' then min_replicas = state[3] or '0' end
if not record(number) then return {'unknown'} end
if pinned == '1' then
  local lacking = pin(name, record(number), room)
  if lacking then return {lacking} end
else
  redis.call('HDEL', pins, name)
end
activate(number)
redis.call('HSET', adapter, 'pinned', pinned, 'min_replicas', min_replicas)
redis.call((pinned == '1' or min_replicas ~= '0') and 'SADD' or 'SREM', steered, name)
return changed(number, record(state[1]), {})
"""
)

DELETE = (
    _PRELUDE
    + """
-- A Redis that is full runs a script only if its first write frees memory.
redis.call('ZREM', names, ARGV[1])
for _, field in ipairs(redis.call('HKEYS', adapter)) do
  local digest = string.match(field, '^d:(.*)')
  if digest then release(digest) end
end
redis.call('SREM', steered, ARGV[1])
redis.call('HDEL', pins, ARGV[1])
return redis.call('DEL', adapter, dropped)
"""
)

RENEW = (
    _PRELUDE
    + """
local holder, seconds, lease = ARGV[1], tonumber(ARGV[2]), cjson.decode(ARGV[3])
local clock = redis.call('TIME')
local now = clock[1] + clock[2] / 1e6
local last = redis.call('HGET', leases, holder)
-- If this renewal is late, Redis may have been away, and the others could not renew either.
local late = not last or cjson.decode(last).ends < now + seconds / 2
lease.ends = now + seconds
redis.call('HDEL', leases, holder) -- As in DELETE.
redis.call('HSET', leases, holder, cjson.encode(lease))

local seen, used, all = lease.seen, {}, redis.call('HGETALL', leases)
for index = 1, #all, 2 do
  local other = cjson.decode(all[index + 1])
  if other.ends < now and late then
    other.ends = lease.ends
    redis.call('HSET', leases, all[index], cjson.encode(other))
  end
  if other.ends < now then
    redis.call('HDEL', leases, all[index])
  else
    seen = math.min(seen, other.seen)
    for _, digest in ipairs(other.uses) do used[digest] = true end
  end
end
for _, digest in ipairs(redis.call('ZRANGEBYSCORE', garbage, 0, seen)) do
  if not used[digest] then
    redis.call('SADD', doomed, redis.call('HGET', places, digest))
    redis.call('HDEL', places, digest)
    redis.call('ZREM', garbage, digest)
  end
end
return redis.call('SRANDMEMBER', doomed, 1000)
"""
)

RESOLVE = """
local found = {}
for index, adapter in ipairs(KEYS) do
  local state = redis.call('HMGET', adapter, 'active', 'pinned', 'min_replicas')
  state[1] = ARGV[1] or state[1] or ''
  state[4] = redis.call('HGET', adapter, 'v:' .. state[1])
  found[index] = state
end
return found
"""

HAVE_FIELDS = """
local found = {}
for index, key in ipairs(KEYS) do found[index] = redis.call('HEXISTS', key, ARGV[index]) end
return found
"""

SET_IF_FIELD_EXISTS = """
-- Each write waits for the disk, and every request for a broken adapter comes here.
local news = redis.call('HGET', KEYS[1], ARGV[2]) ~= ARGV[3]
if news and redis.call('HEXISTS', KEYS[1], ARGV[1]) == 1 then
  redis.call('HSET', KEYS[1], ARGV[2], ARGV[3])
end
"""

LEAD = """
local leader = redis.call('GET', KEYS[1])
if leader and leader ~= ARGV[1] then return 0 end
redis.call('DEL', KEYS[1])  -- A full Redis runs a script to its end once it has written.
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
return 1
"""
