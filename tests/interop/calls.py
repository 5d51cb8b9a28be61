"""Call a guarded server with the SDK's client or with individual HTTP requests."""

import json
from contextlib import asynccontextmanager

import httpx2
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

MODERN, LEGACY = "2026-07-28", "2025-11-25"
ACCEPT = {"accept": "application/json, text/event-stream"}


class RecordingAuth(httpx2.Auth):
    """Sends the bearer `token`, which a test may replace at any time, and records the responses."""

    def __init__(self, token):
        self.token = token
        self.responses = []

    def auth_flow(self, request):
        request.headers["authorization"] = f"Bearer {self.token}"
        self.responses.append((yield request))

    @property
    def streams(self):
        """The responses to a legacy client's GET requests."""
        return [response for response in self.responses if response.request.method == "GET"]

    @property
    def was_hit(self):
        return "hit" in self.responses[-1].headers.get("cache-status", "").replace(" ", "").split(";")


@asynccontextmanager
async def connect(url, auth, *, era="modern", http=None, **options):
    """Yield a connected SDK client. Its cache is disabled, so that every call sends a request."""
    async with httpx2.AsyncClient(auth=auth, timeout=30, **http or {}) as http_client:
        transport = streamable_http_client(url, http_client=http_client)
        mode = MODERN if era == "modern" else era
        async with Client(transport, mode=mode, cache=None, **options) as client:
            yield client


def build_modern_request(method, token=None, headers=None, **params):
    """Return the keyword arguments of an httpx2 `post` that sends a 2026-07-28 request."""
    meta = {
        "io.modelcontextprotocol/protocolVersion": MODERN,
        "io.modelcontextprotocol/clientCapabilities": {},
    }
    mcp_headers = {"mcp-protocol-version": MODERN, "mcp-method": method}
    if name := params.get("name", params.get("uri")):
        mcp_headers["mcp-name"] = name
    return {
        "json": {"jsonrpc": "2.0", "id": 1, "method": method, "params": {**params, "_meta": meta}},
        "headers": ACCEPT | mcp_headers | build_bearer_header(token) | (headers or {}),
    }


def build_bearer_header(token):
    return {"authorization": f"Bearer {token}"} if token else {}


async def call_whoami(client, tool="whoami"):
    return json.loads((await client.call_tool(tool)).content[0].text)


async def read_text(client, uri):
    return (await client.read_resource(uri)).contents[0].text
