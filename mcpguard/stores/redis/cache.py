"""The Redis cache backend: sealed entries in Redis, behind a local cache in this process's memory."""

import contextlib
import copy
import logging
import time
import zlib
from collections.abc import Sequence

from ...crypto import SECRET_ENV_VAR, SECRET_GENERATION_HINT
from ..base import CacheEntry, StoreError
from ..memory import MemoryCacheBackend
from .entries import SharedEntries
from .invalidation import GLOBAL_TAG, InvalidationSynchronizer

logger = logging.getLogger("mcpguard")

_KEY_TAG_COUNT = 16384


class RedisCacheBackend:
    """A `CacheBackend` that replicas share. Without `shared_entries` they share only invalidations.

    An entry in the local cache has this process's generation. An entry in Redis has the shared generation, which is
    the same in all processes. Nothing is served or stored while Redis is unavailable.
    """

    is_in_memory = False

    def __init__(self, url: str, key_prefix: str, shared_entries: SharedEntries | None, max_size: int) -> None:
        self._local_cache = MemoryCacheBackend(max_size)
        self.max_entry_size = self._local_cache.max_entry_size
        self._max_size = max_size
        self._shared_entries = shared_entries
        self._synchronizer = InvalidationSynchronizer(url, f"{key_prefix}changes", self._local_cache)
        if max_size and shared_entries is None:
            message = "%s is not set, so replicas share no cached results, and each machine seals with its own key. %s"
            logger.warning(message, SECRET_ENV_VAR, SECRET_GENERATION_HINT)

    async def get(self, *keys: bytes) -> CacheEntry | None:
        # The lease is not enough here: a user's previous request may just have changed the result at another replica.
        if not await self._synchronizer.wait_for_sync():
            return None
        entry = await self._local_cache.get(*keys)
        if self._shared_entries is None or not keys or (entry is not None and entry.expires_at > time.time()):
            return entry
        with contextlib.suppress(StoreError):
            await self._store_newer_entries(await self._shared_entries.read_entries(keys))
        return await self._local_cache.get(*keys)

    async def put(self, key: bytes, entry: CacheEntry) -> bool:
        if entry.generation != await self.get_generation(entry.tags):
            return False
        entry = copy.replace(entry, tags=(*entry.tags, GLOBAL_TAG, _get_key_tag(key)))
        if not await self._store_locally(key, entry):
            return False
        if self._shared_entries and (generation := self._synchronizer.get_shared_generation(entry.tags)):
            with contextlib.suppress(StoreError):
                await self._shared_entries.write_entry(key, copy.replace(entry, generation=generation), self._max_size)
        return True

    async def delete_entry(self, key: bytes) -> None:
        # Unlike a DEL command, an invalidation also reaches the copies in the other replicas' local caches.
        await self._synchronizer.publish_invalidation([_get_key_tag(key)])

    async def get_generation(self, tags: Sequence[int]) -> int | None:
        if not await self._synchronizer.ensure_synchronized():
            return None
        return await self._local_cache.get_generation((*tags, GLOBAL_TAG))

    async def invalidate(self, tags: Sequence[int]) -> None:
        await self._synchronizer.publish_invalidation(tags)

    async def aclose(self) -> None:
        await self._synchronizer.aclose()

    async def _store_locally(self, key: bytes, entry: CacheEntry) -> bool:
        generation = await self._local_cache.get_generation(entry.tags)
        return generation is not None and await self._local_cache.put(key, copy.replace(entry, generation=generation))

    async def _store_newer_entries(self, entries: dict[bytes, CacheEntry]) -> None:
        """Copy each of `entries` that is valid to the local cache, unless the local entry expires at least as late."""
        for key, entry in entries.items():
            if entry.generation != self._synchronizer.get_shared_generation(entry.tags):
                continue
            local_entry = await self._local_cache.get(key)
            if local_entry is None or local_entry.expires_at < entry.expires_at:
                await self._store_locally(key, entry)


def _get_key_tag(key: bytes) -> int:
    """Return the tag that `delete_entry` invalidates. It is below `GLOBAL_TAG`; all other tags are non-negative."""
    return GLOBAL_TAG - 1 - zlib.crc32(key) % _KEY_TAG_COUNT
