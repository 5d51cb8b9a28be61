"""The cache backend of the local store."""

import copy
import time
import zlib
from collections.abc import Sequence

from ..base import CacheEntry
from ..memory import MemoryCacheBackend
from .directory import READ_VERIFY_INTERVAL, WRITE_VERIFY_INTERVAL, StateDirectory
from .generations import KEY_TAG_COUNT, TAG_COUNT


class LocalCacheBackend(MemoryCacheBackend):
    """A `CacheBackend` with entries in this process's memory, and invalidations that reach all processes at once.

    Nothing is cached while there is no writable directory.
    """

    def __init__(self, max_size: int, directory: StateDirectory) -> None:
        super().__init__(max_size)
        self._directory = directory

    async def put(self, key: bytes, entry: CacheEntry) -> bool:
        tags = *entry.tags, _get_key_tag(key)
        # In the opposite order, another process's invalidation between the two reads would be missed.
        generation = self._compute_generation(tags)
        if generation is None or entry.generation != self._compute_generation(entry.tags):
            return False
        return await super().put(key, copy.replace(entry, tags=tags, generation=generation))

    async def delete_entry(self, key: bytes) -> None:
        await self.invalidate([_get_key_tag(key)])

    async def invalidate(self, tags: Sequence[int]) -> None:
        if time.monotonic() - self._directory.verified_at >= WRITE_VERIFY_INTERVAL:
            self._directory.verify_directory()
        if file := self._directory.generation_file:
            file.invalidate_tags(tags)

    def _compute_generation(self, tags: Sequence[int]) -> int | None:
        # Every hit runs this several times, so it reads attributes instead of calling methods.
        directory = self._directory
        if time.monotonic() - directory.verified_at >= READ_VERIFY_INTERVAL:
            directory.verify_directory()
        if (file := directory.generation_file) is None:
            return None
        return sum(map(file.get_value, tags), file.id)


def _get_key_tag(key: bytes) -> int:
    return TAG_COUNT + zlib.crc32(key) % KEY_TAG_COUNT
