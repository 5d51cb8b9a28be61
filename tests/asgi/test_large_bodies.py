import asyncio

import pytest

from tests.support.asgi import send_rpc
from tests.support.servers import wait_until

CALL = "tools/call", {"name": "read"}
TEXT = "." * 2 * 2**20


@pytest.fixture
def inspecting_guard(new_guard, app, monkeypatch):
    """A guard that inspects each result for the audit record, and may buffer only one result at a time."""
    monkeypatch.setattr("mcpguard.asgi.large_bodies.MAX_TOTAL_SIZE", 3 * 2**20)
    app.handler = lambda call: {"content": [], "text": TEXT}
    return new_guard(audit=True)


@pytest.mark.parametrize("streams", [False, True])
async def test_large_responses_over_total_limit_all_complete(inspecting_guard, app, issuer, streams):
    app.streams = streams
    responses = await asyncio.gather(
        *(send_rpc(inspecting_guard, *CALL, token=issuer.create_token(sub=user)) for user in "aabc")
    )
    assert [response.complete and response.result["text"] == TEXT for response in responses] == [True] * 4


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("user", ["alice", "bob"])
async def test_stalled_reader_is_aborted_when_memory_is_needed(
    inspecting_guard, app, issuer, monkeypatch, streams, user
):
    monkeypatch.setattr("mcpguard.asgi.large_bodies.SLOW_READER_TIMEOUT", 0)
    app.streams, sizes = streams, []

    async def stalled_client(scope, receive, send):
        async def accept_one_chunk(message):
            if body := message.get("body"):
                sizes.append(len(body))
                await asyncio.Future()

        await inspecting_guard(scope, receive, accept_one_chunk)

    stalled_task = asyncio.create_task(send_rpc(stalled_client, *CALL, token=issuer.create_token(sub="alice")))
    await wait_until(lambda: sizes)
    assert not stalled_task.done()

    assert (await send_rpc(inspecting_guard, *CALL, token=issuer.create_token(sub=user))).result["text"] == TEXT
    await stalled_task
    assert sizes == [256 * 1024]


@pytest.mark.parametrize("streams", [False, True])
async def test_stalled_readers_do_not_delay_another_user(inspecting_guard, app, issuer, monkeypatch, streams):
    monkeypatch.setattr("mcpguard.asgi.large_bodies.MAX_TOTAL_SIZE", 9 * 2**20)
    monkeypatch.setattr("mcpguard.asgi.large_bodies.SLOW_READER_TIMEOUT", 600)
    app.streams, token = streams, issuer.create_token(sub="alice")

    async def stalled_client(scope, receive, send):
        async def stall_at_body(message):
            if message.get("body"):
                await asyncio.Future()

        await inspecting_guard(scope, receive, stall_at_body)

    stalled_tasks = [asyncio.create_task(send_rpc(stalled_client, *CALL, token=token)) for _ in range(10)]
    await wait_until(lambda: len(app.calls) == 10)
    async with asyncio.timeout(30):
        assert (await send_rpc(inspecting_guard, *CALL, token=issuer.create_token(sub="bob"))).result["text"] == TEXT
    assert not any(task.done() for task in stalled_tasks)
    for task in stalled_tasks:
        task.cancel()
    await asyncio.wait(stalled_tasks)
