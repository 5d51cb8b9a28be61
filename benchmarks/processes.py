"""Servers in child processes on loopback, and their resource usage. This requires Linux's /proc."""

import asyncio
import contextlib
import json
import mmap
import os
import socket
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

PROJECT_ROOT = Path(__file__).parents[1]

_STARTUP_TIMEOUT = 60


@dataclass(frozen=True)
class Server:
    """A running server. Its resource usage includes its child processes."""

    pid: int
    port: int

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}/mcp"

    def read_cpu_seconds(self):
        return self._sum_stat_fields(14, 15) / os.sysconf("SC_CLK_TCK")  # utime and stime

    def read_resident_bytes(self):
        return self._sum_stat_fields(24) * mmap.PAGESIZE  # rss

    def _sum_stat_fields(self, *field_numbers):
        """Sum fields of /proc/PID/stat, numbered as in proc(5), over the process tree."""
        total, pids = 0, [self.pid]
        while pids:
            directory = Path(f"/proc/{pids.pop()}")
            fields = (directory / "stat").read_text().rpartition(")")[2].split()  # Starts at field 3.
            total += sum(int(fields[number - 3]) for number in field_numbers)
            for children_file in directory.glob("task/*/children"):
                pids += children_file.read_text().split()
        return total


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.asynccontextmanager
async def run_server(*command, port, environment=frozendict()):
    """Run `command` for the duration of the block, and yield a `Server` once it accepts connections on `port`."""
    process = await asyncio.create_subprocess_exec(
        *command, cwd=PROJECT_ROOT, env={**os.environ, **environment}, stdout=subprocess.DEVNULL
    )
    try:
        async with asyncio.timeout(_STARTUP_TIMEOUT):
            while not _is_listening(port):
                if process.returncode is not None:
                    raise RuntimeError(f"{command} exited with status {process.returncode} before opening port {port}")
                await asyncio.sleep(0.05)
        yield Server(process.pid, port)
    finally:
        if process.returncode is None:
            process.terminate()
        await process.wait()


def run_app_server(factory, *, environment=frozendict(), **keywords):
    """Serve `factory(**keywords)` with uvicorn. `factory` is a module-level function, and `keywords` are JSON."""
    port = find_free_port()
    arguments = str(port), f"{factory.__module__}:{factory.__name__}", json.dumps(keywords)
    return run_server(sys.executable, "-m", "benchmarks.app_server", *arguments, port=port, environment=environment)


def _is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0
