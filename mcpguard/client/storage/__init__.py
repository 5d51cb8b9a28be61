"""Storage for tokens and registrations: files that only their owner can read, or sealed records in a shared store."""

from .base import LOCK_TIMEOUT, StorageKey, TokenStorage, compute_record_name
from .files import FileTokenStorage
from .sealed import SealedTokenStorage

__all__ = [
    "LOCK_TIMEOUT",
    "FileTokenStorage",
    "SealedTokenStorage",
    "StorageKey",
    "TokenStorage",
    "compute_record_name",
]
