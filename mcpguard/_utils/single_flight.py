"""Deduplication of concurrent calls."""

import asyncio
import contextvars
from collections.abc import Callable, Coroutine
from typing import Any


class SingleFlight[K, V]:
    """Run at most one task per key, and share its result between concurrent callers.

    A task runs in an empty `contextvars` context, so that it inherits no request state. It keeps running if the
    caller that started it is cancelled.
    """

    def __init__(self) -> None:
        self._tasks: dict[K, asyncio.Task[V]] = {}

    def __contains__(self, key: K) -> bool:
        return key in self._tasks and not self._tasks[key].done()

    def __len__(self) -> int:
        return len(self._tasks)

    def start_task(self, key: K, function: Callable[[], Coroutine[Any, Any, V]]) -> asyncio.Task[V]:
        """Return the running task for `key`, or start one that awaits `function()`."""
        if key not in self:
            task = self._tasks[key] = asyncio.create_task(function(), context=contextvars.Context())
            task.add_done_callback(lambda _: self._remove_task(key, task))
        return self._tasks[key]

    async def get_result(self, key: K, function: Callable[[], Coroutine[Any, Any, V]]) -> V:
        """Call `start_task` and wait for the task. Cancelling the wait does not cancel the task."""
        return await asyncio.shield(self.start_task(key, function))

    def _remove_task(self, key: K, task: asyncio.Task[V]) -> None:
        if self._tasks.get(key) is task:
            del self._tasks[key]
