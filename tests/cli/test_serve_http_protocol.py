import asyncio
import contextlib

import pytest
from starlette.responses import PlainTextResponse

from mcpguard.cli.serve.http_protocol import HTTPProtocol

KEEP_ALIVE_TIMEOUT = 1
REQUEST = b"GET / HTTP/1.1\r\nhost: a\r\n\r\n"
SLOW_REQUEST = b"GET /slow HTTP/1.1\r\nhost: a\r\n\r\n"
PARTIAL_HEAD = b"GET / HTTP/1.1\r\nhost: "


async def respond_with_path(scope, receive, send):
    if scope["path"] == "/slow":
        await asyncio.sleep(1.5 * KEEP_ALIVE_TIMEOUT)
    await PlainTextResponse(f"path={scope['path']}\n")(scope, receive, send)


@pytest.fixture
async def connection(live_server):
    await live_server.serve(respond_with_path, lifespan="off", http=HTTPProtocol, timeout_keep_alive=KEEP_ALIVE_TIMEOUT)
    reader, writer = await asyncio.open_connection("127.0.0.1", live_server.port)
    with contextlib.closing(writer):
        yield reader, writer


@pytest.mark.parametrize(
    ("data", "expected_response_count"),
    [(b"", 0), (PARTIAL_HEAD, 0), (REQUEST, 1), (SLOW_REQUEST, 1), (REQUEST + SLOW_REQUEST + REQUEST, 3)],
    ids=["no request", "partial head", "request", "slow response", "pipelined requests"],
)
async def test_connection_without_running_request_is_closed_after_timeout(connection, data, expected_response_count):
    reader, writer = connection
    writer.write(data)
    assert (await asyncio.wait_for(reader.read(), 30)).count(b"path=") == expected_response_count


async def test_reused_connection_times_out_only_between_requests(connection):
    reader, writer = connection
    for request in REQUEST, SLOW_REQUEST:
        writer.write(request)
        await reader.readuntil(b"path=")
    writer.write(PARTIAL_HEAD)
    assert await asyncio.wait_for(reader.read(), 30) == b"/slow\n"
