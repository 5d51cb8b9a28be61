"""A large result is streamed unless a middleware must inspect all of it."""

import json

import pytest
from starlette.responses import StreamingResponse

from tests.support.asgi import RecordedResponse, encode_event, send_rpc

CALL = "tools/call", {"name": "export"}
READ = "resources/read", {"uri": "data://export"}
TEXT = "." * 5 * 2**20

pytestmark = pytest.mark.parametrize("media_type", ["application/json", "text/event-stream"])


@pytest.fixture
def fetch_large_result(app, issuer, media_type):
    """Send a request whose `result` arrives in chunks. The response has `is_streamed`.

    `on_last_chunk` is awaited just before the app sends the last chunk.
    """

    async def fetch_large_result(guard, request, result, *, token=None, on_last_chunk=None):
        message, response = {"result": result, "jsonrpc": "2.0", "id": 1}, RecordedResponse()
        body = json.dumps(message).encode() if media_type == "application/json" else encode_event(message)

        async def generate_chunks():
            *chunks, last_chunk = (body[start : start + 65536] for start in range(0, len(body), 65536))
            for chunk in chunks:
                yield chunk
            response.is_streamed = len(response.body) == len(body) - len(last_chunk)
            if on_last_chunk:
                await on_last_chunk()
            yield last_chunk

        app.handler = lambda call: StreamingResponse(generate_chunks(), media_type=media_type)
        return await send_rpc(guard, *request, token=token or issuer.create_token(), reply=response)

    return fetch_large_result


@pytest.mark.parametrize(
    "settings", [{}, {"unmatched": "allow", "rules": [{"resources": ["data://secret"], "deny": True}]}]
)
async def test_large_tool_result_is_streamed(new_guard, fetch_large_result, settings):
    response = await fetch_large_result(new_guard(**settings), CALL, {"text": TEXT})
    assert (response.is_streamed, response.result == {"text": TEXT}) == (True, True)


async def test_write_is_recorded_before_streamed_result_completes(guard, app, issuer, fetch_large_result):
    token, statuses = issuer.create_token(), []

    async def read_resource():
        app.handler = lambda call: {"ttlMs": 60_000}
        statuses.append((await send_rpc(guard, *READ, token=token)).headers["cache-status"])

    await read_resource()
    await read_resource()
    response = await fetch_large_result(guard, CALL, {"text": TEXT}, token=token, on_last_chunk=read_resource)
    assert response.is_streamed
    assert ["; hit" in status for status in statuses] == [False, True, False]


async def test_result_too_large_to_cache_is_streamed(new_guard, fetch_large_result, caplog):
    result = {"text": TEXT, "ttlMs": 60_000}
    response = await fetch_large_result(new_guard(cache={"max_size": "16MB"}), READ, result)
    assert (response.is_streamed, response.result == result) == (True, True)
    assert "Increase the cache setting `max_size`" in caplog.text


async def test_large_result_within_cache_limit_is_stored(new_guard, issuer, fetch_large_result):
    guard, token = new_guard(cache={"max_size": "64MB"}), issuer.create_token()
    await fetch_large_result(guard, READ, {"text": TEXT, "ttlMs": 60_000}, token=token)
    assert "; hit" in (await send_rpc(guard, *READ, token=token)).headers["cache-status"]


async def test_request_state_after_large_input_request_is_sealed(guard, fetch_large_result):
    result = {"inputRequests": {"image": TEXT}, "requestState": "state", "resultType": "input_required"}
    assert (await fetch_large_result(guard, CALL, result)).result["requestState"] != "state"


async def test_large_list_is_filtered(new_guard, fetch_large_result):
    guard = new_guard(unmatched="allow", rules=[{"tools": ["secret"], "deny": True}], cache={"max_size": "8MB"})
    result = {"tools": [{"name": "export", "description": TEXT}, {"name": "secret"}]}
    response = await fetch_large_result(guard, ("tools/list",), result)
    assert [tool["name"] for tool in response.result["tools"]] == ["export"]
