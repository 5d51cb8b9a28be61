"""The server and the requests of `mcpguard demo`. Each printed step reports an actual response."""

import asyncio
import contextlib
import logging
import re
import socket
import time
from collections.abc import AsyncIterator
from typing import Any

import click
import httpx2
from mcp import Client
from mcp.client.oauth import BrowserAuth
from mcp.client.streamable_http import streamable_http_client
from mcp.server import MCPServer
from mcp.server.caching import CacheHint
from mcp.types import TextContent, TextResourceContents

from .. import Guard, current_principal
from ..oauth.http import get_ssl_context
from ..testing import serving

REPORT_URI = "report://mine"
REPORT_DELAY = 0.2
"""Time, in seconds, that the server takes to generate the report."""
OTHER_RESOURCE = "https://other.example.com/mcp"


def create_guarded_server(resource: str) -> Guard:
    """Return an MCP server with one tool and one cacheable resource, protected by the development broker."""
    server = MCPServer("mcpguard demo", log_level="ERROR", cache_hints={"resources/read": CacheHint(ttl_ms=60_000)})

    @server.tool(name="whoami")
    def get_subject() -> str:
        """Return the authenticated user's subject."""
        principal = current_principal()
        return principal.subject if principal else "nobody"

    @server.resource(REPORT_URI, name="report")
    async def generate_report() -> str:
        """A per-user report that is slow to generate."""
        await asyncio.sleep(REPORT_DELAY)
        return f"the report for {get_subject()}"

    return Guard(
        server.streamable_http_app(),
        resource=resource,
        scopes=["mcp"],
        broker={"upstream": "development"},
        store="memory",
    )


async def run_demo(server_socket: socket.socket, *, keep_serving: bool) -> None:
    """Serve on `server_socket` and run the scenario. If `keep_serving` is true, then serve until cancelled."""
    url = f"http://127.0.0.1:{server_socket.getsockname()[1]}/mcp"
    guard = create_guarded_server(url)
    async with serving(guard, server_socket):
        click.echo(f"An MCP server behind a guard, with the development issuer, at {url}")
        click.echo(f"Its resource {REPORT_URI} takes {REPORT_DELAY * 1000:.0f} ms to generate.\n")
        await _run_scenario(url, guard)
        if not keep_serving:
            click.echo("\nTo connect your own client, run: mcpguard demo --serve")
            return
        click.echo(f"\nServing until Ctrl-C. Give any MCP client this URL:\n\n  {url}\n")
        click.echo("The client opens a browser: choose Allow, and log in with any name. For example:\n")
        click.echo(f"  mcpguard call {url} whoami\n")
        click.echo(f"The guard is its own issuer here. If a client needs the issuer's URL, use {url} too.")
        logging.getLogger("mcpguard").setLevel(logging.WARNING)
        await asyncio.Event().wait()


async def _run_scenario(url: str, guard: Guard) -> None:
    assert guard.services.broker is not None
    # This token is signed by the trusted issuer, and only its audience is wrong.
    claims = {"sub": "alice", "aud": OTHER_RESOURCE, "client_id": "demo", "scope": "mcp"}
    token = guard.services.broker.signer.sign_token(claims)
    _print_step("No token", await _send_rejected_request(url, {}))
    _print_step("A token for another server", await _send_rejected_request(url, {"authorization": f"Bearer {token}"}))
    async with _connect_user(url, "alice") as alice, _connect_user(url, "bob") as bob:
        _print_step("Alice logs in, calls whoami", await alice.call_whoami())
        _print_step("Alice reads her report", await alice.read_report())
        _print_step("Alice reads it again", await alice.read_report())
        _print_step("Bob logs in, calls whoami", await bob.call_whoami())
        _print_step("Bob reads the same URI", await bob.read_report())


def _print_step(description: str, outcome: str) -> None:
    color = "green" if outcome.startswith("200") else "yellow"
    click.echo(f"  {description:30}{click.style(outcome, fg=color)}")


async def _send_rejected_request(url: str, headers: dict[str, str]) -> str:
    """Send `tools/list`, and return the status, reason code and message of the error response."""
    async with _create_direct_http_client(headers=headers) as http_client:
        response = await http_client.post(url, json={"jsonrpc": "2.0", "id": 1, "method": "tools/list"})
    error = response.json()["error"]
    return f"{response.status_code}  {error['data']['reason']}: {error['message']}"


class _DemoUser:
    """A simulated user with an MCP client and a browser. Each request method returns the outcome to print."""

    client: Client
    last_response: httpx2.Response

    def __init__(self, name: str) -> None:
        self._name = name

    async def call_whoami(self) -> str:
        (content,) = (await self.client.call_tool("whoami")).content
        assert isinstance(content, TextContent)
        return f'{self.last_response.status_code}  "{content.text}"'

    async def read_report(self) -> str:
        start_time = time.perf_counter()
        (content,) = (await self.client.read_resource(REPORT_URI)).contents
        elapsed_ms = (time.perf_counter() - start_time) * 1000
        assert isinstance(content, TextResourceContents)
        cache_status = "hit" if "hit" in self.last_response.headers["cache-status"].split("; ") else "miss"
        quoted_text = f'"{content.text}"'
        return f"{self.last_response.status_code}  {quoted_text:24} cache {cache_status:4} {elapsed_ms:6.1f} ms"

    async def record_response(self, response: httpx2.Response) -> None:
        self.last_response = response

    async def complete_browser_login(self, url: str) -> None:
        """Submit the consent form, and then the development issuer's login form."""
        async with _create_direct_http_client(follow_redirects=True) as browser:
            action, fields = _parse_form(await browser.get(url))
            action, fields = _parse_form(await browser.post(action, data=fields | {"decision": "allow"}))
            await browser.get(action, params=fields | {"code": self._name})


def _parse_form(page: httpx2.Response) -> tuple[str, dict[str, str]]:
    """Return the action URL and the hidden fields of the only form in `page`."""
    (action,) = re.findall('action="([^"]+)"', page.raise_for_status().text)
    return action, dict(re.findall('type="hidden" name="([^"]+)" value="([^"]+)"', page.text))


@contextlib.asynccontextmanager
async def _connect_user(url: str, name: str) -> AsyncIterator[_DemoUser]:
    user = _DemoUser(name)
    auth = BrowserAuth(
        "mcpguard demo", open_url=user.complete_browser_login, http_client_factory=_create_direct_http_client
    )
    async with (
        _create_direct_http_client(auth=auth, event_hooks={"response": [user.record_response]}) as http_client,
        # The SDK's cache is disabled, so that every hit comes from the guard.
        Client(streamable_http_client(url, http_client=http_client), cache=None) as user.client,
    ):
        yield user


def _create_direct_http_client(**options: Any) -> httpx2.AsyncClient:
    """Return a client that ignores proxy environment variables, because all requests go to loopback."""
    return httpx2.AsyncClient(trust_env=False, verify=get_ssl_context(), timeout=30, **options)
