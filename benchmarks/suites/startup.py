"""Import time, in new interpreters."""

import asyncio
import os
import subprocess
import sys
from functools import partial

from benchmarks.messages import RESOURCE
from benchmarks.processes import PROJECT_ROOT
from benchmarks.registry import Result, register_benchmark
from benchmarks.timing import measure_interleaved


@register_benchmark("startup.import", "Import mcpguard and create a `Guard`", target=0.25)
async def measure_import(context):
    bytecode_settings = {"PYTHONPYCACHEPREFIX": str(context.directory), "PYTHONDONTWRITEBYTECODE": ""}
    environment = os.environ | bytecode_settings

    async def time_statement(statement):
        program = f"import time; start = time.process_time(); {statement}; print(time.process_time() - start)"
        command = sys.executable, "-c", program
        output = await asyncio.to_thread(subprocess.check_output, command, cwd=PROJECT_ROOT, env=environment)
        return float(output) * 1000

    create_guard = f"import mcpguard; mcpguard.Guard(None, resource={RESOURCE!r}, issuer={context.issuer.url!r})"
    samplers = {
        "measured": partial(time_statement, create_guard),
        "baseline": partial(time_statement, "from mcp.server import MCPServer"),
    }
    await measure_interleaved(samplers, 1)  # Compiles the bytecode, which an installed package already has.
    times = await measure_interleaved(samplers, 1 if context.quick else 5)
    return Result(**times, baseline_name="importing the SDK's server", unit="ms")
