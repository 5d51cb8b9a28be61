"""Oversized and malformed responses. A list must be inspected, but a cacheable result need not be."""

import json

import pytest
from starlette.responses import StreamingResponse

from tests.support.asgi import RecordedResponse, build_event_stream, encode_event, send_rpc
from tests.support.servers import wait_until

MESSAGE = {"jsonrpc": "2.0", "id": 1, "result": {"tools": [{"name": "hidden"}], "ttlMs": 60_000, "text": "x" * 2000}}
BODIES = {"application/json": json.dumps(MESSAGE).encode(), "text/event-stream": encode_event(MESSAGE)}


@pytest.fixture
def guard(new_guard):
    return new_guard(rules=[{"tools": ["hidden"], "deny": True}], unmatched="allow")


@pytest.fixture
def small_limit(monkeypatch):
    monkeypatch.setattr("mcpguard.asgi.body_processors.MAX_MESSAGE_SIZE", 1000)


@pytest.mark.parametrize("media_type", BODIES)
async def test_oversized_result_is_streamed_uninspected(guard, app, issuer, small_limit, media_type):
    reply, body = RecordedResponse(), BODIES[media_type]

    async def generate_chunks():
        yield body[:600]
        yield body[600:1200]
        await wait_until(lambda: reply.body, timeout=2)
        yield body[1200:]

    app.handler = lambda call: StreamingResponse(generate_chunks(), media_type=media_type)
    await send_rpc(guard, "server/discover", token=issuer.create_token(), reply=reply)
    assert (reply.body, reply.complete) == (body, True)


@pytest.mark.parametrize(("media_type", "status"), [("application/json", 502), ("text/event-stream", 200)])
async def test_oversized_list_is_blocked(guard, app, issuer, small_limit, media_type, status):
    app.handler = lambda call: StreamingResponse(
        [BODIES[media_type][:1200], BODIES[media_type][1200:]], media_type=media_type
    )
    reply = await send_rpc(guard, "tools/list", token=issuer.create_token())
    assert (reply.status, reply.complete) == (status, True)
    assert b"hidden" not in reply.body


async def test_incomplete_last_event_is_filtered(guard, app, issuer):
    app.handler = lambda call: build_event_stream([encode_event(MESSAGE).rstrip()])
    assert (await send_rpc(guard, "tools/list", token=issuer.create_token())).result["tools"] == []


@pytest.mark.parametrize("media_type", BODIES)
async def test_list_with_lone_surrogate_is_filtered(guard, app, issuer, media_type):
    tools = [{"name": "hidden"}, {"name": "visible", "description": "\ude00 \\ud83d \U0001f600 \ud83d"}]
    message = MESSAGE | {"result": {"tools": tools}}
    body = json.dumps(message).encode() if media_type == "application/json" else encode_event(message)
    app.handler = lambda call: StreamingResponse([body], media_type=media_type)
    reply = await send_rpc(guard, "tools/list", token=issuer.create_token())
    assert reply.result["tools"] == [{"name": "visible", "description": "\ufffd \\ud83d \U0001f600 \ufffd"}]


async def test_unfiltered_result_with_lone_surrogate_is_unchanged(guard, app, issuer):
    body = json.dumps(MESSAGE | {"result": {"ttlMs": 60_000, "instructions": "\ud83d"}}).encode()
    app.handler = lambda call: StreamingResponse([body], media_type="application/json")
    assert [(await send_rpc(guard, "server/discover", token=issuer.create_token())).body for _ in range(2)] == [
        body,
        body,
    ]
