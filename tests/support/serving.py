"""Run `mcpguard serve` as a subprocess, and send it requests over HTTP."""

import asyncio
import contextlib
import json
import sys

import httpx2
import pytest
from starlette.datastructures import Headers

from tests.support.asgi import RecordedResponse, build_message
from tests.support.issuer import RESOURCE
from tests.support.ports import reserve_port


@pytest.fixture
def policy_file(tmp_path, issuer):
    """`policy_file(text)` writes a policy that trusts `issuer`, followed by `text`, and returns its path."""

    def write_policy(text="", resource=RESOURCE):
        path = tmp_path / "policy.toml"
        path.write_text(f'resource = "{resource}"\nissuers = [{{url = "{issuer.url}"}}]\n{text}')
        return path

    return write_policy


@pytest.fixture
def run_serve(run_program):
    """`await run_serve(*arguments)` returns the `Program` once it responds to the health probe."""

    async def run(*arguments, port=None, env=None):
        port = port or reserve_port()
        command = sys.executable, "-m", "mcpguard", "serve", "--port", port, *arguments
        program = await asyncio.to_thread(run_program, *command, port=port, env=env)
        await fetch_status(f"{program.url}/healthz")
        return program

    return run


async def fetch_status(url):
    async with httpx2.AsyncClient(verify=False, timeout=30) as client:
        return (await client.get(url)).status_code


@contextlib.asynccontextmanager
async def open_rpc_stream(url, method, params=None, *, path="/mcp", token=None, headers=None, **options):
    """Send a request and yield the streaming response. Each call opens a connection, which any worker may accept."""
    body, mcp_headers = build_message(method, params, **options)
    default_headers = {"content-type": "application/json", "accept": "application/json, text/event-stream"}
    headers = default_headers | mcp_headers | {"authorization": token and f"Bearer {token}"} | (headers or {})
    headers = {name: value for name, value in headers.items() if value is not None}
    # Plain HTTP needs no trust store, which is slow to load.
    async with (
        httpx2.AsyncClient(verify=False, timeout=30) as client,
        client.stream("POST", url + path, content=body, headers=headers) as response,
    ):
        yield response


async def post_rpc(url, method, params=None, **options):
    """Send a JSON-RPC request over HTTP and return the `RecordedResponse`."""
    async with open_rpc_stream(url, method, params, **options) as response:
        return RecordedResponse(
            response.status_code, Headers(response.headers), [await response.aread()], complete=True
        )


def read_audit_records(program):
    return [json.loads(line) for line in program.output.splitlines() if line.startswith('{"v":')]
