"""Settings of glibc's allocator that return the memory of large bodies to the operating system."""

import ctypes
import os
import sys

MMAP_THRESHOLD = 4 * 2**20
"""Bytes from which an allocation has its own mapping. Smaller bodies reuse the heap, which avoids page faults."""

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def configure_allocator() -> None:
    """Fix the thresholds of mallopt(3), unless the environment sets the allocator's options.

    By default, glibc raises them after each large block is freed, and then retains up to 64 MiB of unused heap.
    """
    is_configured = any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ)
    if sys.platform == "linux" and not is_configured and hasattr(libc := ctypes.CDLL(None), "gnu_get_libc_version"):
        libc.mallopt(_M_MMAP_THRESHOLD, MMAP_THRESHOLD)
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * MMAP_THRESHOLD)
