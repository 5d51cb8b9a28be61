"""Deferring socket writes to the end of the event loop's iteration."""

import asyncio
from typing import Any

MAX_BATCH_SIZE = 64 * 1024
"""Bytes at which a batch is written at once, so that the transport's flow control still takes effect."""


class BatchingTransport:
    """A transport whose writes in one iteration of `loop` become one system call.

    A response's head and body then share a packet. Under load, the handlers of all ready requests also run in a row,
    without the context switches that a write causes, so their code stays in the CPU's caches.
    """

    def __init__(self, transport: asyncio.Transport, loop: asyncio.AbstractEventLoop) -> None:
        self.transport = transport
        self.is_closing = transport.is_closing
        self._loop = loop
        self._batch: list[bytes] = []
        self._batch_size = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self.transport, name)

    def write(self, data: bytes) -> None:
        if not data:
            return
        if not self._batch:
            self._loop.call_soon(self.flush)
        self._batch.append(data)
        self._batch_size += len(data)
        if self._batch_size > MAX_BATCH_SIZE:
            self.flush()

    def flush(self) -> None:
        batch, self._batch, self._batch_size = self._batch, [], 0
        if batch and not self.is_closing():
            self.transport.writelines(batch)

    def close(self) -> None:
        self.flush()
        self.transport.close()
