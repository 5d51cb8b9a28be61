"""The record by which a command can tell the store of a guard from a store at a wrong path."""

import contextlib
from pathlib import Path

from .base import Store, StoreError
from .local import LocalStore
from .local.store import DATABASE_FILE_NAME
lazy from .sqlite import SQLiteStore

_TABLE, _KEY, _VALUE = "guard-marker-v1", "marker", b"1"
_RECORD_TTL = 10 * 365 * 86400


class StoreMarker:
    """The marker of the guards for `resource`, in a local store or in the SQLite database at a path.

    It is not sealed, so it does not depend on `MCPGUARD_SECRET`.
    """

    def __init__(self, location: LocalStore | Path, resource: str) -> None:
        self._location = location
        self._resource = resource
        self._store: Store = SQLiteStore(str(location), resource, None) if isinstance(location, Path) else location
        self._table = self._store.get_record_table(_TABLE, 1)

    async def ensure_record(self) -> None:
        """Write the marker unless it exists. A failure is ignored, because the store logs it."""
        with contextlib.suppress(StoreError):
            if await self._table.get(_KEY) is None:
                await self._table.compare_and_swap(_KEY, None, _VALUE, _RECORD_TTL)

    async def require_record(self) -> None:
        """Raise `UnusedStore` unless the marker exists, or `StoreError` if the store fails. No store is created."""
        location = self._location
        if isinstance(location, Path):
            description, exists = f"the SQLite file {location}", _has_content(location)
        else:
            exists = location.directory.select_root_with_file(DATABASE_FILE_NAME)
            description = f"the state directory {location.directory.get_preferred_root()}"
        if not exists or await self._table.get(_KEY) is None:
            raise UnusedStore(
                f"No guard for {self._resource} has used {description}. Run this command on the server's machine, with "
                "its user, working directory, policy and MCPGUARD_STATE_DIR, after the server has started."
            )

    async def aclose(self) -> None:
        """Close the SQLite database that this object opened. A local store belongs to the caller."""
        if self._store is not self._location:
            await self._store.aclose()


class UnusedStore(Exception):
    """No guard for the resource has used the store."""


def _has_content(path: Path) -> bool:
    try:
        return path.stat().st_size > 0
    except FileNotFoundError:
        return False
    except OSError as error:
        raise StoreError(f"{path}: {error.strerror}") from None
