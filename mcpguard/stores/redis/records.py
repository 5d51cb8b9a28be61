"""Record tables in Redis, with data loss detection.

A table is a hash of its records and an index: a sorted set of its fields, scored by expiry time. Neither key has a
TTL, so the `volatile-*` policies never evict them; writes delete the expired records instead. The index also holds the
server's run id, scored by the negated time of the last data loss. After a restart, a flush or a failover, that member
is missing or has another run id.

Release 0.2.0 used the same index, with one key per record in another hash slot. A record moves at its next update.
"""

import copy
import math
from collections.abc import Awaitable, Callable
from typing import Self

from ..base import StoreFull
from ..codec import StorageCodec
from .client import LUA_RUN_ID, RedisClient, RedisOutOfMemory
from .replication import LUA_HAS_REPLICA

_TABLE_FULL = -1
_HAS_LEGACY_KEY = -2
_HAS_REPLICA = -3

_LUA_READ_CLOCK = """
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
"""

# KEYS: index, hash. ARGV: field, legacy key. A value in the hash starts with its expiry as 15 digits of milliseconds.
_LUA_READ_RECORD = f"""{_LUA_READ_CLOCK}
local index, hash, field, legacy_key = KEYS[1], KEYS[2], ARGV[1], ARGV[2]
local stored, current = redis.call('HGET', hash, field), ''
local legacy_expiry = tonumber(redis.call('ZSCORE', index, legacy_key))
if stored then
    local expiry = tonumber(stored:sub(1, 15))
    if not expiry then current = 'invalid' elseif expiry > now then current = stored:sub(16) end
end
"""

_GET_SCRIPT = f"""{_LUA_READ_RECORD}
return not stored and legacy_expiry and {_HAS_LEGACY_KEY} or current
"""

# Further ARGV: expected value, new value, TTL in milliseconds, capacity, and 1 to write nothing if the primary has a
# replica. An empty value means absent.
# Redis checks `maxmemory` only at a script's first write, so no deletion may precede the HSET.
_COMPARE_AND_SWAP_SCRIPT = f"""{_LUA_READ_RECORD}{LUA_HAS_REPLICA}
if not stored and legacy_expiry then return {_HAS_LEGACY_KEY} end
if not stored and tonumber(redis.call('ZSCORE', index, field) or 0) > now then
    -- The record disappeared before its expiry, for example by eviction. Record a data loss.
    redis.call('ZADD', index, -now, {LUA_RUN_ID})
    redis.call('ZREM', index, field)
end
if current ~= ARGV[3] then return 0 end
if ARGV[7] == '1' and has_replica() then return {_HAS_REPLICA} end
if ARGV[4] == '' then
    redis.call('HDEL', hash, field)
    redis.call('ZREM', index, field, legacy_key)
    return 1
end
if current == '' and redis.call('ZCOUNT', index, now + 1, '+inf') >= tonumber(ARGV[6]) then return {_TABLE_FULL} end
local expiry = now + ARGV[5]
local reply = redis.pcall('HSET', hash, field, string.format('%015.0f', expiry) .. ARGV[4])
if type(reply) == 'number' then
    redis.call('ZADD', index, expiry, field)
    redis.call('PERSIST', index)
    reply = 1
end
local expired = redis.call('ZRANGEBYSCORE', index, 1, now, 'LIMIT', 0, 100)
if #expired > 0 then
    redis.call('HDEL', hash, unpack(expired))
    redis.call('ZREM', index, unpack(expired))
end
return reply
"""

# Further ARGV: the value of the legacy key, which is empty if that has expired or been lost, and its TTL.
_MIGRATE_SCRIPT = f"""{_LUA_READ_RECORD}
if stored or not legacy_expiry then return end
if ARGV[3] ~= '' then
    redis.call('HSET', hash, field, string.format('%015.0f', now + ARGV[4]) .. ARGV[3])
    redis.call('ZADD', index, now + ARGV[4], field)
    redis.call('PERSIST', index)
elseif legacy_expiry > now + 1000 then
    redis.call('ZADD', index, -now, {LUA_RUN_ID})
end
redis.call('ZREM', index, legacy_key)
"""

# KEYS: index. The first call can come long after a data loss. If the server has not flushed, evicted or been a
# replica since it started, then the loss time is its start time, which it reports to the second.
_LAST_DATA_LOSS_SCRIPT = f"""{_LUA_READ_CLOCK}
local index, run_id = KEYS[1], {LUA_RUN_ID}
if not redis.call('ZSCORE', index, run_id) then
    local info, loss_time = tostring(redis.pcall('INFO', 'all')), now
    if info:find('evicted_keys:0') and info:find('second_repl_offset:%-1') and not info:find('cmdstat_flush') then
        loss_time = math.min(now, (time[1] - info:match('uptime_in_seconds:(%d+)') + 1) * 1000)
    end
    redis.call('ZREMRANGEBYSCORE', index, '-inf', 0)
    redis.call('ZADD', index, -loss_time, run_id)
end
return -redis.call('ZSCORE', index, run_id)
"""


