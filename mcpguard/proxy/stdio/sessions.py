"""Legacy sessions, and the routing of a server's messages to their streams."""

import time
from collections import deque
from collections.abc import Callable, Hashable
from typing import override

import msgspec

from ...wire.constants import INITIALIZED, LIST_METHODS, RESOURCE_UPDATED
from ...wire.requests import RequestId
from .channel import Channel
from .connection import Call, Connection
from .messages import LIST_CHANGE_FILTERS, ServerMessage, build_message
from .pool import ProcessOwner, ProcessPool

MAX_BACKLOG_LENGTH = 64
MAX_BACKLOG_MESSAGE_SIZE = 64 * 1024


class InitializeError(Exception):
    """The server responded to `initialize` with the error in `response`."""

    def __init__(self, response: ServerMessage) -> None:
        self.response = response


class Session:
    """One client's session. Only the principal with `identity` may use it."""

    def __init__(self, session_id: bytes, identity: Hashable, user: Hashable, process: LegacyProcess) -> None:
        self.id = session_id
        self.identity = identity
        self.user = user
        self.process = process
        self.last_used_at = time.monotonic()
        self.stream: Channel | None = None
        """The response to the client's GET."""
        self.calls: dict[RequestId | None, Call] = {}
        self.subscribed_uris: set[str] = set()
        self._backlog = deque[bytes](maxlen=MAX_BACKLOG_LENGTH)

    @property
    def is_connected(self) -> bool:
        return self.stream is not None or bool(self.calls)

    def deliver_message(self, message: bytes) -> None:
        """Send `message` on the newest call's stream, since a call is its likely cause, or else on the GET stream.

        A list request is skipped, because it may be the guard's own. Without a stream, the message waits for one.
        """
        channels = [call.channel for call in reversed(self.calls.values()) if call.method not in LIST_METHODS]
        for channel in *channels, self.stream:
            if channel is not None and not channel.is_closed:
                channel.put(message)
                return
        if len(message) <= MAX_BACKLOG_MESSAGE_SIZE:
            self._backlog.append(message)

    def flush_backlog(self, channel: Channel) -> None:
        while self._backlog:
            channel.put(self._backlog.popleft())


class LegacyProcess(ProcessOwner):
    """The process of one session, or of all sessions if it is shared.

    Args:
        pool: Supplies the process.
        user: Whose limit the process counts against.
        params: The parameters of `initialize`.
        on_initialized: Called with each result of `initialize`.
        end_session: Called for each session whose state is lost.
    """

    def __init__(
        self,
        pool: ProcessPool,
        user: Hashable,
        params: bytes,
        on_initialized: Callable[[bytes, bytes], None],
        end_session: Callable[[Session], None],
    ) -> None:
        super().__init__(pool, user)
        self.params = params
        self.initialize_result = b""
        self.sessions: set[Session] = set()
        self.has_used_server = False
        self._on_initialized = on_initialized
        self._end_session = end_session

    @property
    @override
    def has_state(self) -> bool:
        return self.has_used_server

    @property
    @override
    def is_busy(self) -> bool:
        return super().is_busy or (self.has_state and any(session.is_connected for session in self.sessions))

    @override
    def handle_close(self) -> None:
        """End the sessions if they have lost state. Otherwise their next request starts a new process."""
        super().handle_close()
        if self.has_used_server:
            self.has_used_server = False
            for session in [*self.sessions]:
                self._end_session(session)

    @override
    def handle_message(self, message: ServerMessage) -> None:
        assert self.connection is not None
        settings = self.pool.settings
        is_blocked = settings.shared or (message.method == "roots/list" and not settings.forward_roots)
        if message.id is not msgspec.UNSET and (is_blocked or message.method == "ping"):
            self.connection.reject_request(message)
        elif message.method in LIST_CHANGE_FILTERS:
            if self.is_ready:  # A change during the handshake is part of every session's initial state.
                self._deliver_message(message, self.sessions)
        elif not settings.shared:
            self._deliver_message(message, self.sessions)
        elif message.method == RESOURCE_UPDATED:  # Any other message could concern another principal.
            uri = message.get_param("uri")
            self._deliver_message(message, {session for session in self.sessions if uri in session.subscribed_uris})

    def _deliver_message(self, message: ServerMessage, sessions: set[Session]) -> None:
        data = message.encode()
        for session in sessions:
            session.deliver_message(data)

    @override
    async def _run_handshake(self, connection: Connection) -> None:
        timeout = self.pool.settings.timeout
        response = await connection.fetch_response("initialize", msgspec.Raw(self.params), timeout)
        if response.error:
            raise InitializeError(response)
        self.initialize_result = bytes(response.result)
        self._on_initialized(self.params, self.initialize_result)
        connection.send(build_message(INITIALIZED))
        # The response shows that the server has handled the notification, on which some servers register tools.
        await connection.fetch_response("ping", None, timeout)
