"""A fixture that opens idle streams through a guard."""

import asyncio

import pytest

from tests.support.asgi import RecordedResponse, build_event_stream, send_http, send_rpc
from tests.support.servers import wait_until


async def generate_idle_stream():
    yield b": open\n\n"
    await asyncio.Event().wait()


@pytest.fixture
async def open_stream(app):
    """`await open_stream(guard, token, notifications)` returns the `RecordedResponse` of a subscription.

    If `notifications` is None, the stream is a legacy GET stream.
    """
    tasks = []

    async def start_stream(guard, token, notifications, **options):
        previous_handler, app.handler = app.handler, lambda call: build_event_stream(generate_idle_stream())
        options |= {"token": token, "reply": RecordedResponse()}
        if notifications is None:
            request = send_http(guard, "GET", **options)
        else:
            request = send_rpc(guard, "subscriptions/listen", {"notifications": notifications}, **options)
        tasks.append(asyncio.create_task(request))
        await wait_until(lambda: options["reply"].status)
        app.handler = previous_handler
        assert options["reply"].status == 200
        return options["reply"]

    yield start_stream
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
