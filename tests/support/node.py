"""Fixtures for Node.js and for the TypeScript SDK's client and server."""

import json
import subprocess

import anyio
import pytest

from tests.support.ports import reserve_port
from tests.support.programs import ROOT, Program, find_program

INTEROP = ROOT / "tests/interop"


@pytest.fixture(scope="session")
def node():
    """The path of a Node.js executable that can run the packages in tests/interop/node_modules."""
    executable = find_program("node")
    version = subprocess.check_output([executable, "-p", "process.versions.node"], text=True).strip()
    if int(version.partition(".")[0]) < 26:
        pytest.skip(f"Node.js 26 or later is required, but {version} is installed")
    if not (INTEROP / "node_modules").exists():
        pytest.skip("the npm packages are missing: run `make test`")
    return executable


@pytest.fixture(scope="session")
def typescript_client(node):
    """`await typescript_client(url, ["listTools"], ["callTool", {...}], era=..., token=...)`.

    See client.mjs for the options and the report.
    """

    async def run(url, *calls, env=None, **options):
        job = json.dumps({"url": url, "calls": calls, **options}).encode()
        process = await anyio.run_process([node, INTEROP / "client.mjs"], input=job, env=env, stderr=None)
        return json.loads(process.stdout)

    return run


@pytest.fixture(scope="session")
def typescript_server(node):
    """The URL of the unguarded MCP endpoint in server.mjs."""
    port = reserve_port()
    with Program(node, INTEROP / "server.mjs", port, port=port) as server:
        yield f"{server.url}/mcp"
