"""The Streamable HTTP transport of revisions up to 2025-11-25. Each session gets a process when it first needs one."""

import secrets
import time
from collections.abc import Hashable

import msgspec
from cachetools import TTLCache
from starlette.types import Receive, Scope, Send

from ...asgi.context import RequestContext
from ...asgi.responses import JSON_CONTENT_TYPE, send_response
from ...wire.constants import (
    CANCELLED,
    CLIENT_INFO,
    INITIALIZED,
    LATEST_LEGACY_VERSION,
    LEGACY_VERSIONS,
    LIST_METHODS,
    SESSION_HEADER,
    SUBSCRIBE,
)
from ...wire.errors import (
    INVALID_PARAMS,
    INVALID_REQUEST,
    BadGateway,
    BadRequest,
    MethodNotAllowed,
    NotFound,
    Reason,
    ServiceUnavailable,
    TooManyRequests,
)
from ...wire.raw_json import decode_raw_object
from ...wire.requests import JSONRPCRequest
from .channel import Channel
from .messages import ServerMessage, encode_json, get_nested_object, replace_member
from .pool import RETRY_AFTER, ProcessPool, get_user
from .sessions import InitializeError, LegacyProcess, Session

MAX_SESSIONS = 10_000
MAX_SESSIONS_PER_USER = 100
MAX_INITIALIZE_SIZE = 16 * 1024
MAX_SUBSCRIBED_URIS = 1000
MAX_STORED_RESULTS_SIZE = 4 * 2**20

# A shared process gets no capabilities, because its requests could not be attributed to a client.
_SHARED_PARAMS = encode_json({"protocolVersion": LATEST_LEGACY_VERSION, "capabilities": {}, "clientInfo": CLIENT_INFO})


