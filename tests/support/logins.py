"""Fixtures for the client tests: a guarded SDK server and a fake browser that follows every login URL."""

import ssl

import httpx2
import pytest
from mcp.server import CacheHint, MCPServer

from mcpguard import Guard, current_principal
from mcpguard.client import Browser, OAuth
from tests.support.asgi import build_message

JSON_HEADERS = {"content-type": "application/json", "accept": "application/json, text/event-stream"}
STEP_UP_RULES = [
    {"tools": ["read"], "scopes": ["files:read"], "visible": True},
    {"tools": ["write"], "scopes": ["files:write"], "visible": True},
]


def create_http_client(**options):
    """Return a client without a trust store: loading one would block the event loop that the test servers share."""
    return httpx2.AsyncClient(verify=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), timeout=30, **options)


def create_notes_server():
    server = MCPServer("notes", log_level="ERROR", cache_hints={"tools/list": CacheHint(ttl_ms=60_000)})

    def whoami() -> str:
        principal = current_principal()
        return " ".join([principal.subject, *sorted(principal.scopes)])

    for name in ("whoami", "read", "write"):
        server.tool(name)(whoami)
    return server


@pytest.fixture
def start_guarded_server(new_live_server):
    """`await start_guarded_server(issuer_url, **policy)` starts a guarded server and returns its URL."""

    async def serve(issuer, *, app=None, live_server=None, dpop="accepted", **policy):
        live_server = live_server or new_live_server()
        url = f"{live_server.url}/mcp"
        policy = {"scopes": ["mcp"], "rules": STEP_UP_RULES, "unmatched": "allow"} | policy
        app = app or create_notes_server().streamable_http_app(json_response=True)
        await live_server.serve(Guard(app, resource=url, issuers=[{"url": issuer, "dpop": dpop}], **policy))
        return url

    return serve


class FakeBrowser:
    """Opens each login URL with a new HTTP client, and appends its query parameters to `visits`."""

    def __init__(self):
        self.visits = []

    async def __call__(self, url):
        self.visits.append(httpx2.URL(url).params)
        async with create_http_client(follow_redirects=True) as browser:
            await browser.get(url)


@pytest.fixture
def fake_browser():
    return FakeBrowser()


@pytest.fixture
def token_directory(tmp_path, monkeypatch):
    """The default token directory for this process and its subprocesses."""
    monkeypatch.setenv("MCPGUARD_TOKENS", str(tmp_path / "tokens"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))  # A logout erases results from the default cache.
    return tmp_path / "tokens"


@pytest.fixture
def new_auth(fake_browser, token_directory):
    return lambda url, **options: OAuth(url, **{"login": Browser(fake_browser)} | options)


def build_tool_call(name="whoami"):
    """Return the keyword arguments of an httpx2 `post` that calls the tool `name`."""
    body, headers = build_message("tools/call", {"name": name})
    return {"content": body, "headers": JSON_HEADERS | headers}


async def call_tool_as(url, auth, name="whoami"):
    """Call the tool `name` and return its text, or the HTTP status if the request is rejected."""
    async with create_http_client(auth=auth) as http:
        response = await http.post(url, **build_tool_call(name))
    return response.json()["result"]["content"][0]["text"] if response.is_success else response.status_code
