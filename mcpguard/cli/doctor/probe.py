"""The MCP client of `mcpguard doctor`, which adds limits for an untrusted server."""

import asyncio
import copy
from collections.abc import AsyncIterator
from typing import override

import httpx2

from ...oauth.http import REQUEST_TIMEOUT
from ..mcp_client import HeaderMap, JSONObject, MCPClient, MCPClientError, MCPResponse, limit_body_size
from ..report import REDACTED_TOKEN

MAX_RESPONSE_SIZE = 16 * 2**20
"""Maximum size, in bytes, of a response body, including all events of a stream."""


class ProbeClient(MCPClient):
    """An `MCPClient` that limits the total duration and size of each response.

    Every failure to get a response raises `MCPClientError`. `token` is sent only to `url`, and is redacted from
    response bodies.
    """

    def __init__(self, http_client: httpx2.AsyncClient, url: str, token: str | None = None) -> None:
        super().__init__(http_client, url, client_name="mcpguard doctor")
        self._token = token
        self.default_headers["accept-encoding"] = "identity"
        if token:
            self.default_headers["authorization"] = f"Bearer {token}"

    async def probe_stateless(self, headers: HeaderMap = frozendict()) -> MCPResponse:
        """Return the response to `server/discover`."""
        return await self.send_stateless_request("server/discover", headers=headers)

    async def probe_legacy(self, headers: HeaderMap = frozendict()) -> MCPResponse:
        """Return the response to `initialize`, after ending the session that it started."""
        response = await self.initialize_session(headers)
        await self.delete_session(response.get_session_headers())
        return response

    @override
    async def send_http_request(
        self, http_method: str, headers: HeaderMap, message: JSONObject | None = None
    ) -> MCPResponse:
        try:
            async with asyncio.timeout(REQUEST_TIMEOUT):
                response = await super().send_http_request(http_method, headers, message)
        except (ValueError, TimeoutError, httpx2.HTTPError, httpx2.InvalidURL) as error:
            description = str(error) or f"{type(error).__name__}, after at most {REQUEST_TIMEOUT:g} seconds"
            raise MCPClientError(description) from None
        if not self._token:
            return response
        # Redact before the body is truncated for a message: a truncated token would no longer match.
        return copy.replace(response, body=response.body.replace(self._token.encode(), REDACTED_TOKEN.encode()))

    @override
    def iter_body_chunks(self, http_response: httpx2.Response) -> AsyncIterator[bytes]:
        """Return an iterator over the raw body. It is never decompressed, so the size limit also limits memory."""
        return limit_body_size(http_response.aiter_raw(), MAX_RESPONSE_SIZE, http_response.status_code)

    @override
    async def handle_server_request(self, event: MCPResponse) -> None:
        """Ignore the request, so that the server cannot make `doctor` send further requests."""
