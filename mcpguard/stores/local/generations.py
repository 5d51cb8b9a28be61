"""Invalidation tags in a memory-mapped file."""

import itertools
import os
import struct
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from .files import MappedFile

TAG_COUNT = 65536
KEY_TAG_COUNT = 16384
"""The number of additional tags, which `delete_entry` invalidates."""

_HEADER_FORMAT = struct.Struct("=Qdd")  # A random file id, the creation time, and the last data loss time.
_VALUE_SIZE = 8


class GenerationFile:
    """One 64-bit value for each tag. A generation is the sum of the file's id and its tags' values.

    An invalidation writes a new, unique value. An increment would need a lock, since concurrent ones could be lost.
    """

    def __init__(self, path: Path) -> None:
        size = _HEADER_FORMAT.size + (TAG_COUNT + KEY_TAG_COUNT) * _VALUE_SIZE
        self._file = MappedFile(path, size, _HEADER_FORMAT.pack(_generate_value(), time.time(), 0))
        self.id: int = _HEADER_FORMAT.unpack_from(self._file.memory)[0]
        self._values = memoryview(self._file.memory)[_HEADER_FORMAT.size :].cast("Q")
        self.get_value: Callable[[int], int] = self._values.__getitem__
        self._counter = itertools.count(_generate_value())
        self.is_current = self._file.is_current

    def invalidate_tags(self, tags: Sequence[int]) -> None:
        # The clock separates the values of processes that were forked with the same counter.
        value = next(self._counter) + time.monotonic_ns()
        for tag in tags:
            self._values[tag] = value

    def get_last_data_loss_time(self) -> float:
        return float(_HEADER_FORMAT.unpack_from(self._file.memory)[2])

    def record_data_loss(self) -> None:
        """Record that this file has replaced another, so the records from before its creation may be lost."""
        file_id, created_at, _ = _HEADER_FORMAT.unpack_from(self._file.memory)
        self._file.memory[: _HEADER_FORMAT.size] = _HEADER_FORMAT.pack(file_id, created_at, created_at)


def _generate_value() -> int:
    return int.from_bytes(os.urandom(7))
