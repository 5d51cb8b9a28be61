"""The receivers of a browser login's authorization response: a loopback HTTP server, and standard input."""

import asyncio
import os
import select
import sys
from contextlib import suppress
from http import HTTPStatus

from ...oauth.authorization_code import MAX_QUERY_SIZE, PendingRequest, parse_callback_query, validate_state
from ...oauth.errors import InvalidResponse
from ...pages import get_page_headers, render_message_page

MAX_CONNECTIONS = 64
STDIN_POLL_INTERVAL = 0.1


class RedirectReceiver:
    """Resolve `query` with the first query string that has the `state` of `request`.

    The browser that sent it waits for `send_page`. Other requests get a 404 response, because any local program or
    web page can send them.
    """

    def __init__(self, request: PendingRequest) -> None:
        self.query: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._request = request
        self._connections: list[asyncio.StreamWriter] = []
        self._waiting_connections: list[asyncio.StreamWriter] = []
        self._page: tuple[int, str] | None = None

    async def handle_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._connections.append(writer)
        if len(self._connections) > MAX_CONNECTIONS:
            self._connections[-MAX_CONNECTIONS - 1].close()
        try:
            request_line = (await reader.readuntil(b"\r\n\r\n")).partition(b"\r\n")[0].decode("latin-1")
        except OSError, EOFError, asyncio.LimitOverrunError:
            writer.close()
            return
        finally:
            self._connections.remove(writer)
        if not self._accept_query(request_line.partition("?")[2].partition(" ")[0]):
            _send_response(writer, 404, _render_unknown_request_page())
        elif self._page:
            _send_response(writer, *self._page)
        else:  # A double click sends several requests, and the browser shows the response to the last one.
            self._waiting_connections.append(writer)
            if len(self._waiting_connections) > MAX_CONNECTIONS:
                self._waiting_connections.pop(0).close()

    def send_page(self, status: int, html: str) -> None:
        """Respond to every request that has the right `state`, now and later."""
        self._page = status, html
        while self._waiting_connections:
            _send_response(self._waiting_connections.pop(), status, html)

    def close_connections(self) -> None:
        for writer in (*self._connections, *self._waiting_connections):
            writer.close()

    async def read_pasted_urls(self) -> None:
        """Read lines from standard input until one is the callback URL, or until the input ends."""
        while not self.query.done() and (line := await _read_stdin_line()) is not None:
            if line and not self._accept_query(line.partition("?")[2].partition("#")[0]):
                print("That is not the redirect URL of this login. Paste the whole URL:", file=sys.stderr, flush=True)

    def _accept_query(self, query: str) -> bool:
        try:
            validate_state(self._request.state, parse_callback_query(query))
        except InvalidResponse:
            return False
        if not self.query.done():
            self.query.set_result(query)
        return True


def _render_unknown_request_page() -> str:
    return render_message_page(
        "This is not the current login",
        "The program is waiting for another login than the one in this tab.",
        outcome="error",
        next_step="Close this tab, and open the URL that the program showed last.",
    )


def _send_response(writer: asyncio.StreamWriter, status: int, html: str) -> None:
    body = html.encode(errors="replace")
    headers = {**get_page_headers(), "connection": "close", "content-length": str(len(body))}
    header_lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    writer.write(f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\n{header_lines}\r\n".encode() + body)
    writer.close()


async def _read_stdin_line() -> str | None:
    """Return the next line of standard input, stripped, or None if the input has ended or cannot be polled."""
    # Poll and read single bytes: a blocked thread or a buffer would consume input that is meant for a later prompt.
    line = bytearray()
    with suppress(OSError, ValueError, AttributeError):
        descriptor = sys.stdin.fileno()
        while len(line) < 2 * MAX_QUERY_SIZE:
            if not select.select([descriptor], [], [], 0)[0]:
                await asyncio.sleep(STDIN_POLL_INTERVAL)
            elif (byte := os.read(descriptor, 1)) not in (b"\n", b""):
                line += byte
            elif byte or line:
                await asyncio.sleep(0)  # Endless input must not block the event loop.
                return line.decode(errors="replace").strip()
            else:
                break
    return None
