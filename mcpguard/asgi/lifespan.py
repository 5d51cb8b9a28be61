"""Extending an app's ASGI lifespan, and running the lifespan of a mounted app."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

type Lifespan = Callable[[Any], contextlib.AbstractAsyncContextManager[Any]]


async def forward_lifespan(
    app: ASGIApp, scope: Scope, receive: Receive, send: Send, *, on_shutdown: Callable[[], Awaitable[None]]
) -> None:
    """Forward the lifespan to `app`. `on_shutdown` runs after the app's shutdown, before the server is notified."""

    async def send_after_cleanup(message: Message) -> None:
        if message["type"].startswith("lifespan.shutdown"):
            await on_shutdown()
        await send(message)

    await app(scope, receive, send_after_cleanup)


def combine_lifespans(host_lifespan: Lifespan, app: ASGIApp) -> Lifespan:
    """Return a Starlette lifespan that runs the lifespan of the mounted `app` inside `host_lifespan`."""

    @contextlib.asynccontextmanager
    async def run_both(host: Any) -> AsyncIterator[dict[str, Any] | None]:
        async with host_lifespan(host) as host_state, run_lifespan(app) as app_state:
            yield {**app_state, **(host_state or {})} or None

    return run_both


@contextlib.asynccontextmanager
async def run_lifespan(app: ASGIApp) -> AsyncIterator[dict[str, Any]]:
    """Start `app`, yield its lifespan state, and shut it down.

    Raises:
        RuntimeError: The app reported that its startup or shutdown failed.
    """
    state: dict[str, Any] = {}
    events, replies = asyncio.Queue[Message](), asyncio.Queue[Message]()

    async def call_app() -> None:
        try:
            await app({"type": "lifespan", "asgi": {"version": "3.0"}, "state": state}, events.get, replies.put)
        finally:
            # ASGI allows an app without lifespan support to return or raise instead of replying.
            replies.put_nowait({"type": "lifespan.ended"})

    async def send_event(name: str) -> None:
        events.put_nowait({"type": f"lifespan.{name}"})
        reply = await replies.get()
        if reply["type"].endswith(".failed"):
            raise RuntimeError(f"The guarded app's {name} failed: {reply.get('message', '')}")

    task = asyncio.create_task(call_app())
    try:
        await send_event("startup")
        try:
            yield state
        finally:
            if not task.done():
                await send_event("shutdown")
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
