import asyncio
import gc
import json
import time
import tracemalloc

import pytest
from starlette.responses import StreamingResponse

from mcpguard import Guard, Principal
from mcpguard.asgi import open_streams
from tests.support.asgi import CAPABILITIES_KEY, build_event_stream, build_message, send_http, send_rpc
from tests.support.issuer import RESOURCE
from tests.support.servers import wait_until
from tests.support.streams import generate_idle_stream

CLIENT_INFO_KEY = "io.modelcontextprotocol/clientInfo"
TOOL_CHANGES = {"toolsListChanged": True}
NOTE_CHANGES = {"resourceSubscriptions": ["note://a"]}


class APIKeys:
    prefix = "key_"

    def __init__(self):
        self.scopes = {"key_alice": ["notes"], "key_bob": ["notes"]}
        self.call_count = 0
        self.is_responsive = asyncio.Event()
        self.is_responsive.set()

    async def verify(self, token):
        self.call_count += 1
        await self.is_responsive.wait()
        return Principal(issuer="keys", subject=token, scopes=self.scopes[token]) if token in self.scopes else None


@pytest.fixture
def api_keys(monkeypatch):
    monkeypatch.setattr(open_streams, "REAUTHORIZATION_INTERVAL", 0.01)
    return APIKeys()


def deny(**selector):
    return {"unmatched": "allow", "rules": [{"deny": True, **selector}]}


async def get_close_reason(stream):
    await wait_until(lambda: stream.complete)
    return stream.error["data"]["reason"]


async def assert_open(stream):
    await asyncio.sleep(0.05)
    assert not stream.complete


async def test_stream_with_token_in_leeway_is_rejected(guard, app, issuer):
    token = issuer.create_token(exp=time.time() - 1)
    assert (await send_rpc(guard, "subscriptions/listen", token=token)).status_and_reason == (401, "token_expired")
    assert not app.calls
    assert (await send_rpc(guard, "ping", token=token)).status == 200


async def test_download_survives_token_expiry(new_guard, app, issuer, clock):
    async def generate_download():
        yield b"first "
        await asyncio.sleep(0.01)
        yield b"last"

    def handle_request(call):
        clock.shift(7200)
        return StreamingResponse(generate_download())

    app.handler = handle_request
    reply = await send_http(new_guard(token_paths=["/files/*"]), "GET", "/files/a", token=issuer.create_token())
    assert reply.body == b"first last"


async def test_app_timeout_error_is_not_treated_as_expiry(guard, app, issuer):
    async def raise_timeout():
        yield b": ping\n\n"
        raise TimeoutError

    app.handler = lambda call: build_event_stream(raise_timeout())
    with pytest.raises(TimeoutError):
        await send_rpc(guard, "subscriptions/listen", token=issuer.create_token())


@pytest.mark.parametrize(
    ("notifications", "settings", "reason"),
    [
        (TOOL_CHANGES, {"scopes": ["admin"]}, "insufficient_scope"),
        (TOOL_CHANGES, {"issuers": [{"url": "https://other.example.com"}]}, "unknown_issuer"),
        (TOOL_CHANGES, deny(methods=["subscriptions/listen"]), "denied"),
        (NOTE_CHANGES, deny(resources=["note://a"]), "access_changed"),
        (NOTE_CHANGES, deny(resources=["note://a/private"]), "access_changed"),
    ],
)
async def test_reload_that_denies_subscription_closes_it(guard, issuer, open_stream, notifications, settings, reason):
    stream = await open_stream(guard, issuer.create_token(), notifications)
    await guard.reload(guard.policy.replace(**settings))
    assert await get_close_reason(stream) == reason


@pytest.mark.parametrize("notifications", [TOOL_CHANGES, NOTE_CHANGES])
async def test_reload_of_unrelated_rule_keeps_subscription(guard, issuer, open_stream, notifications):
    stream = await open_stream(guard, issuer.create_token(), notifications)
    await guard.reload(guard.policy.replace(**deny(tools=["delete"])))
    await assert_open(stream)
    await guard.reload(guard.policy.replace(scopes=["admin"]))
    assert await get_close_reason(stream) == "insufficient_scope"


