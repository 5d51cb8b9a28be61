"""A way to invalidate all entries of a SQLite store while its database cannot be written."""

import contextlib
import os
from pathlib import Path

from ..local.files import MappedFile

_EPOCH_SIZE = 7


class EpochFile:
    """A number that is part of every generation, in a file next to the database.

    The file exists before any entry is served, so changing it needs no lock and no disk space.
    """

    def __init__(self, database_path: Path) -> None:
        self._path = Path(f"{database_path}-epoch-v1")
        self._file: MappedFile | None = None

    def read_epoch(self) -> int:
        """Return the current number. Raise `OSError` if the file is inaccessible."""
        return int.from_bytes(self._get_file().memory[:])

    def advance_epoch(self) -> None:
        """Invalidate every entry for every process. If the file is inaccessible, no process can serve entries."""
        with contextlib.suppress(OSError):
            memory = self._get_file().memory
            memory[:] = os.urandom(_EPOCH_SIZE)
            memory.flush()

    def _get_file(self) -> MappedFile:
        if self._file is None or not self._file.is_current():
            self._file = MappedFile(self._path, _EPOCH_SIZE, b"")
        return self._file
