"""The connection of `mcpguard call`, `init` and `check` to a server of either protocol era."""

from functools import partial
from typing import Any

import msgspec

from ...wire.constants import INITIALIZED, STATELESS_VERSION, UNKNOWN_METHOD_STATUSES
from ..listing import ToolCaller, fetch_complete_list, filter_valid_tools
from ..mcp_client import HeaderMap, JSONObject, MCPClient, MCPClientError, MCPResponse


def convert_value[T](value: Any, expected_type: type[T]) -> T:
    """Return `value`, a part of a response, as `expected_type`. Raise `MCPClientError` if it has another type."""
    try:
        return msgspec.convert(value, expected_type)
    except msgspec.ValidationError as error:
        raise MCPClientError(f"The server's response is malformed: {error}") from None


class ServerConnection:
    """Send requests in the protocol era that the server supports. A request that fails raises `MCPClientError`."""

    def __init__(self, client: MCPClient) -> None:
        self._client = client
        self._tool_caller = ToolCaller()
        self._session_headers: HeaderMap | None = None
        """None unless the server is a legacy server."""

    async def negotiate_era(self) -> None:
        """Detect the server's era, and start a session if it is a legacy server.

        This uses `server/discover`, because sending the user's request once per era could execute it twice.
        """
        try:
            discovery = await self.fetch_result("server/discover", {})
            if STATELESS_VERSION in convert_value(discovery.get("supportedVersions"), list[str]):
                return
        except MCPClientError as error:
            if error.status not in UNKNOWN_METHOD_STATUSES:
                raise
        response = await self._client.initialize_session()
        self._session_headers = response.get_session_headers()
        _require_result("initialize", response)
        await self._client.post_message({"method": INITIALIZED}, self._session_headers)

    async def aclose(self) -> None:
        """End the legacy session, if there is one."""
        if self._session_headers is not None:
            await self._client.delete_session(self._session_headers)

    async def fetch_result(self, method: str, params: JSONObject) -> JSONObject:
        """Send one request and return its result. Retry a tool call that lacks its `x-mcp-header` headers."""
        send_request = partial(self._send_request, method, params)
        if method == "tools/call":
            response = await self._tool_caller.call_tool(params, send_request, partial(self.fetch_result, "tools/list"))
        else:
            response = await send_request({})
        result = _require_result(method, response)
        if method == "tools/list" and self._session_headers is None:
            result["tools"] = filter_valid_tools(convert_value(result.get("tools"), list[Any]))
        return result

    async def fetch_all_pages(self, method: str, params: JSONObject) -> JSONObject:
        """Follow `nextCursor`, and return one result in which the lists of all pages are concatenated."""
        return await fetch_complete_list(partial(self.fetch_result, method), params)

    async def _send_request(self, method: str, params: JSONObject, headers: HeaderMap) -> MCPResponse:
        if self._session_headers is None:
            return await self._client.send_stateless_request(method, params, headers)
        return await self._client.send_request(method, params, {**self._session_headers, **headers})


def _require_result(method: str, response: MCPResponse) -> JSONObject:
    if (error := response.message.get("error")) is not None:
        raise MCPClientError(f"{method} failed (HTTP {response.status})", response.status, error)
    if not response.is_final:
        message = f"{method} returned no result (HTTP {response.status})"
        if response.http_response.is_redirect:
            message += f", and the server redirects to {response.get_header('location')!r:.300}"
        raise MCPClientError(message, response.status)
    result: JSONObject = response.message["result"]
    return result
