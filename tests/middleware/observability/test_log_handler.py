import logging
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import anyio
import httpx2

from mcpguard.middleware.observability import NonBlockingHandler, log_handler
from tests.support.ports import reserve_port
from tests.support.servers import wait_until


def test_handler_with_paused_reader_drops_and_counts_newest_records(monkeypatch, caplog):
    monkeypatch.setattr(log_handler, "MAX_QUEUE_SIZE", 100_000)
    monkeypatch.setattr(log_handler, "FLUSH_TIMEOUT", 30)
    read_descriptor, write_descriptor = os.pipe()
    with os.fdopen(read_descriptor) as reader, ThreadPoolExecutor() as executor:
        with os.fdopen(write_descriptor, "w") as writer:
            handler = NonBlockingHandler(writer)
            for number in range(5000):
                handler.handle(logging.makeLogRecord({"msg": f"{number:0500}"}))
            assert "Dropping log records" in caplog.text

            reading = executor.submit(reader.readlines)
            handler.flush()
        numbers = [int(line) for line in reading.result()]
    dropped_count = sum(map(int, re.findall(r"Dropped (\d+) log records", caplog.text)))
    assert numbers == sorted(set(numbers)) and numbers[0] == 0
    assert 0 < dropped_count == 5000 - len(numbers)


async def test_serve_with_unread_output_serves_requests_and_exits(policy_file):
    port = reserve_port()
    options = "--policy", policy_file("audit = true"), "--port", str(port), "--drain", "0"
    command = sys.executable, "-m", "mcpguard", "serve", "tests.cli.served_app:app", *options
    async with await anyio.open_process(command) as process, httpx2.AsyncClient(verify=False, timeout=20) as http:
        try:
            while b"running on" not in await process.stderr.receive():
                pass
            for _ in range(500):  # Each request writes about 1,000 bytes to stdout and 200 to stderr.
                headers = {"authorization": "Basic a", "user-agent": "a" * 300}
                assert (await http.post(f"http://127.0.0.1:{port}/{'a' * 300}", headers=headers)).status_code == 401
            process.terminate()
            await wait_until(lambda: process.returncode is not None, timeout=30)
        finally:
            if process.returncode is None:
                process.kill()
