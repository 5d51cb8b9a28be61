"""Files that several processes may create concurrently, and shared memory mappings of them."""

import contextlib
import mmap
import os
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path


def ensure_file(path: Path, create_content: Callable[[], bytes]) -> None:
    """Create `path` with mode 0600 unless it exists. No process can observe partial content."""
    if path.exists():
        return
    descriptor, temporary_path = tempfile.mkstemp(dir=path.parent, prefix=".tmp-")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(create_content())
            file.flush()
            os.fsync(descriptor)
        with contextlib.suppress(FileExistsError):
            path.hardlink_to(temporary_path)  # Unlike a rename, a link never replaces another process's file.
    finally:
        Path(temporary_path).unlink(missing_ok=True)


class MappedFile:
    """A shared, writable mapping of the `size` bytes at `path`. A new file is `header` followed by zeros.

    Raises:
        OSError: The file cannot be created or opened.
    """

    def __init__(self, path: Path, size: int, header: bytes) -> None:
        with contextlib.suppress(FileNotFoundError):
            if path.stat().st_size != size:
                path.unlink()
        # The file is not sparse, because a write to an unallocated page raises SIGBUS if the disk is full.
        ensure_file(path, lambda: header.ljust(size, b"\0"))
        self._path = str(path)
        self.descriptor = os.open(path, os.O_RDWR)
        weakref.finalize(self, os.close, self.descriptor)
        self._stat = os.fstat(self.descriptor)
        self.memory = mmap.mmap(self.descriptor, size)

    def is_current(self) -> bool:
        """Return False if the file has been deleted or replaced, or has become inaccessible."""
        try:
            return os.path.samestat(os.stat(self._path), self._stat)  # noqa: PTH116
        except OSError:
            return False
