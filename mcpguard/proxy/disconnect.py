"""Detection of a client that disconnects while its request is being forwarded."""

import asyncio
import contextvars
from collections.abc import Callable
from typing import ClassVar

from starlette.types import Receive

WATCH_DELAY = 0.05
"""Minimum seconds before a request is watched. Most requests finish sooner, and then need no task."""


class DisconnectWatcher:
    """Call `on_disconnect` if the client disconnects before `cancel` is called."""

    def __init__(self, receive: Receive, on_disconnect: Callable[[], object]) -> None:
        self._receive = receive
        self._on_disconnect = on_disconnect
        self._task: asyncio.Task[None] | None = None
        self._peers = _Batch.get_open_batch().watchers
        self._peers.add(self)

    def start(self) -> None:
        self._task = asyncio.create_task(self._report_disconnect())

    def cancel(self) -> None:
        self._peers.discard(self)
        if self._task is not None:
            self._task.cancel()
            self._task = None  # A cancelled task's traceback refers to the request, and would form a cycle.

    async def _report_disconnect(self) -> None:
        await wait_for_disconnect(self._receive)
        self._on_disconnect()


class _Batch:
    """The watchers that were created within `WATCH_DELAY` seconds. They share their timers."""

    _latest: ClassVar[_Batch | None] = None

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.watchers: set[DisconnectWatcher] = set()
        self._loop = loop
        self._is_open = True
        loop.call_later(WATCH_DELAY, self._close, context=contextvars.Context())

    @classmethod
    def get_open_batch(cls) -> _Batch:
        batch, loop = cls._latest, asyncio.get_running_loop()
        if batch is None or not batch._is_open or batch._loop is not loop:
            batch = cls._latest = cls(loop)
        return batch

    def _close(self) -> None:
        self._is_open = False
        if self.watchers:
            self._loop.call_later(WATCH_DELAY, self._start_watchers)

    def _start_watchers(self) -> None:
        for watcher in self.watchers:
            watcher.start()


async def wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
