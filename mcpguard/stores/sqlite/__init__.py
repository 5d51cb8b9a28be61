"""The SQLite store, which the processes of one machine can share."""

from .store import SQLiteStore

__all__ = ["SQLiteStore"]