class LegacyEndpoint:
    """Creates sessions and forwards their messages.

    `initialize` gets the server's last result for equal parameters, and `ping` does not reach the server. A session
    whose other requests are all cache hits therefore needs no process.
    """

    def __init__(self, pool: ProcessPool) -> None:
        self._pool = pool
        self._settings = pool.settings
        self._sessions: dict[bytes, Session] = {}
        self._sessions_by_user: dict[Hashable, set[Session]] = {}
        self._results = TTLCache[bytes, bytes](
            MAX_STORED_RESULTS_SIZE,
            pool.settings.idle_timeout,
            getsizeof=lambda result: len(result) + MAX_INITIALIZE_SIZE,
        )
        self._shared_process = self._create_process(None, _SHARED_PARAMS) if pool.settings.shared else None

    async def handle_request(self, scope: Scope, receive: Receive, send: Send, context: RequestContext) -> None:
        request = context.request
        if request is not None and request.method == "initialize" and request.id is not None:
            await self._initialize_session(request, send, context)
            return
        session = self._get_session(scope, context)
        try:
            if request is None:
                await self._handle_bodiless_request(session, scope, receive, send, context)
            elif request.id is None:
                self._forward_one_way_message(session, request)
                await send_response(send, 202, [], (b"",))
            elif self._apply_locally(session, request):
                await _send_message(send, ServerMessage("2.0", request.id, result=msgspec.Raw(b"{}")))
            else:
                await self._forward_request(session, request, receive, send, context)
        finally:
            session.last_used_at = time.monotonic()

    def end_sessions(self) -> None:
        for session in [*self._sessions.values()]:
            self._end_session(session)

    async def _initialize_session(self, request: JSONRPCRequest, send: Send, context: RequestContext) -> None:
        principal, user = context.principal, get_user(context.principal)
        process = self._shared_process or self._create_process(user, self._build_initialize_params(request))
        session = Session(secrets.token_hex(16).encode(), principal and principal.binding_identities[0], user, process)
        process.sessions.add(session)  # The server may send a request as soon as the handshake ends.
        try:
            if (result := self._results.get(process.params)) is None:
                await process.get_connection()
                result = process.initialize_result
            self._add_session(session)
        except InitializeError as error:
            self._end_session(session)
            await _send_message(send, msgspec.structs.replace(error.response, id=request.id))
            return
        except BaseException:
            self._end_session(session)
            raise
        response = ServerMessage("2.0", request.id, result=msgspec.Raw(result))
        if self._settings.shared and (version := request.params.get("protocolVersion")) in LEGACY_VERSIONS[:-1]:
            response.result = replace_member(response.result, ["protocolVersion"], version)
        await _send_message(send, response, (SESSION_HEADER, session.id))

    def _build_initialize_params(self, request: JSONRPCRequest) -> bytes:
        if len(request.body) > MAX_INITIALIZE_SIZE:
            message = f"An initialize request must not exceed {MAX_INITIALIZE_SIZE} bytes."
            raise BadRequest(Reason.INVALID_PARAMS, message, code=INVALID_PARAMS)
        params = get_nested_object(decode_raw_object(request), "params")
        if not self._settings.forward_roots:
            get_nested_object(params, "capabilities").pop("roots", None)
        return encode_json(params)

    def _create_process(self, user: Hashable, params: bytes) -> LegacyProcess:
        return LegacyProcess(self._pool, user, params, self._store_result, self._end_session)

    def _store_result(self, params: bytes, result: bytes) -> None:
        if self._results.getsizeof(result) <= self._results.maxsize:
            self._results[params] = result

    def _add_session(self, session: Session) -> None:
        """Register `session`. At a limit, it replaces the user's least recently used session, or an expired one."""
        user_sessions = self._sessions_by_user.get(session.user, set())
        if len(user_sessions) >= MAX_SESSIONS_PER_USER:
            idle_sessions = [other for other in user_sessions if not other.is_connected]
            if not idle_sessions:
                message = f"Each user may have {MAX_SESSIONS_PER_USER} sessions, and yours are in use. Close one."
                raise TooManyRequests(Reason.TOO_MANY_PROCESSES, message, retry_after=RETRY_AFTER)
            self._end_session(min(idle_sessions, key=lambda other: other.last_used_at))
        if len(self._sessions) >= MAX_SESSIONS:
            for expired_session in [*filter(self._is_expired, self._sessions.values())]:
                self._end_session(expired_session)
        if len(self._sessions) >= MAX_SESSIONS:
            message = f"All {MAX_SESSIONS} sessions are in use."
            raise ServiceUnavailable(Reason.TOO_MANY_PROCESSES, message, retry_after=RETRY_AFTER)
        session.last_used_at = time.monotonic()
        self._sessions[session.id] = session
        self._sessions_by_user.setdefault(session.user, set()).add(session)

    def _get_session(self, scope: Scope, context: RequestContext) -> Session:
        session_id, principal = context.get_headers(scope).get(SESSION_HEADER), context.principal
        if session_id is None:
            if context.request is None:
                raise MethodNotAllowed(Reason.METHOD_NOT_ALLOWED, "A request without Mcp-Session-Id must be a POST.")
            message = "The request has no Mcp-Session-Id header. Send `initialize` first."
            raise BadRequest(Reason.UNKNOWN_SESSION, message, code=INVALID_REQUEST)
        session = self._sessions.get(session_id)
        if session is not None and self._is_expired(session):
            self._end_session(session)
        elif session is not None and session.identity == (principal and principal.binding_identities[0]):
            return session
        raise NotFound(Reason.UNKNOWN_SESSION, "Session not found. Initialize a new one.", code=INVALID_REQUEST)

    def _is_expired(self, session: Session) -> bool:
        is_in_use = session.is_connected or session.process.request_count > 0
        return not is_in_use and time.monotonic() > session.last_used_at + self._settings.idle_timeout

    def _end_session(self, session: Session) -> None:
        if self._sessions.pop(session.id, None):
            self._sessions_by_user[session.user].discard(session)
            if not self._sessions_by_user[session.user]:
                del self._sessions_by_user[session.user]
        process = session.process
        process.sessions.discard(session)
        if session.stream is not None:
            session.stream.close()
        if process.connection is not None and process is not self._shared_process:
            process.connection.close()

    async def _handle_bodiless_request(
        self, session: Session, scope: Scope, receive: Receive, send: Send, context: RequestContext
    ) -> None:
        if scope["method"] == "DELETE":
            self._end_session(session)
            await send_response(send, 200, [], (b"",))
            return
        if scope["method"] != "GET":
            raise MethodNotAllowed(Reason.METHOD_NOT_ALLOWED, "The HTTP method must be GET, POST or DELETE.")
        if session.stream is not None:  # The client may be reconnecting before the old connection has timed out.
            session.stream.close()
        channel = session.stream = Channel(None)
        session.flush_backlog(channel)
        try:
            await channel.relay(receive, send, context)
        finally:
            if session.stream is channel:
                session.stream = None

    def _forward_one_way_message(self, session: Session, request: JSONRPCRequest) -> None:
        """Forward a notification, or a response to the server's request. Neither starts a process."""
        connection = session.process.connection
        if connection is None or request.method == INITIALIZED:  # The handshake includes it.
            return
        if request.method == CANCELLED:
            request_id = request.params.get("requestId")
            if isinstance(request_id, int | str) and (call := session.calls.get(request_id)):
                connection.end_call(call, should_cancel=True)
        elif not self._settings.shared:
            session.process.has_used_server = True
            connection.send(decode_raw_object(request))

    def _apply_locally(self, session: Session, request: JSONRPCRequest) -> bool:
        """Record the subscriptions to a shared process. Return True if `request` must not be forwarded."""
        if self._settings.shared and request.name is not None:
            if request.method == "resources/unsubscribe":  # Other sessions may still need the subscription.
                session.subscribed_uris.discard(request.name)
                return True
            if request.method == SUBSCRIBE:
                if len(session.subscribed_uris) >= MAX_SUBSCRIBED_URIS or len(request.name) > MAX_INITIALIZE_SIZE:
                    message = (
                        f"A session may subscribe to {MAX_SUBSCRIBED_URIS} URIs of {MAX_INITIALIZE_SIZE} characters."
                    )
                    raise BadRequest(Reason.INVALID_PARAMS, message, code=INVALID_PARAMS)
                session.subscribed_uris.add(request.name)
        return request.method == "ping"

    async def _forward_request(
        self, session: Session, request: JSONRPCRequest, receive: Receive, send: Send, context: RequestContext
    ) -> None:
        process, channel = session.process, Channel(self._settings.timeout)
        with process.track_request():
            try:
                connection = await process.get_connection()
            except InitializeError:
                raise BadGateway(Reason.UPSTREAM_FAILED, "A new server process rejected `initialize`.") from None
            message = decode_raw_object(request)
            call = connection.start_call(message, channel, client_id=request.id, remap_token=self._settings.shared)
            session.calls[request.id] = call
            if request.method not in LIST_METHODS:
                process.has_used_server = True
                session.flush_backlog(channel)
            try:
                await channel.relay(receive, send, context)
            finally:
                # In these revisions, a disconnect is not a cancellation ("Transports", "Streamable HTTP").
                connection.end_call(call, should_cancel=False)
                if session.calls.get(request.id) is call:
                    del session.calls[request.id]


async def _send_message(send: Send, message: ServerMessage, *headers: tuple[bytes, bytes]) -> None:
    await send_response(send, 200, [JSON_CONTENT_TYPE, *headers], (message.encode(),))
