"""Messages through `StdioProxy` and `mcpguard connect`. The server runs in another process, which is not timed."""

import asyncio
import contextlib
import itertools
import sys
from functools import partial

import httpx2
import msgspec

from benchmarks.growth import register_check
from benchmarks.messages import (
    CLIENT_INFO,
    LEGACY_VERSION,
    create_tool_call,
)
from benchmarks.processes import PROJECT_ROOT, run_app_server
from mcpguard.cli.connect.bridge import Bridge
from mcpguard.cli.connect.host import Host
from mcpguard.cli.connect.remote import RemoteServer
from mcpguard.cli.connect.snapshot import Snapshot
from mcpguard.middleware import Protocol
from mcpguard.proxy import StdioProxy

STDIO_SERVER = sys.executable, str(PROJECT_ROOT / "benchmarks/stdio_server.py")


class _InMemoryHost(Host):
    """A host that exchanges messages with the bridge without the standard streams."""

    def __init__(self):
        super().__init__(Snapshot([]))
        self._responses = {}
        self._request_ids = itertools.count()

    def send_message(self, message):
        msgspec.json.encode(message)
        if "method" not in message:
            self._responses.pop(message["id"]).set_result(message)

    async def send_request(self, method, **params):
        request_id = next(self._request_ids)
        response = self._responses[request_id] = asyncio.get_running_loop().create_future()
        self.inbox.put({"jsonrpc": "2.0", "id": request_id, "method": method, "params": params})
        assert "result" in await response, response


@register_check("stdio.request", 100_000, "bytes", create_arguments=lambda size: {"text": "x" * size})
@register_check("stdio.result", 100_000, "bytes", create_arguments=lambda size: {"size": size})
@register_check("stdio.progress", 20, "notifications", create_arguments=lambda count: {"steps": count})
async def create_stdio_call(context, size, create_arguments):
    guard = await context.start_app(context.create_guard(StdioProxy(STDIO_SERVER)))
    request = create_tool_call(context.token, create_arguments(size), _meta={"progressToken": 1})
    return partial(request.fetch_result, guard)


@register_check("stdio.concurrent-calls", 10, "calls")
async def create_concurrent_stdio_calls(context, call_count):
    guard = await context.start_app(context.create_guard(StdioProxy(STDIO_SERVER)))
    request = create_tool_call(context.token)
    return lambda: asyncio.gather(*(request.fetch_result(guard) for _ in range(call_count)))


@register_check("connect.request", 100_000, "bytes", create_arguments=lambda size: {"text": "x" * size})
@register_check("connect.result", 100_000, "bytes", create_arguments=lambda size: {"size": size})
@register_check("connect.progress", 20, "notifications", create_arguments=lambda count: {"steps": count})
async def create_bridged_call(context, size, create_arguments):
    host = await _start_bridge(context, tool_count=1)
    params = {"name": "search_0", "arguments": create_arguments(size), "_meta": {"progressToken": 1}}
    return partial(host.send_request, "tools/call", **params)


@register_check("connect.list", 50, "tools")
async def create_bridged_list(context, tool_count):
    return partial((await _start_bridge(context, tool_count)).send_request, "tools/list")


def create_stdio_gateway(tool_count):
    return Protocol(StdioProxy([*STDIO_SERVER, str(tool_count)]))


async def _start_bridge(context, tool_count):
    server = await context.enter_context(run_app_server(create_stdio_gateway, tool_count=tool_count))
    host = await context.enter_context(_run_bridge(server.url))
    await host.send_request("initialize", protocolVersion=LEGACY_VERSION, capabilities={}, clientInfo=CLIENT_INFO)
    host.inbox.put({"jsonrpc": "2.0", "method": "notifications/initialized"})
    return host


@contextlib.asynccontextmanager
async def _run_bridge(url):
    host = _InMemoryHost()
    async with httpx2.AsyncClient() as http_client:
        task = asyncio.create_task(Bridge(host, RemoteServer(http_client, url), None).run())
        try:
            yield host
        finally:
            host.inbox.put(None)
            await task
