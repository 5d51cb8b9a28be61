"""Assignment of server processes to their owners, within limits, with one spare process."""

import asyncio
import contextlib
import contextvars
import time
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from ..._utils.single_flight import SingleFlight
from ...oauth.principal import Principal
from ...wire.errors import Reason, ServiceUnavailable, TooManyRequests
from .connection import Connection
from .messages import ServerMessage
from .process import Launcher

RETRY_AFTER = 5


@dataclass(frozen=True)
class Settings:
    """The arguments of `StdioProxy` that do not concern the command."""

    shared: bool
    forward_roots: bool
    max_processes: int
    max_processes_per_user: int
    idle_timeout: float
    timeout: float


class ProcessOwner(ABC):
    """The sole user of a process, which it gets on demand. `user` is whose limit the process counts against."""

    def __init__(self, pool: ProcessPool, user: Hashable) -> None:
        self.pool = pool
        self.user = user
        self.connection: Connection | None = None
        self.request_count = 0
        self.last_used_at = time.monotonic()
        self.is_ready = False
        self._starts = SingleFlight[None, Connection]()

    @property
    def is_busy(self) -> bool:
        """True if stopping the process would interrupt a connected client."""
        return self.request_count > 0

    @property
    def has_state(self) -> bool:
        """True if the process may hold state that a new one would lack."""
        return True

    @contextlib.contextmanager
    def track_request(self) -> Iterator[None]:
        self.request_count += 1
        try:
            yield
        finally:
            self.request_count -= 1
            self.last_used_at = time.monotonic()

    async def get_connection(self) -> Connection:
        """Return the connection, after its handshake. Raise `RequestError` if there can be none."""
        if self.is_ready and self.connection is not None:
            return self.connection
        return await self._starts.get_result(None, self._start_connection)

    def handle_close(self) -> None:
        """Discard the process, which has ended."""
        self.connection, self.is_ready = None, False

    @abstractmethod
    def handle_message(self, message: ServerMessage) -> None:
        """Route a request or a notification from the server that does not identify a call."""

    @abstractmethod
    async def _run_handshake(self, connection: Connection) -> None:
        """Prepare a new process for requests."""

    async def _start_connection(self) -> Connection:
        connection = self.connection = self.pool.acquire_connection(self)
        try:
            with self.track_request():
                await self._run_handshake(connection)
        except BaseException:
            connection.close()
            raise
        self.is_ready = not connection.is_closed
        self.pool.start_spare()
        return connection


class ProcessPool:
    """All processes of one `StdioProxy`. A process is never reassigned: it stops when its owner is done."""

    def __init__(self, launcher: Launcher, settings: Settings) -> None:
        self.launcher = launcher
        self.settings = settings
        self._owners: dict[Connection, ProcessOwner] = {}
        self._spare: Connection | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._idle_timer: asyncio.TimerHandle | None = None
        self._is_closing = False

    def start_spare(self) -> None:
        """Start a process for the next owner, unless there is one or the limit is reached."""
        has_capacity = len(self._owners) < self.settings.max_processes and not self._is_closing
        if has_capacity and (self._spare is None or self._spare.is_closed):
            # Shared processes are started once, and may hold a lock that a spare would contend for.
            self._spare = None if self.settings.shared else self._create_connection()

    def acquire_connection(self, owner: ProcessOwner) -> Connection:
        """Assign a new process to `owner`. At a limit, an idle process is stopped first.

        Raises:
            TooManyRequests: The user has `max_processes_per_user` busy processes.
            ServiceUnavailable: There are `max_processes` processes, and none can be stopped.
        """
        self._enforce_limits(owner.user)
        spare, self._spare = self._spare, None
        connection = spare if spare is not None and not spare.is_closed else self._create_connection()
        self._owners[connection] = owner
        connection.on_message = owner.handle_message
        connection.on_close = lambda: self._owners.pop(connection).handle_close()
        if self._idle_timer is None:
            self._stop_idle_processes()
        return connection

    async def aclose(self) -> None:
        """Stop every process, and wait until all have exited."""
        self._is_closing = True
        if self._idle_timer is not None:
            self._idle_timer.cancel()
        while self._tasks:
            for connection in filter(None, [self._spare, *self._owners]):
                connection.close()
            await asyncio.wait(self._tasks)
        self.launcher.watchdog.close()
        self._idle_timer, self._is_closing = None, False

    def _create_connection(self) -> Connection:
        connection = Connection(self.launcher)
        self._tasks.add(connection.process.task)
        connection.process.task.add_done_callback(self._tasks.discard)
        return connection

    def _enforce_limits(self, user: Hashable) -> None:
        owners = self._owners.items()
        own_connections = [connection for connection, owner in owners if owner.user == user]
        user_limit, total_limit = self.settings.max_processes_per_user, self.settings.max_processes
        if len(own_connections) >= user_limit and not self.settings.shared and not self._evict_process(own_connections):
            message = f"Each user may have {user_limit} server processes, and yours are in use. Close a session."
            raise TooManyRequests(Reason.TOO_MANY_PROCESSES, message, retry_after=RETRY_AFTER)
        # One user's demand never destroys the state of another's.
        candidates = [connection for connection, owner in owners if owner.user == user or not owner.has_state]
        if len(owners) >= total_limit and not self._evict_process(candidates):
            message = f"All {total_limit} server processes are in use."
            raise ServiceUnavailable(Reason.TOO_MANY_PROCESSES, message, retry_after=RETRY_AFTER)

    def _evict_process(self, candidates: list[Connection]) -> bool:
        """Stop the idle candidate whose loss costs least. Return False if all are busy."""
        costs = {
            connection: (owner.has_state, owner.last_used_at)
            for connection in candidates
            if not (owner := self._owners[connection]).is_busy
        }
        if costs:
            min(costs, key=costs.__getitem__).close()
        return bool(costs)

    def _stop_idle_processes(self) -> None:
        idle_timeout = self.settings.idle_timeout
        for connection, owner in [*self._owners.items()]:
            if self._idle_timer and not owner.is_busy and time.monotonic() > owner.last_used_at + idle_timeout:
                connection.close()
        loop = asyncio.get_running_loop()
        self._idle_timer = loop.call_later(idle_timeout / 10, self._stop_idle_processes, context=contextvars.Context())


def get_user(principal: Principal | None) -> Hashable:
    """Return the key for per-user limits. It omits the OAuth client, because a user can register any number."""
    return principal and (principal.issuer, principal.subject)
