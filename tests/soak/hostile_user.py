"""A simulated user whose requests are expensive for the replicas."""

import asyncio
import collections
import contextlib
import itertools
import time

from tests.soak.deployment import LISTED_RESOURCE_COUNT, encode_request, post_request
from tests.soak.users import MEAN_THINK_TIME

HEADER_SIZE = 60_000_000
MAX_IDLE_CONNECTIONS = 10
"""The number of idle subscriptions, and that of stalled readers."""
IDLE_CONNECTION_LIFETIME = 30
CACHE_FILL_ROUNDS = 40
"""Requests of each kind after which the resident memory of one replica has stopped growing."""


class HostileUser:
    """Sends inputs that are expensive to parse, validate, filter or store, while `is_active` is set.

    The connections that stay open all go to `replica_port`, so that their memory adds up in one process.
    """

    def __init__(self, http, resource, replica_port, token, report, rng):
        self.is_active = asyncio.Event()
        self.has_sent_all_inputs = asyncio.Event()
        self._report, self._rng = report, rng
        self._replica_port, self._token = replica_port, token
        self._subscriptions, self._stalled_readers = collections.deque(), collections.deque()
        # A replica buffers a list, because it must filter it, and streams a tool result.
        downloads = encode_request("resources/list", cursor="download"), encode_request("tools/call", name="download")
        self._downloads = itertools.cycle(downloads)
        padding = [["." * 400]] * 10_000
        self._large_subscription = encode_request("subscriptions/listen", notifications={}, padding=padding)
        self._post_request = lambda request: post_request(http, resource, token, request)
        self._large_integers = _encode_call("deduplicate", [10**30 + index for index in range(5000)])
        body, headers = _encode_call("deduplicate", "placeholder")
        self._nested_arrays = body.replace(b'"placeholder"', b"[" + b"[[]]," * (2**22 // 5 - 200) + b"[]]"), headers

    async def run(self):
        try:
            await self._send_inputs()
        finally:
            self._close_idle_connections()

    async def fill_caches(self, replica_count):
        """Fill each replica's bounded caches and start its worker process, so that later growth indicates a leak."""
        for _ in range(CACHE_FILL_ROUNDS * replica_count):
            assert await self._list_resources() and await self._read_large_resource()
            assert await self._send_large_integers()

    def _close_idle_connections(self):
        for connections in self._subscriptions, self._stalled_readers:
            while connections:
                connections.pop()[1].transport.abort()

    async def _send_inputs(self):
        actions = [
            self._send_large_integers,
            self._send_short_strings,
            self._list_resources,
            self._send_nested_arrays,
            self._read_large_resource,
            self._send_large_header,
            self._keep_idle_subscriptions,
            self._keep_stalled_readers,
        ]
        while True:
            self._rng.shuffle(actions)
            for action in actions:
                if not self.is_active.is_set():
                    self._close_idle_connections()
                    await self.is_active.wait()
                name = action.__name__.lstrip("_")
                self._report.check_condition(await action(), f"unexpected response in {name}")
                self._report.counts[f"hostile inputs: {name}"] += 1
                await asyncio.sleep(MEAN_THINK_TIME)
            self.has_sent_all_inputs.set()

    async def _send_large_integers(self):
        return (await self._post_request(self._large_integers)).messages[-1].get("result") == {"content": []}

    async def _send_short_strings(self):
        response = await self._post_request(_encode_call("greet", ["Zoë Li"] * 99))
        return response.messages[-1].get("result") == {"content": []}

    async def _list_resources(self):
        response = await self._post_request(encode_request("resources/list"))
        return response.status == 200 and len(response.result["resources"]) == LISTED_RESOURCE_COUNT

    async def _send_nested_arrays(self):
        return (await self._post_request(self._nested_arrays)).status == 413

    async def _read_large_resource(self):
        request = encode_request("resources/read", uri=f"large://{self._rng.randrange(60)}")
        return (await self._post_request(request)).status == 200

    async def _send_large_header(self):
        """Return True if the replica closes the connection before it has received the whole header."""
        _, writer = await asyncio.open_connection("127.0.0.1", self._replica_port)
        with contextlib.closing(writer):
            writer.write(b"POST /mcp HTTP/1.1\r\nx-padding: ")
            try:
                for _ in range(HEADER_SIZE // 100_000):
                    writer.write(b"." * 100_000)
                    await writer.drain()
            except ConnectionError:
                return True
        return False

    async def _keep_idle_subscriptions(self):
        reader = await self._add_idle_connection(self._subscriptions, self._large_subscription)
        return reader is None or (await reader.readline()).startswith(b"HTTP/1.1 200 ")

    async def _keep_stalled_readers(self):
        """Request a large response and never read it. `Upstream.download_count` shows that the request arrived."""
        await self._add_idle_connection(self._stalled_readers, next(self._downloads))
        return True

    async def _add_idle_connection(self, connections, request):
        """Send `request` on a new connection and return its reader, or return None if `connections` is full."""
        if connections and connections[0][0] < time.monotonic() - IDLE_CONNECTION_LIFETIME:
            connections.popleft()[1].transport.abort()
        if len(connections) >= MAX_IDLE_CONNECTIONS:
            return None
        reader, writer = await asyncio.open_connection("127.0.0.1", self._replica_port)
        connections.append((time.monotonic(), writer))
        body, headers = request
        headers = headers | {"host": "127.0.0.1", "authorization": f"Bearer {self._token}", "content-length": len(body)}
        header_lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        writer.writelines([f"POST /mcp HTTP/1.1\r\n{header_lines}\r\n".encode(), body])
        return reader


def _encode_call(name, value):
    return encode_request("tools/call", name=name, arguments={"a": value})
