"""The cache entries of one namespace in Redis, within a size limit that leaves memory for records."""

import copy
import math
import time
from collections.abc import Sequence

from ..base import OWNER_QUOTA_DIVISOR, CacheEntry
from ..clock import add_clock_reference, correct_expiry
from ..codec import StorageCodec
from .client import RedisClient
from .invalidation import CACHE_TIMEOUT

_MAX_CONNECTIONS = 8
_MAXMEMORY_ENTRY_DIVISOR = 32
"""An entry over `maxmemory / _MAXMEMORY_ENTRY_DIVISOR` is not sent, because Redis's buffers use that memory too."""

# KEYS: index, usage. The index orders all entries by age, and each owner has a similar index. The usage hash holds
# each entry's owner and size, each owner's total size, and the overall total under '*'.
_LUA_DELETE_ENTRY = """
local index, usage = KEYS[1], KEYS[2]
local function get_total(field) return tonumber(redis.call('HGET', usage, field) or 0) end
local function delete_entry(key)
    local key_owner, bytes = string.match(redis.call('HGET', usage, key) or '', '(%w+) (%d+)')
    if key_owner then
        redis.call('HINCRBY', usage, '*', '-' .. bytes)
        if redis.call('HINCRBY', usage, key_owner, '-' .. bytes) <= 0 then redis.call('HDEL', usage, key_owner) end
        redis.call('HDEL', usage, key)
        redis.call('ZREM', index .. ':' .. key_owner, key)
    end
    redis.call('ZREM', index, key)
    return redis.call('DEL', key) == 1 and tonumber(bytes) or 0
end
"""

# KEYS: index, usage, entry, owner's index. ARGV: value, TTL in milliseconds, owner, entry size, maximum size.
# An entry is stored only if Redis then uses at most half of `maxmemory`. Redis checks `maxmemory` only at a script's
# first write, so that must be one that it can reject. Returns `maxmemory`, or 0 if there is none or it is unknown.
_PUT_SCRIPT = f"""{_LUA_DELETE_ENTRY}
local entry, owner_index, ttl, owner, size = KEYS[3], KEYS[4], tonumber(ARGV[2]), ARGV[3], tonumber(ARGV[4])
local time, memory = redis.call('TIME'), tostring(redis.pcall('INFO', 'memory'))
local now = time[1] .. string.format('%06d', time[2])
local maxmemory, max_size, excess = tonumber(memory:match('\\nmaxmemory:(%d+)') or 0), tonumber(ARGV[5]), 0
if maxmemory > 0 then excess = memory:match('used_memory:(%d+)') + size - maxmemory / 2 end
local quota = math.min(max_size, excess > 0 and get_total('*') or max_size) / {OWNER_QUOTA_DIVISOR}

redis.call('SET', entry, '', 'PX', 1)
delete_entry(entry)
while excess > 0 or get_total('*') + size > max_size do
    local oldest = get_total(owner) + size > quota and redis.call('ZRANGE', owner_index, 0, 0)[1]
    oldest = oldest or redis.call('ZRANGE', index, 0, 0)[1]
    if oldest then
        excess = excess - delete_entry(oldest)
        redis.call('ZREM', owner_index, oldest)
    else
        redis.call('DEL', usage)
        if excess > 0 then return maxmemory end
    end
end
redis.call('SET', entry, ARGV[1], 'PX', ARGV[2])
redis.call('HSET', usage, entry, owner .. ' ' .. ARGV[4])
redis.call('HINCRBY', usage, owner, ARGV[4])
redis.call('HINCRBY', usage, '*', ARGV[4])
redis.call('ZADD', index, now, entry)
redis.call('ZADD', owner_index, now, entry)
for _, key in ipairs({{index, owner_index, usage}}) do
    if redis.call('PTTL', key) < ttl then redis.call('PEXPIRE', key, ARGV[2]) end
end
return maxmemory
"""

# KEYS: index, usage. The first write is a deletion, which Redis permits when it is full.
_EVICT_SCRIPT = f"""{_LUA_DELETE_ENTRY}
local keys = redis.call('ZRANGE', index, 0, 999)
for _, key in ipairs(keys) do
    redis.call('DEL', key)
    delete_entry(key)
end
return #keys
"""

# KEYS: entries. Returns the value and the TTL in milliseconds of each.
_READ_SCRIPT = """
local entries = {}
for i, value in ipairs(redis.call('MGET', unpack(KEYS))) do entries[i] = {value, redis.call('PTTL', KEYS[i])} end
return entries
"""

# KEYS: any key, which selects the node of a cluster.
_INFO_SCRIPT = "return tostring(redis.pcall('INFO', ARGV[1]))"


class SharedEntries:
    """Sealed entries under one hash tag, so that a script can evict any of them. Methods raise `StoreError`."""

    def __init__(self, url: str, key_prefix: str, codec: StorageCodec) -> None:
        self._client = RedisClient(url, max_connections=_MAX_CONNECTIONS, timeout=CACHE_TIMEOUT)
        self._key_prefix = f"{{{key_prefix}cache}}:"
        self._index_keys = [f"{self._key_prefix}index", f"{self._key_prefix}usage"]
        self._codec = codec
        self._maxmemory: int | None = None

    async def read_entries(self, keys: Sequence[bytes]) -> dict[bytes, CacheEntry]:
        """Return the valid entries under `keys`. None expires later than its Redis key, whatever this clock says."""
        redis_keys = [self._build_redis_key(key) for key in keys]
        rows, entries = await self._client.run_script(_READ_SCRIPT, redis_keys), {}
        for key, redis_key, (encoded, ttl_ms) in zip(keys, redis_keys, rows, strict=True):
            if entry := self._codec.decode_entry(redis_key, encoded):
                expires_at = min(correct_expiry(entry).expires_at, time.time() + ttl_ms / 1000)
                entries[key] = copy.replace(entry, expires_at=expires_at)
        return entries

    async def write_entry(self, key: bytes, entry: CacheEntry, max_size: int) -> None:
        """Store `entry` if it fits, and evict others so that all of them use at most `max_size` bytes."""
        if self._maxmemory is None:
            self._maxmemory = int((await self.read_info("memory")).get("maxmemory", 0))
        ttl_ms = math.ceil(min(entry.expires_at - time.time(), 1e9) * 1000)
        if ttl_ms <= 0 or 0 < self._maxmemory < entry.size * _MAXMEMORY_ENTRY_DIVISOR:
            return
        redis_key, owner = self._build_redis_key(key), self._codec.derive_storage_key(entry.owner.encode())
        keys = [*self._index_keys, redis_key, f"{self._index_keys[0]}:{owner}"]
        encoded = self._codec.encode_entry(redis_key, add_clock_reference(entry))
        self._maxmemory = await self._client.run_script(_PUT_SCRIPT, keys, encoded, ttl_ms, owner, entry.size, max_size)

    async def evict_entries(self) -> bool:
        """Delete the oldest 1,000 entries. Return False if there were none."""
        return bool(await self._client.run_script(_EVICT_SCRIPT, self._index_keys))

    async def read_info(self, section: str) -> dict[str, str]:
        """Return the fields of a section of `INFO`, or an empty dict if scripts may not run that command."""
        text = (await self._client.run_script(_INFO_SCRIPT, self._index_keys[:1], section)).decode()
        return dict(line.split(":", 1) for line in text.splitlines() if ":" in line) if text.startswith("#") else {}

    async def aclose(self) -> None:
        await self._client.aclose()

    def _build_redis_key(self, key: bytes) -> str:
        return f"{self._key_prefix}entry:{self._codec.derive_storage_key(key)}"
