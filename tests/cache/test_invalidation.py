"""Cache invalidation by notifications and by `Guard.invalidate`."""

import pytest
from pydantic import AnyUrl

from tests.support.asgi import build_event_stream, build_message, build_notification, encode_event, send_http, send_rpc

LIST_METHODS = ["server/discover", "tools/list", "prompts/list", "resources/list", "resources/templates/list"]
DEEP_URI = "deep:" + "/a" * 40
READ_URIS = [DEEP_URI, "file:///dir/a?v=1", "FILE:///dir/%61", "file:///dir/", "file:///dir/b"]


@pytest.fixture
async def find_misses(guard, app, issuer):
    """Fill the cache, and return a function that lists the entries invalidated since its previous call."""
    token = issuer.create_token()

    async def find_misses():
        app.handler = lambda call: {"ttlMs": 60_000}
        responses = {method: await send_rpc(guard, method, token=token) for method in LIST_METHODS}
        responses |= {uri: await send_rpc(guard, "resources/read", {"uri": uri}, token=token) for uri in READ_URIS}
        return [name for name, response in responses.items() if "hit" not in response.headers["cache-status"]]

    await find_misses()
    return find_misses


@pytest.mark.parametrize("stream", ["listen", "call", "legacy"])
@pytest.mark.parametrize(
    ("notification", "expected_misses"),
    [
        (build_notification("notifications/tools/list_changed"), ["tools/list"]),
        (build_notification("notifications/prompts/list_changed"), ["prompts/list"]),
        (build_notification("notifications/resources/list_changed"), ["resources/list", "resources/templates/list"]),
        (build_notification("notifications/resources/updated", uri="file:///dir/a"), READ_URIS[1:4]),
        (build_notification("notifications/resources/updated", uri=DEEP_URI), [DEEP_URI]),
        (build_notification("notifications/resources/updated", uri=7), []),
        (build_notification("notifications/progress"), []),
    ],
)
async def test_notification_invalidates_before_client_receives_it(
    guard, app, issuer, find_misses, stream, notification, expected_misses
):
    observed_misses = []

    async def observed_guard(scope, receive, send):
        async def record_misses_and_send(message):
            if b"notifications/" in message.get("body", b""):
                observed_misses.append(await find_misses())
            await send(message)

        await guard(scope, receive, record_misses_and_send)

    event = encode_event(notification)
    app.handler = lambda call: build_event_stream([event[:30], event[30:]])
    if stream == "legacy":
        response = await send_http(observed_guard, "GET", token=issuer.create_token(sub="bob"))
    else:
        body, headers = (
            build_message("subscriptions/listen") if stream == "listen" else build_message("tools/call", {"name": "a"})
        )
        response = await send_http(observed_guard, body=body, headers=headers, token=issuer.create_token(sub="bob"))
    assert observed_misses == [expected_misses]
    assert response.body == event


async def test_notification_in_response_to_miss_invalidates(guard, app, issuer, find_misses):
    app.handler = lambda call: build_event_stream(
        [encode_event(build_notification("notifications/prompts/list_changed"))]
    )
    await send_rpc(guard, "tools/list", token=issuer.create_token())
    assert await find_misses() == ["prompts/list"]


async def test_listen_request_has_accept_encoding_removed(guard, app, issuer):
    await send_rpc(guard, "subscriptions/listen", token=issuer.create_token(), headers={"accept-encoding": "gzip"})
    assert "accept-encoding" not in app.calls[0].headers


async def test_notification_posted_by_client_does_not_invalidate(guard, issuer, find_misses):
    await send_rpc(guard, "notifications/tools/list_changed", id=None, token=issuer.create_token())
    assert await find_misses() == []


@pytest.mark.parametrize(
    ("arguments", "expected_misses"),
    [
        ({}, LIST_METHODS + READ_URIS),
        ({"method": "tools/list"}, ["tools/list"]),
        ({"method": "resources/read"}, READ_URIS),
        ({"uri": "file:///dir/b"}, READ_URIS[3:]),
        ({"uri": AnyUrl("file:///dir/b")}, READ_URIS[3:]),
    ],
)
async def test_guard_invalidate_removes_matching_entries(guard, find_misses, arguments, expected_misses):
    await guard.invalidate(**arguments)
    assert await find_misses() == expected_misses


@pytest.mark.parametrize("arguments", [{"method": "tools"}, {"method": "tools/list", "uri": "file:///a"}])
async def test_guard_invalidate_with_invalid_arguments_raises(guard, arguments):
    with pytest.raises(ValueError, match="tools"):
        await guard.invalidate(**arguments)
