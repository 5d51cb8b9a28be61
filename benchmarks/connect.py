"""`mcpguard connect` beside `mcp-remote`, logged in, with the server 50 ms away. Run: python -m benchmarks.connect"""

import asyncio
import json
import os
import re
import shutil
import statistics
import sys
import tempfile
import time
from subprocess import PIPE

from benchmarks.processes import PROJECT_ROOT, Server
from mcpguard import Guard
from mcpguard.testing import loopback_socket, serving
from tests.support.logins import FakeBrowser, create_notes_server
from tests.support.oidc import run_oidc

LATENCY = 0.05
RUN_COUNT = 7
SETTLE_TIME = 2
"""Seconds between the tool call and the memory measurement, for background requests to finish."""
INITIALIZE = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "host", "version": "1"}}


async def open_login_urls(stderr, issuer_url):
    async for line in stderr:
        if match := re.match(rf"\s*({re.escape(issuer_url)}/auth\?\S+)", line.decode()):
            await FakeBrowser()(match[1])


async def measure_run(command, environment, issuer_url):
    """Return the milliseconds from process start to the tool list and to a call's result, and then the resident MB."""
    start_time = time.perf_counter()
    process = await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE, stderr=PIPE, env=environment)
    login_task = asyncio.create_task(open_login_urls(process.stderr, issuer_url))

    async def send_message(method, params, **members):
        process.stdin.write(
            json.dumps({"jsonrpc": "2.0", "method": method, "params": params, **members}).encode() + b"\n"
        )
        if members and "result" not in (response := json.loads(await process.stdout.readline())):
            raise RuntimeError(f"{method} failed: {response}")
        return (time.perf_counter() - start_time) * 1000

    try:
        async with asyncio.timeout(60):
            await send_message("initialize", INITIALIZE, id=1)
            await send_message("notifications/initialized", {})
            list_time = await send_message("tools/list", {}, id=2)
            call_time = await send_message("tools/call", {"name": "whoami", "arguments": {}}, id=3)
        await asyncio.sleep(SETTLE_TIME)
        return list_time, call_time, Server(process.pid, 0).read_resident_bytes() / 1e6
    finally:
        process.terminate()
        await process.wait()
        await login_task


async def main():
    node, listener = shutil.which("node"), loopback_socket()
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
    commands = {
        "mcpguard connect": [sys.executable, "-m", "mcpguard", "connect", url, "--no-browser"],
        "mcp-remote": [node, PROJECT_ROOT / "tests/interop/node_modules/mcp-remote/dist/proxy.js", url],
    }
    with tempfile.TemporaryDirectory() as directory, run_oidc(node) as issuer:
        # An installed package has its bytecode, so the first run may write it. No browser is needed.
        environment = {"HOME": directory, "PATH": os.defpath, "BROWSER": "true", "PYTHONPYCACHEPREFIX": directory}
        guard = Guard(
            create_notes_server().streamable_http_app(), resource=url, issuer=issuer.url, scopes=["mcp"], store="memory"
        )

        async def delay_request(scope, receive, send):
            await asyncio.sleep(LATENCY)
            await guard(scope, receive, send)

        samples = {name: [] for name in commands}
        async with serving(delay_request, listener):
            for _ in range(1 + RUN_COUNT):
                for name, command in commands.items():
                    samples[name].append(await measure_run(command, environment, issuer.url))
    print("| Bridge | Start to tool list | Start to first call's result | Resident memory |\n|---|---|---|---|")
    for name, (_login_run, *runs) in samples.items():
        list_time, call_time, memory = map(statistics.median, zip(*runs, strict=True))
        print(f"| `{name}` | {list_time:.0f} ms | {call_time:.0f} ms | {memory:.0f} MB |")


if __name__ == "__main__":
    asyncio.run(main())