async def test_reload_closes_legacy_stream_only_if_rules_change(guard, issuer, open_stream):
    stream = await open_stream(guard, issuer.create_token(), None)
    await guard.reload(guard.policy.replace(scopes=["mcp"]))
    await assert_open(stream)
    await guard.reload(guard.policy.replace(**deny(tools=["delete"])))
    await wait_until(lambda: stream.complete)
    assert stream.messages == []


async def test_reload_without_anonymous_rule_closes_anonymous_stream(new_guard, open_stream):
    guard = new_guard(unmatched="allow", rules=[{"tools": ["status"], "anonymous": True}])
    stream = await open_stream(guard, None, TOOL_CHANGES)
    await guard.reload(guard.policy.replace(rules=[]))
    assert await get_close_reason(stream) == "missing_token"


async def test_reload_during_authentication_closes_stream(new_guard, open_stream):
    api_keys = APIKeys()
    guard = new_guard(verifiers=[api_keys])
    api_keys.is_responsive.clear()
    opening = asyncio.create_task(open_stream(guard, "key_alice", TOOL_CHANGES))
    await wait_until(lambda: api_keys.call_count)
    await guard.reload(guard.policy.replace(scopes=["admin"]))
    api_keys.is_responsive.set()
    assert await get_close_reason(await opening) == "insufficient_scope"


async def test_withdrawn_api_key_closes_only_its_stream(new_guard, api_keys, open_stream):
    guard = new_guard(verifiers=[api_keys])
    alice, bob = [await open_stream(guard, key, TOOL_CHANGES) for key in ("key_alice", "key_bob")]
    del api_keys.scopes["key_alice"]
    assert await get_close_reason(alice) == "token_rejected"
    await assert_open(bob)


async def test_reduced_api_key_scopes_close_resource_subscription(new_guard, api_keys, open_stream):
    guard = new_guard(verifiers=[api_keys], unmatched="allow", rules=[{"resources": ["note:*"], "scopes": ["notes"]}])
    stream = await open_stream(guard, "key_alice", NOTE_CHANGES)
    await assert_open(stream)
    api_keys.scopes["key_alice"] = []
    assert await get_close_reason(stream) == "access_changed"


async def test_unresponsive_verifier_closes_stream(new_guard, api_keys, open_stream, monkeypatch):
    monkeypatch.setattr(open_streams, "AUTHORIZATION_TIMEOUT", 0.01)
    stream = await open_stream(new_guard(verifiers=[api_keys]), "key_alice", TOOL_CHANGES)
    api_keys.is_responsive.clear()
    assert await get_close_reason(stream) == "verifier_failed"


async def test_idle_subscription_releases_its_body(issuer, with_secret, caplog):
    is_body_sent, is_open, token = asyncio.Event(), asyncio.Event(), issuer.create_token()

    async def serve_stream(scope, receive, send):
        await receive()
        await build_event_stream(generate_idle_stream())(scope, receive, send)

    async def receive_body():
        if is_body_sent.is_set():
            await asyncio.Event().wait()
        is_body_sent.set()
        padding = [["x" * 100]] * 5000
        meta = {CAPABILITIES_KEY: {"padding": padding}, CLIENT_INFO_KEY: {"name": "editor", "version": "1"}}
        body, _ = build_message("subscriptions/listen", {"notifications": NOTE_CHANGES, "padding": padding}, meta=meta)
        return {"type": "http.request", "body": body}

    async def send(message):
        is_open.set()

    guard = Guard(serve_stream, resource=RESOURCE, issuer=issuer.url, audit=True, **deny(resources=["note://b"]))
    await send_rpc(guard, "ping", token=token, headers={"content-type": None})  # Fetches the keys.
    tracemalloc.start()
    try:
        request = send_rpc(lambda scope, *_: guard(scope, receive_body, send), "subscriptions/listen", token=token)
        task = asyncio.create_task(request)
        await is_open.wait()
        gc.collect()
        retained_size, peak_size = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert retained_size < 500_000 < peak_size / 4

    await guard.reload(guard.policy.replace(**deny(resources=["note://a"])))
    await task
    assert json.loads(caplog.messages[-1])["agent"] == "editor/1"
