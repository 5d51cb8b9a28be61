"""`mcpguard serve -- COMMAND`, compared with supergateway in front of the same stdio server, `server-filesystem`."""

import asyncio
import shlex
import sys
import time
from functools import partial
from pathlib import Path

import aiohttp

from benchmarks.messages import CLIENT_INFO, LEGACY_VERSION, RESOURCE, MCPRequest, parse_result
from benchmarks.processes import PROJECT_ROOT, find_free_port, run_server
from benchmarks.registry import Result, register_benchmark
from benchmarks.timing import measure_interleaved

NODE_MODULES = PROJECT_ROOT / "tests/interop/node_modules"
SESSION_INTERVAL = 2
"""Seconds before each new session, in which a spare process can start."""


class _Session:
    """A legacy session with `gateway`."""

    def __init__(self, http, gateway, token):
        self._http = http
        self._url = gateway.url
        self._token = token
        self._headers = {"host": f"127.0.0.1:{gateway.port}"}
        self._request_count = 0

    async def initialize(self):
        await self.send_request("initialize", protocolVersion=LEGACY_VERSION, capabilities={}, clientInfo=CLIENT_INFO)
        await self.send_request("notifications/initialized")

    async def send_request(self, method, **params):
        self._request_count += 1
        options = {"legacy": True, "request_id": self._request_count, "headers": self._headers}
        request = MCPRequest(method, self._token, **options, **params)
        async with self._http.post(self._url, data=request.body, headers=request.headers) as response:
            body = await response.read()
        if session_id := response.headers.get("mcp-session-id"):
            self._headers["mcp-session-id"] = session_id
        return parse_result(body) if body else None

    async def close(self):
        async with self._http.delete(self._url, headers=self._headers | {"authorization": f"Bearer {self._token}"}):
            pass


@register_benchmark("stdio.session", "New session to its tool list, uncached, over stdio", target=0.2)
async def measure_session(context):
    http, gateways = await _start_gateways(context)

    async def measure_milliseconds(gateway):
        await asyncio.sleep(SESSION_INTERVAL)
        session, start = _Session(http, gateway, context.token), time.perf_counter()
        await session.initialize()
        assert (await session.send_request("tools/list"))["tools"]
        elapsed = time.perf_counter() - start
        await session.close()
        return elapsed * 1000

    samplers = {name: partial(measure_milliseconds, gateway) for name, gateway in gateways.items()}
    times = await measure_interleaved(samplers, 1 if context.quick else 5)
    return Result(times["mcpguard"], times["supergateway"], "supergateway", "ms")


@register_benchmark("stdio.call", "Call to a stdio server, without the server's CPU time", target=0.5)
async def measure_call(context):
    http, gateways = await _start_gateways(context)
    round_count, call_count = (1, 50) if context.quick else (5, 1000)

    async def measure_microseconds(gateway, session):
        start = _read_own_cpu_seconds(gateway.pid)
        for _ in range(call_count):
            result = await session.send_request("tools/call", name="list_allowed_directories", arguments={})
            assert not result.get("isError"), result
        return (_read_own_cpu_seconds(gateway.pid) - start) / call_count * 1e6

    samplers = {}
    for name, gateway in gateways.items():
        session = _Session(http, gateway, context.token)
        await session.initialize()
        samplers[name] = partial(measure_microseconds, gateway, session)
        await samplers[name]()  # Warm-up.
    times = await measure_interleaved(samplers, round_count)
    return Result(times["mcpguard"], times["supergateway"], "supergateway")


async def _start_gateways(context):
    policy_path = context.directory / "policy.toml"
    policy_path.write_text(f'resource = "{RESOURCE}"\nissuers = [{{url = "{context.issuer.url}"}}]\n')
    server = "node", f"{NODE_MODULES}/@modelcontextprotocol/server-filesystem/dist/index.js", str(context.directory)
    commands = {
        "mcpguard": (
            (sys.executable, "-m", "mcpguard", "serve", "--policy", policy_path, "--log-level", "error"),
            ("--", *server),
        ),
        "supergateway": (
            ("node", NODE_MODULES / "supergateway/dist/index.js", "--outputTransport", "streamableHttp", "--stateful"),
            ("--logLevel", "none", "--stdio", shlex.join(server)),
        ),
    }
    gateways = {}
    for name, (program, arguments) in commands.items():
        port = find_free_port()
        address = "--host", "127.0.0.1", "--port", str(port)  # supergateway's default is every interface.
        gateways[name] = await context.enter_context(run_server(*program, *address, *arguments, port=port))
    return await context.enter_context(aiohttp.ClientSession(raise_for_status=True)), gateways


def _read_own_cpu_seconds(pid):
    """Return the CPU time of the process's threads, without that of its children."""
    return sum(int(path.read_text().split()[0]) for path in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9
