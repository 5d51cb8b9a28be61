"""Targets for the readers of stdio messages and of the upstream's HTTP responses."""

import asyncio
import contextlib
from types import SimpleNamespace

import h11
import msgspec

from mcpguard.cli.connect.messages import decode_message
from mcpguard.proxy.connection import Connection
from mcpguard.proxy.stdio.messages import encode_line, parse_line, replace_member
from mcpguard.wire.errors import RequestError
from mcpguard.wire.raw_json import decode_raw_object
from mcpguard.wire.requests import parse_request
from tests.fuzz.reference import load_json


def check_stdio_requests(data):
    """A client's message reaches the server as exactly one line with the same meaning."""
    try:
        request = parse_request(data)
    except RequestError:
        return
    line = encode_line(decode_raw_object(request))
    assert len(line.decode().splitlines()) == 1
    assert load_json(line) == load_json(request.body)


def check_stdio_responses(data):
    """A server's line is rejected, or is forwarded as JSON that can be parsed again. Valid messages are accepted."""
    if (message := parse_line(data)) is None:
        with contextlib.suppress(ValueError, RecursionError):
            match load_json(data, object_pairs_hook=tuple):
                case (("jsonrpc", "2.0"), ("id", 1), ("result", _)):
                    raise AssertionError("a valid response was rejected")
        return
    assert parse_line(message.encode()).encode() == message.encode()
    message.get_error_code()
    if message.get_param("_meta", "progressToken") is not None:
        message.params = replace_member(message.params, ("_meta", "progressToken"), "replaced")
        assert parse_line(message.encode()).get_param("_meta", "progressToken") == "replaced"
    if message.result:
        replace_member(message.result, ("_meta", "a"), 1)


def check_connect_messages(data):
    """A message is forwarded as one line with the same meaning."""
    if (message := decode_message(data)) is not None:
        line = msgspec.json.encode(message)
        assert b"\n" not in line
        assert load_json(line) == load_json(data)


def check_upstream_responses(data):
    """The response does not depend on how it is split into packets, and h11 finds the same status and body."""

    async def read_response(size):
        connection = Connection()
        connection.connection_made(SimpleNamespace(is_closing=lambda: False, abort=lambda: None))
        response = connection.start_request(b"", b"")
        for start in range(0, len(data), size):
            if connection.is_open:
                connection.data_received(data[start : start + size])
        is_reusable = response.is_persistent and connection.is_open
        connection.connection_lost(None)
        return (response.status, response.take_body(), response.headers, is_reusable) if response.is_complete else None

    async def read_responses():
        return [await read_response(size) for size in (len(data) + 1, 1, 7)]

    response, *split_responses = asyncio.run(read_responses())
    assert split_responses == [response, response]
    if response is None:
        return
    status, body, headers, is_reusable = response
    assert not any(byte in name + value for name, value in headers for byte in b"\r\n\0")
    with contextlib.suppress(h11.RemoteProtocolError):
        expected_status, expected_body, trailing_data = parse_with_h11(data)
        assert (status, body) == (expected_status, expected_body)
        assert not (is_reusable and trailing_data.strip(b"\r\n"))


def parse_with_h11(data):
    """Return the status and the body of the response in `data`, and the bytes that follow it."""
    connection = h11.Connection(h11.CLIENT)
    connection.send(h11.Request(method="GET", target="/", headers=[("host", "localhost")]))
    connection.receive_data(data)
    connection.receive_data(b"")
    status, body = None, b""
    while not isinstance(event := connection.next_event(), h11.EndOfMessage):
        status, body = getattr(event, "status_code", status), body + getattr(event, "data", b"")
    return status, body, connection.trailing_data[0]


_MESSAGES = [
    b'{"jsonrpc":"2.0","id":1,"result":{"_meta":{"b":1.10},"a":["\\ud83d\\ude00",1e400]}}',
    b'{"jsonrpc":"2.0",\r\n"id":"a","method":"a","params":{"_meta":{"progressToken":1},\n"a":"\xe2\x80\xa8"}}',
    b'{"jsonrpc":"2.0","id":null,"error":{"code":-32600,"message":"a"}}',
]

CORPUS = {
    check_stdio_requests: _MESSAGES,
    check_stdio_responses: [
        *_MESSAGES,
        b'{"jsonrpc":"","id":1,"result":{}}',
        b'{"jsonrpc":"2.0","id":1,"result":{"a":"\\uDE00"}}',
    ],
    check_connect_messages: _MESSAGES,
    check_upstream_responses: [
        b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: 2\r\n\r\n{}",
        b"HTTP/1.1 100 Continue\r\nA: b\r\n\r\nHTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
        b"2;a=b\r\nab\r\n0\r\nTrailer: a\r\n\r\n",
        b"HTTP/1.0 200 OK\r\nConnection: close\r\n\r\nabc",
        b"HTTP/1.1 204 No Content\r\n\r\nHTTP/1.1 304 Not Modified\r\nContent-Length: 1\r\n\r\n",
    ],
}
