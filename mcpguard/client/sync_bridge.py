"""Run coroutines from synchronous code.

One background event loop serves the whole process, because a pooled connection works only in the loop that opened it.
"""

import asyncio
import os
import threading
from collections.abc import Awaitable
from contextlib import suppress

_THREAD_NAME = "mcpguard"

_loops: dict[tuple[int, threading.Thread | None], asyncio.AbstractEventLoop] = {}


def run_blocking[T](awaitable: Awaitable[T]) -> T:
    """Run `awaitable` in the background event loop and return its result.

    If a signal handler raises an exception, such as `KeyboardInterrupt`, cancel `awaitable` and wait for it to
    finish, so that the result of a token refresh is not lost.
    """
    loop, tasks = _get_background_loop(), []

    async def run_task() -> T:
        tasks.append(asyncio.current_task())
        return await awaitable

    async def cancel_task() -> None:
        await asyncio.gather(*(task for task in tasks if task and task.cancel()), return_exceptions=True)

    try:
        return asyncio.run_coroutine_threadsafe(run_task(), loop).result()
    except BaseException:
        if not any(task and task.done() for task in tasks):
            asyncio.run_coroutine_threadsafe(cancel_task(), loop).result()
        raise


def _get_background_loop() -> asyncio.AbstractEventLoop:
    # The key includes the process id, because a forked child does not inherit its parent's threads. A call from a
    # background thread blocks that thread's loop, so it gets a loop of its own.
    thread = threading.current_thread()
    key = os.getpid(), thread if thread.name == _THREAD_NAME else None
    if key not in _loops:
        loop = asyncio.new_event_loop()
        if _loops.setdefault(key, loop) is loop:
            threading.Thread(target=_run_loop, args=[loop], name=_THREAD_NAME, daemon=True).start()
        else:  # Another thread registered a loop first.
            loop.close()
    return _loops[key]


def _run_loop(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        # When a task raises either exception, asyncio passes it to the task's awaiter and also stops the loop.
        with suppress(KeyboardInterrupt, SystemExit):
            loop.run_forever()
