"""A SQLite database file that only its owner can access, used from one worker thread and replaced if corrupt."""

import asyncio
import contextlib
import logging
import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from ..._utils.circuit_breaker import CircuitBreaker
from ..base import StoreError

logger = logging.getLogger("mcpguard")

BUSY_TIMEOUT = 2.0
"""Maximum time, in seconds, that a statement waits for a lock."""
_BUSY_COOLDOWN = 10.0
"""Time, in seconds, after a busy timeout during which statements do not wait for locks."""
_APPLICATION_ID = int.from_bytes(b"mcpg")
_CORRUPTION_CODES = sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB


class SQLiteDatabase:
    """Run jobs on the database at `path`, and create it from the statements in `schema` if it is empty.

    A database with another application id or `schema_version` is never modified. The table `origin` holds a random
    `id`, which distinguishes a file from its replacement, and the time of the last data loss in `since`.
    """

    def __init__(self, path: str, schema: list[str], schema_version: int) -> None:
        self.path = Path(path).expanduser().resolve()
        self._journal_paths = [Path(f"{self.path}-wal"), Path(f"{self.path}-shm")]
        self._quarantine_path = Path(f"{self.path}.damaged")
        self._schema = schema
        self._schema_version = schema_version
        self._connection: sqlite3.Connection | None = None
        self._inode: int | None = None
        self._database_id: int | None = None
        self._last_logged_error = ""
        self._busy_breaker = CircuitBreaker(_BUSY_COOLDOWN)
        self._create_executor()
        _databases.add(self)

    def _create_executor(self) -> None:
        self._executor = ThreadPoolExecutor(1, "mcpguard-sqlite")
        self._connection_lock = threading.Lock()

    def submit_job(self, job: Callable[[], None]) -> Future[None]:
        """Queue `job` on the worker thread without waiting for it. Jobs run in the order of submission."""
        return self._executor.submit(job)

    async def run_job[T](self, job: Callable[[sqlite3.Connection], T]) -> T:
        """Run `job` on the worker thread. A transaction that it begins is committed unless it raises.

        Raises:
            StoreError: The database is locked, corrupt or inaccessible.
        """
        return await asyncio.wrap_future(self._executor.submit(self.execute_job, job))

    async def get_last_data_loss_time(self) -> float:
        """Return the Unix time at which the file was last found to have replaced another, or 0 if never."""
        query = "SELECT total(since) FROM origin"
        return await self.run_job(lambda connection: float(connection.execute(query).fetchone()[0]))

    async def aclose(self) -> None:
        await asyncio.wrap_future(self._executor.submit(self._lock_and_close))

    def _lock_and_close(self) -> None:
        with self._connection_lock:
            self._close_connection()

    def execute_job[T](self, job: Callable[[sqlite3.Connection], T]) -> T:
        """Like `run_job`, for a caller that is already on the worker thread."""
        with self._connection_lock:
            try:
                with self._get_connection() as connection:
                    connection.execute(f"PRAGMA busy_timeout = {self._get_busy_timeout() * 1000:.0f}")
                    return job(connection)
            except (sqlite3.Error, OSError, UnicodeDecodeError) as error:
                self._handle_error(error)
                raise StoreError(f"SQLite: {error}") from error

    def _handle_error(self, error: Exception) -> None:
        if str(error) != self._last_logged_error:
            self._last_logged_error = str(error)
            logger.warning("The SQLite store at %s is unavailable: %s.", self.path, error)
        code = _get_primary_result_code(error)
        if code == sqlite3.SQLITE_BUSY and not self._busy_breaker.is_open:
            self._busy_breaker.record_failure()
        if code in _CORRUPTION_CODES or isinstance(error, UnicodeDecodeError):
            self._quarantine_database()
        self._close_connection()

    def _get_busy_timeout(self) -> float:
        """Return 0 after a recent timeout, so that a long-held lock does not delay every queued job in sequence."""
        return 0 if self._busy_breaker.is_open else BUSY_TIMEOUT

    def _get_connection(self) -> sqlite3.Connection:
        # A connection to a deleted or replaced file would not see the invalidations of other processes.
        if self._connection is not None and self._inode == self._read_inode():
            return self._connection
        self._close_connection()
        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        # An existing file must not be opened here: closing it would release this process's POSIX locks on it.
        with contextlib.suppress(FileExistsError):
            self.path.touch(0o600, exist_ok=False)
        self._inode = self._read_inode()
        self._connection = sqlite3.connect(
            self.path, timeout=self._get_busy_timeout(), isolation_level=None, check_same_thread=False
        )
        self._prepare_connection(self._connection)
        return self._connection

    def _prepare_connection(self, connection: sqlite3.Connection) -> None:
        query = "SELECT *, (SELECT count(*) FROM sqlite_schema) FROM pragma_application_id, pragma_user_version"
        application_id, schema_version, object_count = connection.execute(query).fetchone()
        if object_count and (application_id, schema_version) != (_APPLICATION_ID, self._schema_version):
            raise sqlite3.OperationalError(
                "the database belongs to another program or another version of mcpguard "
                f"(application_id {application_id}, user_version {schema_version})"
            )
        self._restrict_permissions()
        connection.executescript("PRAGMA synchronous = FULL; PRAGMA journal_size_limit = 4000000")
        if not object_count:
            self._enable_wal(connection)
            self._create_schema(connection)
        [database_id] = connection.execute("SELECT max(id) FROM origin").fetchone()
        if self._database_id not in (None, database_id):
            connection.execute("UPDATE origin SET since = ?", [time.time()])
        self._database_id = database_id

    def _restrict_permissions(self) -> None:
        for path in self.path, *self._journal_paths:
            with contextlib.suppress(FileNotFoundError):
                if path.stat().st_mode & 0o077:
                    path.chmod(0o600)

    def _enable_wal(self, connection: sqlite3.Connection) -> None:
        # Unlike other statements, a change of journal mode ignores the busy timeout, so it needs a retry loop.
        deadline = time.monotonic() + self._get_busy_timeout()
        while True:
            try:
                connection.execute("PRAGMA journal_mode = WAL")
                return
            except sqlite3.OperationalError as error:
                if _get_primary_result_code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)

    def _create_schema(self, connection: sqlite3.Connection) -> None:
        loss_time = time.time() if self._quarantine_path.exists() else 0
        statements = [
            "BEGIN IMMEDIATE",
            f"CREATE TABLE IF NOT EXISTS origin AS SELECT random() & 0xFFFFFFFFFFFFFF AS id, {loss_time} AS since",
            *self._schema,
            f"PRAGMA application_id = {_APPLICATION_ID}",
            f"PRAGMA user_version = {self._schema_version}",
            "COMMIT",
        ]
        connection.executescript(";".join(statements))

    def _quarantine_database(self) -> None:
        """Rename the corrupt file so that a new one is created. It is kept, since it may be another program's."""
        with contextlib.suppress(OSError):
            if self._inode == self._read_inode() and self.path.is_file():
                for journal_path in self._journal_paths:
                    journal_path.unlink(missing_ok=True)
                self.path.replace(self._quarantine_path)
                logger.warning("Moved the corrupt SQLite store to %s.", self._quarantine_path)

    def _read_inode(self) -> int | None:
        try:
            return self.path.stat().st_ino
        except FileNotFoundError:
            return None

    def _close_connection(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None


def _get_primary_result_code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


_databases = weakref.WeakSet[SQLiteDatabase]()
_locked_databases: list[SQLiteDatabase] = []
_fork_lock = threading.Lock()


def _close_before_fork() -> None:
    """Close every connection. SQLite's locking fails in a child process that has inherited an open one."""
    _fork_lock.acquire()
    _locked_databases.extend(_databases)
    for database in _locked_databases:
        database._connection_lock.acquire()
        database._close_connection()


def _resume_after_fork(*, is_child: bool) -> None:
    for database in _locked_databases:
        if is_child:
            database._create_executor()  # The worker thread does not exist in the child.
        else:
            database._connection_lock.release()
    _locked_databases.clear()
    _fork_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_close_before_fork,
        after_in_parent=lambda: _resume_after_fork(is_child=False),
        after_in_child=lambda: _resume_after_fork(is_child=True),
    )
