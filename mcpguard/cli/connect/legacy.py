"""The session of a legacy host at a server that supports `initialize`."""

import asyncio
import contextlib
import logging

import httpx2

from ...oauth.errors import OAuthError
from ...wire.constants import INITIALIZED
from ...wire.headers import encode_header_value
from ..mcp_client import SESSION_ID_HEADER, VERSION_HEADER, MCPClientError
from .messages import JSONObject, build_message, get_object
from .remote import Exchange, HandleMessage, RemoteServer, build_own_request, iter_reconnect_attempts

logger = logging.getLogger("mcpguard")

_SESSION_STATE_METHODS = "logging/setLevel", "resources/subscribe", "resources/unsubscribe"


class LegacySession:
    """Forward a host's messages in a session that is opened with `params`, and opened again if it expires.

    `handle_message` receives the server's requests and notifications.
    """

    def __init__(self, server: RemoteServer, params: JSONObject, handle_message: HandleMessage) -> None:
        self._server = server
        self._params = params
        self._handle_message = handle_message
        self._handshake = Exchange(handle_message)
        self._headers: dict[str, str] = {}
        self._open_lock = asyncio.Lock()
        self._state_requests: dict[str | None, JSONObject] = {}
        self._listener: asyncio.Task[None] | None = None

    async def open(self) -> Exchange:
        """Send `initialize` and, if it succeeds, `notifications/initialized`. Return the exchange of the former."""
        exchange = self._handshake = Exchange(self._handle_message)
        await self._server.post_message(build_own_request("initialize", self._params), {}, exchange)
        if result := get_object(exchange.response, "result"):
            headers = {VERSION_HEADER: encode_header_value(str(result.get("protocolVersion"))).decode()}
            headers |= {SESSION_ID_HEADER: exchange.session_id} if exchange.session_id else {}
            await self._post_message(build_message(method=INITIALIZED), headers)
            for request in [*self._state_requests.values()]:
                await self._post_message(build_own_request(request["method"], request["params"]), headers)
            self._headers = headers
            if self._listener is not None:
                self._listener.cancel()
            self._listener = asyncio.create_task(self._keep_stream_open(headers))
        return exchange

    async def send_request(self, request: JSONObject) -> JSONObject:
        """Return the response to `request`. It is repeated only if the server rejected it for an expired session."""
        headers = self._headers
        exchange = await self._post_message(request, headers)
        if exchange.status == 404 and SESSION_ID_HEADER in headers:
            async with self._open_lock:
                if self._headers is headers:
                    await self.open()
            if self._headers is not headers:
                exchange = await self._post_message(request, self._headers)
        response = exchange.require_response()
        if request["method"] in _SESSION_STATE_METHODS and "result" in response:
            self._record_state(request)
        return response

    async def send_message(self, message: JSONObject) -> None:
        """Forward a notification, or a response to a request of the server."""
        headers = dict(self._headers)
        if self._handshake.session_id:  # The server may send a request before its `initialize` result.
            headers[SESSION_ID_HEADER] = self._handshake.session_id
        await self._post_message(message, headers)

    async def aclose(self) -> None:
        if self._listener is not None:
            self._listener.cancel()
            await asyncio.wait([self._listener])
        if SESSION_ID_HEADER in self._headers:
            await self._server.delete_session(self._headers)

    async def _post_message(self, message: JSONObject, headers: dict[str, str]) -> Exchange:
        return await self._server.post_message(message, headers, Exchange(self._handle_message))

    def _record_state(self, request: JSONObject) -> None:
        """Keep the log level and the subscriptions, to restore them in a new session."""
        key = None if request["method"] == "logging/setLevel" else str(get_object(request, "params").get("uri"))
        self._state_requests.pop(key, None)
        if request["method"] != "resources/unsubscribe":
            self._state_requests[key] = {"params": {}} | request

    async def _keep_stream_open(self, headers: dict[str, str]) -> None:
        """Keep the session's GET stream open, until the server rejects it."""
        exchange = Exchange(self._handle_message)
        try:
            async for _ in iter_reconnect_attempts():
                exchange.status = 0
                with contextlib.suppress(httpx2.HTTPError, MCPClientError):
                    await self._server.read_stream(headers, exchange)
                # 409 means that the server has not yet noticed the end of the previous stream.
                if 300 <= exchange.status < 500 and exchange.status not in (408, 409, 429):
                    return
        except OAuthError as error:
            logger.warning("Stopped listening for notifications: %a", str(error))