class RedisRecordTable:
    """A `RecordTable` whose index is at `index_key`.

    If Redis is full, a write is repeated for as long as `release_memory()` returns True. If the primary has a
    replica, a write returns only after a replica has received it.
    """

    def __init__(
        self,
        client: RedisClient,
        index_key: str,
        codec: StorageCodec,
        capacity: int,
        release_memory: Callable[[], Awaitable[bool]],
    ) -> None:
        self._client = client
        self._index_key = index_key
        # A key whose hash tag is another key's name has that key's hash slot.
        self._keys = [index_key, f"{{{index_key}}}:values-v2"]
        self._codec = codec
        self._capacity = capacity
        self._release_memory = release_memory
        self._waits_for_replica = True

    def copy_without_replica_wait(self) -> Self:
        table = copy.copy(self)
        table._waits_for_replica = False
        return table

    async def get(self, key: str) -> bytes | None:
        field, legacy_key = self._derive_names(key)
        return self._codec.decode_record(legacy_key, await self._read_encoded_value(field, legacy_key))

    async def compare_and_swap(self, key: str, expected: bytes | None, new: bytes | None, ttl: float = 0) -> bool:
        field, legacy_key = self._derive_names(key)
        encoded_expected = b"" if expected is None else self._codec.encode_value(legacy_key, expected)
        encoded_new = b"" if new is None or ttl <= 0 else self._codec.encode_value(legacy_key, new)
        if await self._swap_encoded_value(field, legacy_key, encoded_expected, encoded_new, ttl):
            return True
        if expected is None:
            return False
        # Equal values have equal encodings, unless the stored one was sealed with a previous secret.
        encoded_current = await self._read_encoded_value(field, legacy_key)
        if encoded_current is None or self._codec.decode_record(legacy_key, encoded_current) != expected:
            return False
        return await self._swap_encoded_value(field, legacy_key, encoded_current, encoded_new, ttl)

    async def get_last_data_loss_time(self) -> float:
        return int(await self._client.run_script(_LAST_DATA_LOSS_SCRIPT, [self._index_key])) / 1000

    async def get_database_id(self) -> str:
        # During a failover, two primaries can accept writes. Each has its own loss time.
        return str(await self.get_last_data_loss_time())

    async def _read_encoded_value(self, field: str, legacy_key: str) -> bytes | None:
        encoded = await self._client.run_script(_GET_SCRIPT, self._keys, field, legacy_key)
        if encoded == _HAS_LEGACY_KEY:
            encoded = await self._client.execute_command("GET", legacy_key)
            if encoded is None:  # Another process may have just migrated the record.
                encoded = await self._client.run_script(_GET_SCRIPT, self._keys, field, legacy_key)
        return encoded if encoded and isinstance(encoded, bytes) else None

    async def _swap_encoded_value(self, field: str, legacy_key: str, expected: bytes, new: bytes, ttl: float) -> bool:
        arguments = field, legacy_key, expected, new, math.ceil(min(ttl, 1e9) * 1000), self._capacity
        script = _COMPARE_AND_SWAP_SCRIPT
        while True:
            try:
                status = await self._client.run_script(script, self._keys, *arguments, int(self._waits_for_replica))
                if status == _HAS_REPLICA:
                    status = await self._client.run_replicated_script(script, self._keys, *arguments, 0)
                if status == _TABLE_FULL:
                    raise StoreFull(f"the record table is at its capacity of {self._capacity} records")
                if status != _HAS_LEGACY_KEY:
                    return bool(status)
                await self._migrate_record(field, legacy_key)
            except RedisOutOfMemory:
                if not await self._release_memory():
                    raise

    async def _migrate_record(self, field: str, legacy_key: str) -> None:
        ttl_ms = await self._client.execute_command("PTTL", legacy_key)
        encoded = await self._client.execute_command("GET", legacy_key)
        await self._client.run_script(_MIGRATE_SCRIPT, self._keys, field, legacy_key, encoded or b"", ttl_ms)
        await self._client.execute_command("DEL", legacy_key)

    def _derive_names(self, key: str) -> tuple[str, str]:
        """Return the record's hash field, and its key in release 0.2.0, to which its value is still bound."""
        field = self._codec.derive_record_key(self._index_key, key)
        return field, f"{self._index_key}:{field}"
