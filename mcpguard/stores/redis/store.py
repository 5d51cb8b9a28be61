"""The Redis store of one namespace: its key prefix and its connections."""

from ...crypto import Secret
from ..base import CacheBackend, RecordTable
from ..codec import StorageCodec
from .cache import RedisCacheBackend
from .client import KEY_PREFIX, RedisClient
from .entries import SharedEntries
from .records import RedisRecordTable

RECORD_TIMEOUT = 1.0
"""Maximum time, in seconds, that a record table waits for one Redis command."""


class RedisStore:
    """A `Store` on the Redis or Valkey server at `url`."""

    def __init__(self, url: str, namespace: str, secret: Secret | None) -> None:
        self._url = url
        self._codec = StorageCodec(namespace, secret)
        self._key_prefix = f"{KEY_PREFIX}:{self._codec.namespace_id}:"
        self._record_client = RedisClient(url, timeout=RECORD_TIMEOUT)
        self._shared_entries = SharedEntries(url, self._key_prefix, self._codec)
        self._cache_backends: list[RedisCacheBackend] = []

    def create_cache_backend(self, max_size: int) -> CacheBackend:
        shared_entries = self._shared_entries if self._codec.has_secret else None
        backend = RedisCacheBackend(self._url, self._key_prefix, shared_entries, max_size)
        self._cache_backends.append(backend)
        return backend

    def get_record_table(self, table: str, capacity: int) -> RecordTable:
        index_key, release_memory = f"{self._key_prefix}records:{table}", self._shared_entries.evict_entries
        return RedisRecordTable(self._record_client, index_key, self._codec, capacity, release_memory)

    async def read_info(self, section: str) -> dict[str, str]:
        """Return the fields of a section of `INFO`, or an empty dict if scripts may not run that command."""
        return await self._shared_entries.read_info(section)

    async def aclose(self) -> None:
        for backend in self._cache_backends:
            await backend.aclose()
        await self._shared_entries.aclose()
        await self._record_client.aclose()
