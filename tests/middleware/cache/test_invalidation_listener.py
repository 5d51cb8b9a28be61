"""The invalidation listener: the guard's own subscription to the app's change notifications."""

import asyncio
import contextlib
import contextvars
import time

import pytest
from mcp.server import MCPServer
from mcp.server.caching import CacheHint
from mcp.server.subscriptions import InMemorySubscriptionBus, ToolsListChanged
from mcp.server.transport_security import TransportSecuritySettings
from starlette.applications import Starlette
from starlette.responses import Response

from mcpguard import Guard
from mcpguard.asgi.lifespan import run_lifespan
from mcpguard.proxy import Proxy
from tests.support.asgi import RecordingApp, build_event_stream, build_notification, encode_event, send_rpc
from tests.support.issuer import RESOURCE
from tests.support.servers import wait_until

LISTEN = "subscriptions/listen"
ACKNOWLEDGED = "notifications/subscriptions/acknowledged"


@pytest.fixture
def app():
    """An app that acknowledges any subscription and streams the messages in `app.queue`. None ends the stream."""

    async def stream_events(call):
        app.queue = queue = asyncio.Queue()
        app.open_streams += 1
        try:
            yield encode_event(build_notification(ACKNOWLEDGED, **call.params))
            while message := await queue.get():
                yield encode_event(message)
        finally:
            app.open_streams -= 1

    app = RecordingApp(lambda call: app.listen(call) if call.method == LISTEN else {"ttlMs": app.ttl_ms})
    app.listen, app.ttl_ms, app.open_streams = lambda call: build_event_stream(stream_events(call)), 60_000, 0
    return app


@pytest.fixture
def new_running_guard(app, issuer):
    async def app_with_lifespan(scope, receive, send):
        await (Starlette() if scope["type"] == "lifespan" else app)(scope, receive, send)

    @contextlib.asynccontextmanager
    async def run_guard(**settings):
        guard = Guard(app_with_lifespan, resource=RESOURCE, issuer=issuer.url, **settings)
        async with run_lifespan(guard):
            yield guard

    return run_guard


@pytest.fixture
def is_hit(issuer):
    token = issuer.create_token()

    async def is_hit(guard, uri=None, **options):
        method, params = ("resources/read", {"uri": uri}) if uri else ("tools/list", None)
        response = await send_rpc(guard, method, params, token=token, **options)
        assert response.status == 200
        return "; hit" in response.headers["cache-status"]

    return is_hit


async def wait_until_miss(is_hit, *arguments, **options):
    async with asyncio.timeout(10):
        while await is_hit(*arguments, **options):  # noqa: ASYNC110
            await asyncio.sleep(0.01)


def get_listen_calls(app):
    return [call for call in app.calls if call.method == LISTEN]


def create_sdk_server(**options):
    bus, hints = InMemorySubscriptionBus(), dict.fromkeys(("tools/list", "resources/read"), CacheHint(ttl_ms=60_000))
    server = MCPServer("test", cache_hints=hints, subscriptions=bus)
    server.resource("notes://{name}", name="note")(lambda name: name)
    security = TransportSecuritySettings(allowed_hosts=["mcp.example.com", "127.0.0.1:*"])
    return server.streamable_http_app(transport_security=security, **options), bus


@pytest.mark.parametrize("deployment", ["plain", "json", "mounted", "upstream"])
async def test_sdk_server_change_invalidates_without_client_subscription(issuer, is_hit, live_server, deployment):
    app, bus = create_sdk_server(json_response=deployment == "json")
    if deployment == "upstream":
        app = Proxy(f"{(await live_server.serve(app)).url}/mcp")
    guard, request_options = Guard(app, resource=RESOURCE, issuer=issuer.url), {}
    if deployment == "mounted":
        guard.mount(api := Starlette(), "/orders")
        guard, request_options = api, {"path": "/orders/mcp"}
    async with run_lifespan(guard):
        assert [await is_hit(guard, **request_options) for _ in range(2)] == [False, True]
        await bus.publish(ToolsListChanged())
        await wait_until_miss(is_hit, guard, **request_options)


async def test_replica_without_list_requests_publishes_invalidations(issuer, is_hit, redis_server):
    (list_app, _), (read_app, read_bus) = create_sdk_server(), create_sdk_server()
    settings = {"resource": RESOURCE, "issuer": issuer.url, "store": redis_server.url}
    list_guard, read_guard = Guard(list_app, **settings), Guard(read_app, **settings)
    async with run_lifespan(read_guard), run_lifespan(list_guard):
        await is_hit(read_guard, "notes://a")
        while not await is_hit(list_guard):
            pass
        await read_bus.publish(ToolsListChanged())
        await wait_until_miss(is_hit, list_guard)


