"""Requests of revision 2026-07-28. Each principal has one process for all of them."""

import asyncio
from collections.abc import Hashable
from typing import override

import msgspec
from starlette.types import Receive, Send

from ...asgi.context import RequestContext
from ...asgi.responses import JSON_CONTENT_TYPE, send_response
from ...wire.constants import (
    CAPABILITIES_KEY,
    CLIENT_INFO,
    LATEST_LEGACY_VERSION,
    LIST_METHODS,
    LISTEN,
    OWN_REQUEST_META,
    STATELESS_VERSION,
    SUBSCRIPTION_ACKNOWLEDGED,
    SUBSCRIPTION_KEY,
)
from ...wire.errors import (
    HEADER_MISMATCH,
    INVALID_PARAMS,
    INVALID_REQUEST,
    METHOD_NOT_FOUND,
    MISSING_CAPABILITY,
    Reason,
    RequestError,
)
from ...wire.messages import JSONRPCMessage
from ...wire.raw_json import decode_raw_object
from ...wire.requests import JSONRPCRequest, RequestId
from .channel import Channel
from .connection import Connection
from .messages import LIST_CHANGE_FILTERS, ServerMessage, build_message, encode_json, get_nested_object
from .pool import ProcessOwner, ProcessPool, get_user

DISCOVER_TIMEOUT = 2
"""Seconds to wait for `server/discover` after the server has responded to `ping`. Some legacy servers ignore it."""

_UNSUPPORTED_VERSION = -32022
_ERROR_STATUSES: dict[object, int] = {
    METHOD_NOT_FOUND: 404,
    **dict.fromkeys((INVALID_REQUEST, INVALID_PARAMS, HEADER_MISMATCH, MISSING_CAPABILITY, _UNSUPPORTED_VERSION), 400),
}
_INITIALIZE_PARAMS = {"protocolVersion": LATEST_LEGACY_VERSION, "capabilities": {}, "clientInfo": CLIENT_INFO}
_LEGACY_SERVER_ERROR = {
    "code": INVALID_REQUEST,
    "message": f"The server does not support protocol version {STATELESS_VERSION}. Send `initialize` instead.",
}


class _LegacyServerError(Exception):
    """The server needs `initialize`."""


class StatelessEndpoint:
    """Forwards stateless requests, or tells the client to fall back to `initialize` if the server is legacy."""

    def __init__(self, pool: ProcessPool) -> None:
        self.is_supported: bool | None = None
        """Whether the server is stateless. None until a process has been probed."""
        self.owners: dict[Hashable, _PrincipalProcess] = {}
        self.list_subscriptions: dict[Channel, JSONRPCRequest] = {}
        self._pool = pool

    async def handle_request(
        self, request: JSONRPCRequest, receive: Receive, send: Send, context: RequestContext
    ) -> None:
        if request.id is None:  # Over HTTP, a client cancels by disconnecting, and has no other notification.
            await send_response(send, 202, [], (b"",))
            return
        try:
            if self.is_supported is False:
                raise _LegacyServerError
            if self.is_supported and context.principal is None and _is_list_subscription(request):
                await self._relay_list_changes(request, receive, send, context)
            else:
                await self._forward_request(request, receive, send, context)
        except _LegacyServerError:
            response = JSONRPCMessage(request.id, error=_LEGACY_SERVER_ERROR)
            await send_response(send, 400, [JSON_CONTENT_TYPE], response.encode_chunks())

    async def _forward_request(
        self, request: JSONRPCRequest, receive: Receive, send: Send, context: RequestContext
    ) -> None:
        settings = self._pool.settings
        principal = None if settings.shared else context.principal
        key = principal and principal.binding_identities[0]
        owner = self.owners.get(key)
        if owner is None:
            owner = self.owners[key] = _PrincipalProcess(self._pool, get_user(principal), self, key)
        message = decode_raw_object(request)
        if not settings.forward_roots and "roots" in request.meta[CAPABILITIES_KEY]:
            del get_nested_object(message, "params", "_meta", CAPABILITIES_KEY)["roots"]
        try:
            with owner.track_request():
                connection = await owner.get_connection()
                owner.has_used_server |= request.method not in (*LIST_METHODS, "server/discover")
                channel = Channel(None if request.method == LISTEN else settings.timeout)
                call = connection.start_call(message, channel, client_id=request.id, remap_token=True)
                call.get_error_status = _get_error_status
                try:
                    await channel.relay(receive, send, context)
                finally:
                    connection.end_call(call, should_cancel=True)
        finally:
            owner.remove_if_unused()

    async def _relay_list_changes(
        self, request: JSONRPCRequest, receive: Receive, send: Send, context: RequestContext
    ) -> None:
        """Serve an anonymous subscription, such as the cache's, with the list changes of every process."""
        channel = Channel(None)
        channel.put(_build_notification(SUBSCRIPTION_ACKNOWLEDGED, request.id, notifications=_get_filter(request)))
        self.list_subscriptions[channel] = request
        try:
            await channel.relay(receive, send, context)
        finally:
            del self.list_subscriptions[channel]


