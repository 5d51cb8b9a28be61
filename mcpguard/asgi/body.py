"""Bounded reading and replay of a request body."""

import asyncio

from starlette.types import Message, Receive

from ..wire.errors import ContentTooLarge, Reason, RequestTimeout
from ..wire.headers import Headers

BODY_TIMEOUT = 30
"""Default maximum time, in seconds, between the first and the last chunk of a body."""

_MAX_LENGTH_DIGITS = 18


class ClientDisconnected(Exception):
    """The client closed the connection before the request was complete."""


async def read_body(receive: Receive, headers: Headers, max_size: int, timeout: float | None = None) -> bytes:
    """Read the complete request body.

    Args:
        receive: The request's ASGI `receive` callable.
        headers: The request headers. A `Content-Length` over `max_size` is rejected before anything is read.
        max_size: Maximum body size, in bytes.
        timeout: Replaces `BODY_TIMEOUT`. It starts at the first chunk: until then no memory is held.

    Raises:
        ContentTooLarge: The body is larger than `max_size`.
        RequestTimeout: The body did not arrive in time.
        ClientDisconnected: The client closed the connection.
    """
    content_length = headers.get(b"content-length", b"")
    if content_length.isdigit() and int(content_length[:_MAX_LENGTH_DIGITS]) > max_size:
        raise _build_size_error(max_size)
    message = await receive()
    body: bytes = message.get("body", b"")
    if message.get("more_body"):
        buffer, timeout = bytearray(body), timeout or BODY_TIMEOUT
        try:
            async with asyncio.timeout(timeout):
                while message.get("more_body") and len(buffer) <= max_size:
                    message = await receive()
                    buffer += message.get("body", b"")
        except TimeoutError:
            raise RequestTimeout(Reason.BODY_TOO_SLOW, f"The body did not arrive within {timeout} seconds.") from None
        body = bytes(buffer)
    if message["type"] != "http.request":
        raise ClientDisconnected
    if len(body) > max_size:
        raise _build_size_error(max_size)
    return body


def prepend_message(message: Message, receive: Receive) -> Receive:
    """Return a `receive` callable that returns `message` first, and then the messages of `receive`."""
    unread = [message]

    async def receive_with_replay() -> Message:
        return unread.pop() if unread else await receive()

    return receive_with_replay


def _build_size_error(max_size: int) -> ContentTooLarge:
    return ContentTooLarge(Reason.BODY_TOO_LARGE, f"The body is over {max_size} bytes.")
