"""Finding the ID of a request that was rejected before its body was read.

MCP forbids a null ID, and the Python SDK discards the message of an error that has no ID.
"""

import asyncio

from starlette.types import Receive, Scope

from ..wire.errors import RequestError
from ..wire.headers import index_headers
from ..wire.requests import RequestId, recover_request_id
from .body import ClientDisconnected, read_body

MAX_BODY = 4096
TIMEOUT = 1


async def read_request_id(scope: Scope, receive: Receive) -> RequestId | None:
    """Return the ID in the unread body, if it has at most `MAX_BODY` bytes and arrives within `TIMEOUT` seconds."""
    headers = index_headers(scope["headers"])
    # Reading would make the server ask a client that sent `Expect: 100-continue` for its body.
    if scope.get("method") != "POST" or b"content-length" not in headers or b"expect" in headers:
        return None
    try:
        async with asyncio.timeout(TIMEOUT):
            return recover_request_id(await read_body(receive, headers, MAX_BODY))
    except TimeoutError, RequestError, ClientDisconnected:
        return None
