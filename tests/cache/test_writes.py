"""A user reads their own writes on every replica, also while the cache is coming into use."""

import asyncio

import pytest
import redis

from tests.support.asgi import send_rpc
from tests.support.servers import wait_until

READ = "resources/read", {"uri": "note://today"}


@pytest.fixture(params=["default", "sqlite", "redis"])
def store_settings(request, tmp_path):
    if request.param == "redis":
        return {"store": request.getfixturevalue("redis_server").url}
    return {"store": f"sqlite:///{tmp_path}/store.db"} if request.param == "sqlite" else {}


@pytest.fixture
def long_generation_lag(monkeypatch):
    """Let a replica rely on what it has read from Redis for the whole test."""
    for module in "mcpguard.stores.redis.invalidation", "mcpguard.cache.writes":
        monkeypatch.setattr(f"{module}.MAX_GENERATION_LAG", 600)


@pytest.fixture
def token(app, issuer):
    """A token for `app`, whose tool sets the text of its only resource."""
    app.text = "old"

    def handle_call(call):
        if call.method == "tools/call":
            app.text = call.params["arguments"]["text"]
            return {"content": []}
        return {"text": app.text, "ttlMs": 60_000}

    app.handler = handle_call
    return issuer.create_token()


async def write_text(guard, token, text):
    await send_rpc(guard, "tools/call", {"name": "write", "arguments": {"text": text}}, token=token)


async def read_text(guard, token):
    return (await send_rpc(guard, *READ, token=token)).result["text"]


@pytest.mark.usefixtures("long_generation_lag")
@pytest.mark.parametrize("first_request", ["write", "lookup"])
async def test_write_on_replica_that_saw_unused_cache_is_visible(new_guard, store_settings, app, token, first_request):
    reader, writer = new_guard(**store_settings), new_guard(**store_settings)
    if first_request == "write":
        await write_text(writer, token, "old")
    else:
        app.headers = {"vary": "*"}  # The result is looked up, but not stored.
        await read_text(writer, token)
        app.headers = {}
    assert [await read_text(reader, token), await read_text(reader, token)] == ["old", "old"]
    await write_text(writer, token, "new")
    assert await read_text(reader, token) == "new"


async def test_write_during_first_cacheable_request_is_visible(new_guard, store_settings, app, token):
    reader, writer = new_guard(**store_settings), new_guard(**store_settings)
    handle_call, is_written = app.handler, asyncio.Event()

    async def respond_after_write(call):
        result = handle_call(call)
        if call.method != "tools/call":
            await is_written.wait()
        return result

    app.handler = respond_after_write
    first_read = asyncio.create_task(read_text(reader, token))
    await wait_until(lambda: app.calls)
    await write_text(writer, token, "new")
    is_written.set()
    assert [await first_read, await read_text(reader, token)] == ["old", "new"]


async def test_results_are_cached_after_writes_to_unused_cache(new_guard, store_settings, token):
    guard = new_guard(**store_settings)
    await write_text(guard, token, "new")
    await read_text(guard, token)
    await asyncio.sleep(0.15)
    await read_text(guard, token)
    assert "; hit" in (await send_rpc(guard, *READ, token=token)).headers["cache-status"]


@pytest.mark.usefixtures("long_generation_lag")
async def test_write_to_unused_cache_is_not_published_to_redis(new_guard, redis_server, token):
    guard = new_guard(store=redis_server.url)
    await write_text(guard, token, "first")
    with redis.Redis(host="127.0.0.1", port=redis_server.port) as database:
        [key] = database.keys("*changes")
        tags = database.zrange(key, 0, -1, withscores=True)
        await write_text(guard, token, "second")
        assert database.zrange(key, 0, -1, withscores=True) == tags
