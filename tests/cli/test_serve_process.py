"""The memory and the output of a `mcpguard serve` process."""

import os
import platform
import subprocess
import sys

import httpx2
import pytest

from tests.support.ports import reserve_port
from tests.support.servers import wait_until

MEASURE_RETAINED_BYTES = """
import mmap, pathlib
from mcpguard.cli.serve.allocator import configure_allocator

def read_resident_bytes():
    return int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

configure_allocator()
initial_size = read_resident_bytes()
for size in 30_000_000, 25_000_000:
    body = b"." * size
    del body
print(read_resident_bytes() - initial_size)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="requires glibc")
def test_configure_allocator_releases_freed_large_bodies():
    env = {name: value for name, value in os.environ.items() if not name.startswith(("MALLOC_", "GLIBC_"))}
    assert int(subprocess.check_output([sys.executable, "-c", MEASURE_RETAINED_BYTES], env=env)) < 10_000_000


async def test_serve_with_audit_and_unread_output_keeps_responding(policy_file):
    port, request_count = reserve_port(), 500
    arguments = "--port", str(port), "--policy", policy_file("audit = true"), "tests.support.asgi:RecordingApp"
    command = [sys.executable, "-m", "mcpguard", "serve", "--factory", *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "pipesize": 4096}
    with subprocess.Popen(command, **pipes) as process:  # noqa: ASYNC220
        try:
            async with httpx2.AsyncClient(verify=False, timeout=60, base_url=f"http://127.0.0.1:{port}") as http:
                await wait_until(lambda: b"running on" in process.stdout.readline() or process.poll(), 60)
                statuses = {(await http.post("/mcp")).status_code for _ in range(request_count)}
            assert statuses == {401}
            record_count = 0
            while record_count < request_count:
                line = process.stdout.readline()
                assert line
                record_count += line.count(b'{"v":')
        finally:
            process.kill()
