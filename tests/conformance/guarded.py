"""Run the suite against the fixture server behind a guard. It uses fixed ports, so it needs a network namespace.

Usage: python -m tests.conformance.guarded {in-process,upstream} DIRECTORY SUITE_COMMAND...
"""

import asyncio
import functools
import json
import os
import secrets
import sys
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import anyio
import httpx2

from mcpguard import Guard
from mcpguard.testing import loopback_socket, serving
from tests.conformance.server import app
from tests.interop.calls import build_modern_request
from tests.support.issuer import MockIssuer
from tests.support.programs import Program

RELAY_PORT, GUARD_PORT, ISSUER_PORT = 8001, 8002, 8003
URL = f"http://127.0.0.1:{RELAY_PORT}/mcp"
POLICY = f"""
resource = "{URL}"
scopes = ["mcp"]
unmatched = "allow"
validate_arguments = true
bind = ["sessions", "tasks", "request_state"]

[[issuers]]
url = "http://127.0.0.1:{ISSUER_PORT}"

[[rules]]
tools = ["test_*"]
scopes = ["tools"]

[[rules]]
prompts = ["test_*"]
when = 'claims.sub == "alice"'

[[rules]]
resources = ["test://*"]
scopes = ["resources"]

[[rules]]
tools = ["forbidden"]
deny = true
"""


async def relay_connection(token, client_reader, client_writer):
    """Insert `token` after each request line and forward all other bytes. The suite cannot send a token itself."""

    async def copy_stream(reader, writer, transform):
        with suppress(ConnectionError):
            while data := await reader.read(2**16):
                writer.write(transform(data))
        writer.close()

    def add_authorization(data):
        return data.replace(b" HTTP/1.1\r\n", f" HTTP/1.1\r\nauthorization: Bearer {token}\r\n".encode())

    guard_reader, guard_writer = await asyncio.open_connection("127.0.0.1", GUARD_PORT)
    await asyncio.gather(
        copy_stream(client_reader, guard_writer, add_authorization), copy_stream(guard_reader, client_writer, bytes)
    )


async def probe_guard():
    """Return results that show that rules, caching and binding are active at the URL under test."""
    async with httpx2.AsyncClient() as http:
        lists = [await http.post(URL, **build_modern_request("tools/list")) for _ in range(2)]
        forbidden = await http.post(URL, **build_modern_request("tools/call", name="forbidden"))
        task = await http.post(URL, **build_modern_request("tasks/get", taskId="1", headers={"mcp-name": "1"}))
    return {
        "cached": "; hit" in lists[1].headers["cache-status"],
        "forbidden": forbidden.status_code,
        "task": task.json()["error"]["data"]["reason"],
    }


async def main(deployment, directory, *suite_command):
    os.environ["MCPGUARD_SECRET"] = secrets.token_urlsafe(32)
    policy = Path(directory, "policy.toml")
    policy.write_text(POLICY)
    issuer = MockIssuer(f"http://127.0.0.1:{ISSUER_PORT}", "conformance")
    token = issuer.create_token(aud=URL, scope="mcp tools resources")
    async with AsyncExitStack() as stack:
        await stack.enter_async_context(serving(issuer, loopback_socket(ISSUER_PORT), lifespan="off"))
        if deployment == "in-process":
            await stack.enter_async_context(serving(Guard(app, policy), loopback_socket(GUARD_PORT)))
        else:
            upstream = await stack.enter_async_context(serving(app))
            options = ["--policy", policy, "--upstream", f"{upstream}/mcp", "--port", GUARD_PORT]
            proxy = Program(sys.executable, "-m", "mcpguard", "serve", *options, port=GUARD_PORT)
            await asyncio.to_thread(stack.enter_context, proxy)
        relay_server = await asyncio.start_server(functools.partial(relay_connection, token), "127.0.0.1", RELAY_PORT)
        stack.callback(relay_server.close)
        Path(directory, "probes.json").write_text(json.dumps(await probe_guard()))
        run = await anyio.run_process([*suite_command, "--url", URL], stdout=None, stderr=None, check=False)
    return run.returncode


if __name__ == "__main__":
    sys.exit(asyncio.run(main(*sys.argv[1:])))
