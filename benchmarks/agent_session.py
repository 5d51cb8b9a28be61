"""The HTTP requests of one agent session, as they arrive through a load balancer."""

import contextlib
import itertools
import uuid

from benchmarks.messages import CLIENT_INFO, LEGACY_VERSION, MCPRequest, is_cache_hit, parse_result
from benchmarks.peers import LIST_METHODS

CALL_COUNT = 3


class AgentSession:
    """Connects, requests three lists and calls three tools. `list_hit_count` counts the lists served from a cache."""

    def __init__(self, http, url, token, user_index, *, legacy):
        self.list_hit_count = 0
        self._http = http
        self._url = url
        self._token = token
        self._legacy = legacy
        self._client_address = f"198.51.100.{user_index % 254 + 1}"  # Appears only in headers.
        self._session_headers = {}
        self._request_ids = itertools.count()

    async def run(self):
        async with self._connect():
            for method in LIST_METHODS:
                response = await self._post(method)
                self.list_hit_count += is_cache_hit(response.headers.get("cache-status", ""))
            for index in range(CALL_COUNT):
                await self._post("tools/call", name=f"search_{index}", arguments={"query": "ducks"})

    @contextlib.asynccontextmanager
    async def _connect(self):
        if not self._legacy:
            await self._post("server/discover")
            yield
            return
        handshake = {"protocolVersion": LEGACY_VERSION, "capabilities": {}, "clientInfo": CLIENT_INFO}
        response = await self._post("initialize", **handshake)
        self._session_headers = {"mcp-session-id": response.headers["mcp-session-id"]}
        await self._post("notifications/initialized")
        # Legacy clients keep a stream open for notifications, and delete the session when they close.
        async with self._send_without_body("GET") as stream:
            yield
            async with self._send_without_body("DELETE") as response:
                await response.read()
            await stream.read()

    async def _post(self, method, **params):
        request = self._create_request(method, **params)
        async with self._http.post(self._url, data=request.body, headers=request.headers) as response:
            response.raise_for_status()
            body = await response.read()
        if not method.startswith("notifications/"):
            parse_result(body)
        return response

    def _send_without_body(self, http_method):
        headers = self._create_request("ping").headers
        del headers["content-length"], headers["content-type"]
        return self._http.request(http_method, self._url, headers=headers, raise_for_status=True)

    def _create_request(self, method, **params):
        headers = {
            "x-forwarded-for": self._client_address,
            "x-forwarded-proto": "https",
            "x-forwarded-port": "443",
            "x-real-ip": self._client_address,
            "x-request-id": str(uuid.uuid4()),
            "x-amzn-trace-id": f"Root=1-{uuid.uuid4().hex}",
            **self._session_headers,
        }
        request_id = next(self._request_ids)
        return MCPRequest(method, self._token, legacy=self._legacy, request_id=request_id, headers=headers, **params)