class _PrincipalProcess(ProcessOwner):
    def __init__(self, pool: ProcessPool, user: Hashable, endpoint: StatelessEndpoint, key: Hashable) -> None:
        super().__init__(pool, user)
        self.has_used_server = False
        self._endpoint = endpoint
        self._key = key

    @property
    @override
    def has_state(self) -> bool:
        return self.has_used_server

    def remove_if_unused(self) -> None:
        if self.connection is None and not self.is_busy and self._endpoint.owners.get(self._key) is self:
            del self._endpoint.owners[self._key]

    @override
    def handle_close(self) -> None:
        super().handle_close()
        self.remove_if_unused()

    @override
    def handle_message(self, message: ServerMessage) -> None:
        assert self.connection is not None
        if message.id is not msgspec.UNSET:
            self.connection.reject_request(message)
        elif message.method in LIST_CHANGE_FILTERS:
            for channel, request in self._endpoint.list_subscriptions.items():
                if LIST_CHANGE_FILTERS[message.method] in _get_filter(request):
                    channel.put(_build_notification(message.method, request.id))
        elif message.method == "notifications/message" and not self.pool.settings.shared:
            # A log message does not identify its request.
            calls = [call for call in self.connection.calls.values() if call.method != LISTEN]
            if len(calls) == 1:
                calls[0].channel.put(message.encode())

    @override
    async def _run_handshake(self, connection: Connection) -> None:
        if self._endpoint.is_supported is None:
            try:
                self._endpoint.is_supported = await _probe_stateless_support(connection, self.pool.settings.timeout)
            except RequestError as error:
                has_failed = connection.is_closed and error.reason is Reason.UPSTREAM_FAILED
                if not has_failed or not await self._probe_crash_on_discover():
                    raise
                self._endpoint.is_supported = False
        if not self._endpoint.is_supported:
            self.pool.start_spare()
            raise _LegacyServerError
        params = {"notifications": dict.fromkeys(LIST_CHANGE_FILTERS.values(), True), "_meta": OWN_REQUEST_META}
        connection.start_call(build_message(LISTEN, params), Channel(None))

    async def _probe_crash_on_discover(self) -> bool:
        """Return True if a new process accepts `initialize`, and then does not respond to `server/discover`.

        That distinguishes a legacy server that crashes on any unknown method, as those built on `mcp` 1.9 do, from a
        server that failed to start. Such a process may not exit until it reads its next line.
        """
        connection = self.connection = self.pool.acquire_connection(self)
        is_initialized = False
        try:
            response = await connection.fetch_response("initialize", _INITIALIZE_PARAMS, self.pool.settings.timeout)
            is_initialized = bool(response.result)
            await connection.fetch_response("server/discover", {"_meta": OWN_REQUEST_META}, DISCOVER_TIMEOUT)
        except RequestError:
            return is_initialized
        finally:
            connection.close()
        return False


async def _probe_stateless_support(connection: Connection, timeout: float) -> bool:
    """Return True if the server is stateless ("stdio", "Backward Compatibility"). Raise `RequestError` on a fault."""
    discover = asyncio.create_task(connection.fetch_response("server/discover", {"_meta": OWN_REQUEST_META}, timeout))
    ping = asyncio.create_task(connection.fetch_response("ping", None, timeout))
    try:
        await asyncio.wait([discover, ping], return_when=asyncio.FIRST_COMPLETED)
        response = await asyncio.wait_for(discover, DISCOVER_TIMEOUT)
    except TimeoutError:
        ping.result()
        return False
    finally:
        discover.cancel()
        ping.cancel()
        await asyncio.gather(discover, ping, return_exceptions=True)
    return STATELESS_VERSION.encode() in bytes(response.result) or response.get_error_code() == _UNSUPPORTED_VERSION


def _get_error_status(response: ServerMessage) -> int:
    return _ERROR_STATUSES.get(response.get_error_code(), 200)


def _is_list_subscription(request: JSONRPCRequest) -> bool:
    notifications = request.params.get("notifications")
    is_subscription = request.method == LISTEN and isinstance(notifications, dict)
    return is_subscription and set(LIST_CHANGE_FILTERS.values()).issuperset(notifications or ())


def _get_filter(request: JSONRPCRequest) -> dict[str, bool]:
    return {name: True for name, value in request.params["notifications"].items() if value is True}


def _build_notification(method: str, subscription_id: RequestId | None, **params: object) -> bytes:
    return encode_json(build_message(method, {"_meta": {SUBSCRIPTION_KEY: subscription_id}, **params}))