async def test_subscription_has_no_client_data_and_ends_with_lifespan(app, new_running_guard, is_hit):
    client_variable = contextvars.ContextVar("client_variable", default=None)
    client_variable.set("client-data")
    listen, contexts = app.listen, []
    app.listen = lambda call: contexts.append(client_variable.get()) or listen(call)
    async with new_running_guard() as guard:
        await is_hit(guard, "notes://client-data")
        headers = {"cookie": "client-data", "host": "client-data.example"}
        await asyncio.gather(*(is_hit(guard, headers=headers) for _ in range(5)))
        await is_hit(guard, "notes://client-data/too")
        calls = get_listen_calls(app)
        assert contexts == [None] * len(calls)
        for call in calls:
            assert (call.principal, call.headers["host"]) == (None, "mcp.example.com")
            assert "authorization" not in call.headers
            assert "client-data" not in str(call.headers)
        assert app.open_streams == 2  # One for the lists, and one for the resources.
    assert app.open_streams == 0
    await is_hit(guard)
    assert get_listen_calls(app) == calls


async def test_reconnection_invalidates_cached_lists(app, new_running_guard, is_hit):
    async with new_running_guard() as guard:
        assert [await is_hit(guard), await is_hit(guard)] == [False, True]
        app.queue.put_nowait(None)
        await wait_until_miss(is_hit, guard)
        await wait_until(lambda: app.open_streams == 1)
        await is_hit(guard)
        assert await is_hit(guard)
        app.queue.put_nowait(build_notification("notifications/tools/list_changed"))
        await wait_until_miss(is_hit, guard)


@pytest.mark.parametrize(
    "handler",
    [
        lambda call: Response(status_code=400),
        lambda call: {"resultType": "complete"},
        lambda call: 1 / 0,
        lambda call: asyncio.Event().wait(),
        lambda call: build_event_stream([encode_event(build_notification(ACKNOWLEDGED, notifications={}))]),
    ],
    ids=["rejects", "returns result", "raises", "hangs", "acknowledges no notifications"],
)
async def test_app_without_subscription_support_is_cached_and_not_retried(app, new_running_guard, is_hit, handler):
    app.listen = handler
    async with new_running_guard() as guard:
        assert [await is_hit(guard) for _ in range(5)] == [False] + [True] * 4
        assert len(get_listen_calls(app)) == 1


async def test_late_acknowledgement_invalidates_cached_lists(app, new_running_guard, is_hit):
    listen, acknowledge = app.listen, asyncio.Event()

    async def acknowledge_late(call):
        await acknowledge.wait()
        return listen(call)

    app.listen = acknowledge_late
    async with new_running_guard() as guard:
        assert [await is_hit(guard), await is_hit(guard)] == [False, True]
        acknowledge.set()
        await wait_until_miss(is_hit, guard)


async def test_rejected_subscription_is_retried_after_backoff(app, new_running_guard, is_hit, monkeypatch):
    monkeypatch.setattr("mcpguard.middleware.cache.subscription.MAX_RETRY_DELAY", 0.01)
    listen, app.listen = app.listen, lambda call: Response(status_code=503)
    async with new_running_guard() as guard:
        await is_hit(guard)
        app.listen = listen
        await asyncio.sleep(0.05)
        assert len(get_listen_calls(app)) == 1
        await is_hit(guard)
        assert app.open_streams == 1


async def test_subscription_opens_only_for_cacheable_list(app, new_running_guard, is_hit):
    async with new_running_guard(store="memory") as guard:
        app.ttl_ms = 0
        await is_hit(guard)
        assert not get_listen_calls(app)
        app.ttl_ms = 60_000
        await is_hit(guard)
        assert app.open_streams == 1


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("path", ["/admin", "/admin/mcp", "/mcp/../admin", "/mcp/admin", "/"])
async def test_subscription_path_is_not_controlled_by_client(app, new_running_guard, is_hit, tmp_path, is_shared, path):
    async with new_running_guard(store=f"sqlite:///{tmp_path}/store.db" if is_shared else None) as guard:
        await is_hit(guard, path=path)
        await is_hit(guard)
        assert [call.scope["path"] for call in get_listen_calls(app)] == ["/mcp"]


async def test_subscription_after_reload_uses_new_endpoint(app, new_running_guard, is_hit):
    async with new_running_guard() as guard:
        await guard.reload(guard.policy.replace(endpoint="/inner"))
        await is_hit(guard, path="/inner")
        assert [call.scope["path"] for call in get_listen_calls(app)] == ["/inner"]


async def test_subscription_closed_immediately_is_retried_with_backoff(app, new_running_guard, is_hit):
    app.listen = lambda call: build_event_stream([encode_event(build_notification(ACKNOWLEDGED, **call.params))])
    async with new_running_guard() as guard:
        await is_hit(guard)
        started_at = time.monotonic()
        await asyncio.sleep(0.5)
        assert len(get_listen_calls(app)) <= 2 + (time.monotonic() - started_at) / 0.1
