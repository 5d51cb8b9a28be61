"""The CPU time that a server uses per request, under load from wrk."""

import asyncio
import re
import subprocess
from functools import partial

import aiohttp

from benchmarks.messages import is_cache_hit, parse_result
from benchmarks.timing import measure_interleaved


async def measure_server_cpu_times(context, servers, request, *, expect_hit):
    """Return the CPU microseconds per `request` for each of `servers`, a dict in which one key is "mcpguard"."""
    # wrk checks only the status, and a JSON-RPC error can have status 200.
    async with aiohttp.ClientSession(headers=request.headers) as http:
        for name, server in servers.items():
            for _ in range(2):
                async with http.post(server.url, data=request.body, raise_for_status=True) as response:
                    parse_result(await response.read())
            if name == "mcpguard":
                assert is_cache_hit(response.headers.get("cache-status", "")) == expect_hit, response.headers

    script_path = context.directory / "request.lua"
    headers = [f'wrk.headers["{name.title()}"] = [[{value}]]' for name, value in request.headers.items()]
    script_path.write_text("\n".join(['wrk.method = "POST"', f"wrk.body = [=[{request.body.decode()}]=]", *headers]))
    round_count, seconds = (1, 1) if context.quick else (3, 2)
    samplers = {name: partial(_run_wrk, server, script_path, seconds) for name, server in servers.items()}
    return await measure_interleaved(samplers, round_count)


async def _run_wrk(server, script_path, seconds):
    command = "wrk", "-t1", "-c32", f"-d{seconds}s", "--timeout=30s", "-s", script_path, server.url
    start = server.read_cpu_seconds()
    output = await asyncio.to_thread(subprocess.check_output, command, text=True)
    cpu_seconds = server.read_cpu_seconds() - start
    assert "Non-2xx" not in output and "Socket errors" not in output, output
    return cpu_seconds / int(re.search(r"(\d+) requests in", output)[1]) * 1e6
