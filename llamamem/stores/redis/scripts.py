"""The Lua that makes each Redis call atomic, in one round trip.

KEYS[1] is the user's hash of heads, "epoch length written" by list name. KEYS[2] is the user's
journal, and the rest are lists. Redis does not roll a failed script back, so each script makes
every check before its first write. Redis itself refuses only the first write for lack of memory.
"""

from hashlib import sha1

from llamamem.stores.contract import FORMAT_VERSION, READABLE_VERSIONS

# No list's name has braces.
FORMAT_FIELD = "{format}"
# A script answers with a list, or with one of these, or with a format version that is not ours.
CONFLICT, TAMPERED = b"conflict", b"tampered"

_PRELUDE = f"""
local heads, FORMAT_FIELD, FORMAT = KEYS[1], '{FORMAT_FIELD}', '{FORMAT_VERSION}'
local CONFLICT, TAMPERED = '{CONFLICT.decode()}', '{TAMPERED.decode()}'
local format = redis.call('HGET', heads, FORMAT_FIELD)
local readable = {{{", ".join(f"['{it}'] = true" for it in READABLE_VERSIONS)}}}
if format and not readable[format] then return format end

local function name(key) return string.sub(key, #heads + 2) end

-- The epoch and length of a list, and whether its head agrees with what is there.
local function version(key)
    local head = redis.call('HGET', heads, name(key)) or '0 0'
    local epoch, length = string.match(head, '^(%d+) (%d+)')
    local actual = redis.call('LLEN', key)
    return tonumber(epoch), actual, tonumber(length) == actual
end

local function set_head(key, epoch, length, written)
    if length > 0 then
        local head = string.format('%.0f %d %s', epoch, length, written)
        redis.call('HSET', heads, name(key), head, FORMAT_FIELD, FORMAT)
    else
        redis.call('HDEL', heads, name(key))
        if redis.call('HLEN', heads) == 1 then redis.call('DEL', heads) end -- Only the format.
    end
end
"""


class LuaScript:
    """A Lua script, with the hash by which Redis caches it."""

    def __init__(self, body: str) -> None:
        self.text = _PRELUDE + body
        self.sha = sha1(self.text.encode(), usedforsecurity=False).hexdigest()


# ARGV[1]: [start, stop or null] for each list.
READ = LuaScript("""
local found = {}
for i, read in ipairs(cjson.decode(ARGV[1])) do
    local key, start, stop = KEYS[i + 2], read[1], read[2]
    local epoch, length, intact = version(key)
    if not intact then return TAMPERED end
    if start < 0 then start = math.max(length + start, 0) end
    if stop == cjson.null or stop > length then stop = length end
    found[i] = {epoch, length, start < stop and redis.call('LRANGE', key, start, stop - 1) or {}}
end
return found
""")

# ARGV[1]: [item count, keep or null, expected version, epoch or null, fresh epoch, time] for each
# list. Then all the items.
COMMIT = LuaScript("""
local writes, versions, next_item = cjson.decode(ARGV[1]), {}, 2
for i, write in ipairs(writes) do
    local epoch, length, intact = version(KEYS[i + 2])
    if not intact then return TAMPERED end
    local expect = type(write[3]) == 'number' and {write[3], length} or write[3]
    if expect ~= cjson.null and (expect[1] ~= epoch or expect[2] ~= length) then return CONFLICT end
    versions[i] = {epoch, length}
end
for i, write in ipairs(writes) do
    local key, count, keep = KEYS[i + 2], write[1], write[2]
    local epoch, length = unpack(versions[i])
    local cuts = keep ~= cjson.null
    if cuts or count > 0 then
        if cuts or length == 0 then epoch = write[4] end
        if cuts and keep < length then
            if keep == 0 then
                redis.call('UNLINK', key)
            else
                redis.call('LTRIM', key, 0, keep - 1)
            end
            length = keep
        end
        local last_item = next_item + count - 1
        for first = next_item, last_item, 1000 do -- Lua's stack holds 8000 values.
            length = redis.call('RPUSH', key, unpack(ARGV, first, math.min(first + 999, last_item)))
        end
        next_item = last_item + 1
        set_head(key, epoch, length, write[5])
        versions[i] = {length > 0 and epoch or 0, length}
    end
end
return versions
""")

HEADS = LuaScript("""
local _, _, intact = version(KEYS[2])
return intact and redis.call('HGETALL', heads) or TAMPERED
""")

NAMES = LuaScript("return redis.call('HKEYS', heads)")

# Accepts what is there now. New epochs tell every cache and index to look again.
# ARGV[1]: a fresh epoch. ARGV[2]: the time.
REPAIR = LuaScript("""
local journal, changed = KEYS[2], false
for i = 2, #KEYS do
    local _, length, intact = version(KEYS[i])
    if not intact then
        set_head(KEYS[i], ARGV[1], length, ARGV[2])
        changed = true
    end
end
if changed and redis.call('HLEN', heads) > 1 then
    set_head(journal, ARGV[1], redis.call('RPUSH', journal, name(journal)), ARGV[2])
end
return {}
""")
