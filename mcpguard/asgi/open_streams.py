"""The registry of open streams, which re-authorizes them periodically and after each change of access."""

import asyncio
import contextvars
import logging
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass

from ..oauth.principal import Principal
from ..policy import Policy
from ..wire.errors import Reason, RequestError, ServiceUnavailable
from .context import RequestContext

logger = logging.getLogger("mcpguard")

REAUTHORIZATION_INTERVAL = 25.0
"""Seconds between two authorizations of an open stream."""
AUTHORIZATION_TIMEOUT = 5.0
"""Seconds after which a stream whose authorization has not completed is closed."""
MAX_CONCURRENT_AUTHORIZATIONS = 32

type AuthorizeStream = Callable[[OpenStream], Awaitable[None]]
"""Raises `RequestError` if the stream must be closed."""


@dataclass(slots=True, eq=False)
class OpenStream:
    """An SSE response that does not end by itself."""

    context: RequestContext
    policy: Policy
    """The policy that the stream was opened under. Its response filters still apply that policy's rules."""
    authorize: AuthorizeStream
    close: Callable[[RequestError], None]
    has_resource_subscriptions: bool


class StreamRegistry:
    """The open streams of one guard. One task re-authorizes all of them, and runs only while there are any."""

    def __init__(self) -> None:
        self.generation = 0
        """Incremented whenever access may have changed. Read it before authenticating a stream's request."""
        self._streams: set[OpenStream] = set()
        self._current_authorize: AuthorizeStream | None = None
        self._timer_task: asyncio.Task[None] | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    def add_stream(self, stream: OpenStream, generation: int) -> None:
        """Register `stream`, whose request was authenticated when `self.generation` was `generation`."""
        self._streams.add(stream)
        if self._timer_task is None or self._timer_task.done():
            self._timer_task = asyncio.create_task(self._run_timer(), context=contextvars.Context())
        if generation != self.generation:
            self._start_authorization([stream])

    def remove_stream(self, stream: OpenStream) -> None:
        """Unregister `stream`, if it is registered."""
        self._streams.discard(stream)
        if not self._streams and self._timer_task is not None:
            self._timer_task.cancel()
            self._timer_task = None

    async def reauthorize_streams(self, authorize: AuthorizeStream) -> None:
        """Use `authorize` for every stream from now on, and wait up to `AUTHORIZATION_TIMEOUT` for its decisions."""
        self._current_authorize = authorize
        self.generation += 1
        if self._streams:
            await asyncio.wait([self._start_authorization([*self._streams])], timeout=AUTHORIZATION_TIMEOUT)

    def close_streams(self, find_error: Callable[[Principal], RequestError | None]) -> None:
        """Close each stream for whose principal `find_error` returns an error."""
        self.generation += 1
        for stream in self._streams:
            if (principal := stream.context.principal) and (error := find_error(principal)):
                stream.close(error)

    async def _run_timer(self) -> None:
        while True:
            await asyncio.sleep(REAUTHORIZATION_INTERVAL)
            if self._tasks:
                await asyncio.wait(self._tasks)  # Passes must not accumulate behind a slow verifier.
            self._start_authorization([*self._streams])

    def _start_authorization(self, streams: list[OpenStream]) -> asyncio.Task[None]:
        task = asyncio.create_task(self._authorize_streams(streams), context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _authorize_streams(self, streams: list[OpenStream]) -> None:
        remaining = iter(streams)
        async with asyncio.TaskGroup() as task_group:
            for _ in range(min(len(streams), MAX_CONCURRENT_AUTHORIZATIONS)):
                task_group.create_task(self._authorize_each(remaining))

    async def _authorize_each(self, streams: Iterator[OpenStream]) -> None:
        for stream in streams:
            if stream not in self._streams:
                continue
            try:
                async with asyncio.timeout(AUTHORIZATION_TIMEOUT):
                    await (self._current_authorize or stream.authorize)(stream)
            except RequestError as error:
                stream.close(error)
            except Exception as error:
                logger.error("Cannot re-authorize an open stream: %s", type(error).__name__)
                stream.close(ServiceUnavailable(Reason.VERIFIER_FAILED, "The token could not be verified again."))
            await asyncio.sleep(0)  # A cached verification does not yield to the event loop.
