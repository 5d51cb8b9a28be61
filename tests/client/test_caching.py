"""`CachingTransport` with a plain httpx2 client."""

import asyncio
import gzip
import json
import tracemalloc

import httpx2
import pytest
from starlette.responses import JSONResponse, Response

from mcpguard import PolicyError
from mcpguard.client import CachingTransport
from mcpguard.middleware import Cache
from tests.support.asgi import RecordingApp, build_event_stream, build_message, build_notification, encode_event
from tests.support.ports import reserve_port
from tests.support.servers import wait_until

URL = "https://one.example/mcp"
TOOLS_CHANGED = build_notification("notifications/tools/list_changed")


@pytest.fixture
def app():
    """An app whose results contain `serial`, the number of calls that it has received."""

    def handle_call(call):
        return app.overrides.get(call.method) or {"serial": len(app.calls), "ttlMs": 60_000, **app.members}

    app = RecordingApp(handle_call)
    app.overrides, app.members = {}, {}
    return app


@pytest.fixture
def create_client(app):
    def create(transport=None, **options):
        cache = CachingTransport(transport or httpx2.ASGITransport(app), **options)
        client = httpx2.AsyncClient(transport=cache)
        client.cache = cache
        return client

    return create


@pytest.fixture
def client(create_client):
    return create_client()


def build_request(client, method="tools/list", params=None, *, url=URL, headers=None, **options):
    body, default_headers = build_message(method, params, **options)
    default_headers = {name: value for name, value in default_headers.items() if value} | {
        "content-type": "application/json"
    }
    return client.build_request("POST", url, content=body, headers=default_headers | (headers or {}))


async def post_message(client, *arguments, **options):
    return await client.send(build_request(client, *arguments, **options))


async def fetch_serial(client, *arguments, **options):
    text = (await post_message(client, *arguments, **options)).text
    return json.loads(text.rpartition("data: ")[2])["result"]["serial"]


def build_error_response(code, status=200):
    return JSONResponse({"jsonrpc": "2.0", "id": 1, "error": {"code": code, "message": "No."}}, status)


@pytest.mark.parametrize("streams", [False, True])
async def test_cache_hit_has_request_id_and_remaining_ttl(app, client, clock, streams):
    app.streams = streams
    await post_message(client)
    clock.shift(45)
    hit = await post_message(client, id="second")
    assert (hit.json()["id"], hit.headers["cache-status"]) == ("second", "mcpguard-client; hit")
    assert 14_000 < hit.json()["result"]["ttlMs"] <= 15_000
    clock.shift(15)
    assert await fetch_serial(client) == 2
    assert (client.cache.stats.hits, client.cache.stats.misses) == (1, 2)


@pytest.mark.parametrize("header", ["Authorization", "X-Api-Key", "Cookie", "Anything-Else"])
async def test_cache_credentials_in_any_header_partition_public_results(app, client, header):
    app.members = {"cacheScope": "public"}
    header_sets = [{header: "alice"}, {header: "bob"}, {}]
    assert [await fetch_serial(client, headers=headers) for headers in header_sets * 2] == [1, 2, 3] * 2


async def test_cache_different_urls_and_hosts_do_not_share_results(app, create_client):
    app.members = {"cacheScope": "public"}
    client = create_client(share_public=True)
    urls = [URL, f"{URL}?key=1", f"{URL}/2", "https://two.example/mcp", "https://one.example:8443/mcp"]
    assert [await fetch_serial(client, url=url) for url in urls * 2] == [1, 2, 3, 4, 5] * 2
    assert [await fetch_serial(client, headers={"host": host}) for host in ("virtual.example", "one.example:81")] == [
        6,
        7,
    ]


@pytest.mark.parametrize(("scope", "expected_serial"), [("public", 1), ("private", 2)])
async def test_cache_share_public_shares_only_public_results(app, create_client, scope, expected_serial):
    app.members = {"cacheScope": scope}
    client = create_client(share_public=True)
    assert [await fetch_serial(client, headers={"authorization": name}) for name in "ab"] == [1, expected_serial]


async def test_cache_partition_option_separates_results(create_client, tmp_path):
    for partition, expected in ("alice", 1), ("bob", 2), ("alice", 1):
        async with create_client(store=f"sqlite:///{tmp_path}/cache.db", partition=partition) as client:
            assert await fetch_serial(client) == expected


async def test_cache_http_and_https_do_not_share_results(client):
    assert [await fetch_serial(client, url=url) for url in (URL, URL.replace("https", "http"))] == [1, 2]


async def test_cache_with_secret_encrypts_database(app, create_client, tmp_path, monkeypatch):
    monkeypatch.setenv("MCPGUARD_SECRET", "s" * 32)
    app.members = {"text": "needle"}
    for _ in range(2):
        async with create_client(store=f"sqlite:///{tmp_path}/cache.db") as client:
            assert await fetch_serial(client) == 1
    assert b"needle" not in b"".join(file.read_bytes() for file in tmp_path.glob("cache.db*"))


async def test_cache_uncacheable_requests_and_responses_are_not_stored(app, client):
    for options in (
        {"method": "tools/call", "params": {"name": "add"}},
        {"method": "resources/read", "params": {"uri": "a://b", "requestState": "s"}},
        {"params": {"cursor": "x" * 70_000}},
        {"legacy": True, "headers": {"mcp-session-id": "unknown"}},
        {"headers": {"cache-control": "no-store"}},
    ):
        assert await fetch_serial(client, **options) != await fetch_serial(client, **options)
    assert (await client.post(URL, content=b"not json")).status_code == 200
    app.headers = {"cache-control": "no-store"}
    assert await fetch_serial(client) != await fetch_serial(client)


async def test_cache_result_with_error_status_is_not_stored(app, client):
    app.overrides["tools/list"] = JSONResponse({"jsonrpc": "2.0", "id": 1, "result": {"ttlMs": 60_000}}, 400)
    assert [(await post_message(client)).status_code for _ in range(2)] == [400, 400]


async def test_cache_vary_header_selects_variant(app, client):
    app.headers = {"vary": "User-Agent"}
    assert [await fetch_serial(client, headers={"user-agent": agent}) for agent in "abab"] == [1, 2, 1, 2]


async def test_cache_no_cache_replaces_entry_and_no_store_preserves_it(app, client):
    await post_message(client)
    assert [await fetch_serial(client, headers={"cache-control": "no-cache"}), await fetch_serial(client)] == [2, 2]
    with client.cache.bypassing():
        assert await fetch_serial(client) == 3
    assert app.calls[-1].headers["cache-control"] == "no-store"
    assert await fetch_serial(client) == 2


async def test_invalidate_by_uri_method_or_server_removes_matching_entries(client):
    async def fetch_serials():
        return [await fetch_serial(client), await fetch_serial(client, "resources/read", {"uri": "a://b"})]

    await fetch_serials()
    await client.cache.invalidate("https://two.example/mcp")
    await client.cache.invalidate(URL, uri="a://b")
    assert await fetch_serials() == [1, 3]
    await client.cache.invalidate(URL, "tools/list")
    assert await fetch_serials() == [4, 3]
    await client.cache.invalidate(URL)
    assert await fetch_serials() == [5, 6]
    with pytest.raises(ValueError, match="url must be the server's absolute URL"):
        await client.cache.invalidate("tools/list")


@pytest.mark.parametrize("status", [200, 400])
async def test_cache_invalid_cursor_invalidates_all_pages(app, client, status):
    pages = [None, {"cursor": "2"}]
    assert [await fetch_serial(client, params=page) for page in pages * 2] == [1, 2, 1, 2]
    app.overrides["tools/list"] = build_error_response(-32602, status)
    assert (await post_message(client, params={"cursor": "3"})).json()["error"]["code"] == -32602
    app.overrides.clear()
    assert [await fetch_serial(client, params=page) for page in pages] == [4, 5]


async def test_cache_tool_call_400_invalidates_tool_list(app, client):
    await post_message(client)
    app.overrides["tools/call"] = build_error_response(-32020, 400)
    await post_message(client, "tools/call", {"name": "add"})
    assert await fetch_serial(client) == 3


@pytest.mark.parametrize("method", ["subscriptions/listen", "tools/call", "prompts/list", None])
async def test_cache_notification_on_any_stream_invalidates_before_delivery(app, live_server, method):
    async def generate_events():
        yield encode_event(TOOLS_CHANGED)[:20]
        yield encode_event(TOOLS_CHANGED)[20:]
        await asyncio.Event().wait()

    await live_server.serve(app, lifespan="off")
    app.overrides[method] = build_event_stream(generate_events())
    async with httpx2.AsyncClient(transport=CachingTransport()) as client:
        await post_message(client, url=live_server.url)
        stream_request = (
            build_request(client, method, url=live_server.url)
            if method
            else client.build_request("GET", live_server.url)
        )
        stream, received = await client.send(stream_request, stream=True), b""
        async for chunk in stream.aiter_bytes():
            if (received := received + chunk) == encode_event(TOOLS_CHANGED):
                break
        assert await fetch_serial(client, url=live_server.url) == 3
        await stream.aclose()


async def test_cache_collapsed_requests_survive_leader_cancellation(app, client):
    gate, handler = asyncio.Event(), app.handler

    async def handle_slowly(call):
        await gate.wait()
        return handler(call)

    app.handler = handle_slowly
    leader, *followers = [asyncio.create_task(fetch_serial(client, id=number)) for number in range(20)]
    await wait_until(lambda: app.calls)
    leader.cancel()
    await wait_until(lambda: len(app.calls) == 2)
    gate.set()
    assert await asyncio.gather(*followers) == [2] * 19


@pytest.mark.parametrize(
    "failure", [Response(status_code=503), Response(status_code=429), build_error_response(-32603), None]
)
async def test_stale_on_error_serves_stale_result_only_within_window(app, create_client, clock, failure):
    def raise_connect_error(call):
        raise httpx2.ConnectError("down")

    async def fetch_ttl(client, **options):
        try:
            return (await post_message(client, **options)).json()["result"]["ttlMs"]
        except httpx2.ConnectError, KeyError, ValueError:
            return "failed"

    strict, lenient = create_client(), create_client(stale_on_error="30s")
    await post_message(strict), await post_message(lenient)
    app.handler = (lambda call: failure) if failure else raise_connect_error
    clock.shift(70)
    assert [await fetch_ttl(strict), await fetch_ttl(lenient), lenient.cache.stats.stale] == ["failed", 0, 1]
    assert await fetch_ttl(lenient, headers={"authorization": "other"}) == "failed"
    assert await fetch_ttl(lenient, headers={"cache-control": "no-cache"}) == "failed"
    clock.shift(30)
    assert await fetch_ttl(lenient) == "failed"


@pytest.mark.parametrize("status", [401, 403])
async def test_stale_on_error_does_not_hide_401_or_403(app, create_client, clock, status):
    client = create_client(stale_on_error=30)
    await post_message(client)
    clock.shift(70)
    app.overrides["tools/list"] = Response(status_code=status)
    assert (await post_message(client)).status_code == status


async def test_cache_compressed_and_oversized_responses_arrive_complete(app, create_client):
    client = create_client(max_size="100KB")
    for size, cursor, calls in (10, "small", 1), (3_000_000, "large", 3):
        message = {"jsonrpc": "2.0", "id": 1, "result": {"text": "x" * size, "ttlMs": 60_000}}
        body, headers = gzip.compress(json.dumps(message).encode()), {"content-encoding": "gzip"}
        app.overrides["tools/list"] = Response(body, headers=headers, media_type="application/json")
        for _ in range(2):
            assert len((await post_message(client, params={"cursor": cursor})).json()["result"]["text"]) == size
        assert len(app.calls) == calls


async def test_cache_oversized_response_is_streamed(create_client):
    megabytes = iter(range(10))

    async def body():
        for _ in megabytes:
            yield b" " * 2**20

    response = httpx2.Response(200, headers={"content-type": "application/json"}, content=body())
    client = create_client(httpx2.MockTransport(lambda request: response), max_size="100KB")
    await (await client.send(build_request(client), stream=True)).aclose()
    assert len(list(megabytes)) >= 8


async def test_cache_oversized_event_is_not_buffered(create_client):
    async def body():
        yield b"data: "
        for _ in range(30):
            yield b" " * 2**20

    response = httpx2.Response(200, headers={"content-type": "text/event-stream"}, content=body())
    client = create_client(httpx2.MockTransport(lambda request: response))
    tracemalloc.start()
    try:
        async with client.stream("GET", URL) as response:
            size = sum([len(chunk) async for chunk in response.aiter_raw()])
        assert tracemalloc.get_traced_memory()[1] < size / 3
    finally:
        tracemalloc.stop()


async def test_cache_at_capacity_does_not_evict_other_server(app, create_client):
    client = create_client(max_size="100KB")
    await post_message(client)
    app.members = {"text": "x" * 9_000}
    for number in range(30):
        await post_message(client, url=f"https://large.example/{number}")
    assert await fetch_serial(client) == 1


async def test_cache_behind_server_cache_does_not_extend_ttl(app, create_client, clock):
    app.members = {"cacheScope": "public"}
    server = httpx2.ASGITransport(Cache(app, no_authentication=True))
    await post_message(create_client(server))
    clock.shift(50)
    late = create_client(server)
    assert await fetch_serial(late) == 1
    clock.shift(11)
    assert await fetch_serial(late) == 2


async def test_default_transport_uses_environment_proxy(app, live_server, monkeypatch):
    await live_server.serve(app, lifespan="off")
    monkeypatch.setenv("http_proxy", live_server.url)
    monkeypatch.setenv("no_proxy", "")
    async with httpx2.AsyncClient(transport=CachingTransport()) as client:
        assert await fetch_serial(client, url="http://127.0.0.1:1/mcp") == 1


async def test_default_transport_matches_no_proxy_against_host_header(app, live_server, monkeypatch):
    await live_server.serve(app, lifespan="off")
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{reserve_port()}")
    monkeypatch.setenv("no_proxy", "direct.example")
    async with httpx2.AsyncClient(transport=CachingTransport()) as client:
        assert await fetch_serial(client, url=live_server.url, headers={"host": "direct.example"}) == 1


@pytest.mark.parametrize("option", [{"share_public": "no"}, {"stale_on_error": True}, {"stale_on_error": -1}])
def test_caching_transport_invalid_option_raises(option):
    with pytest.raises(PolicyError, match=next(iter(option))):
        CachingTransport(**option)


async def test_cache_truncated_response_raises_and_closes_stream(create_client):
    closed = []

    class TruncatedStream(httpx2.AsyncByteStream):
        async def __aiter__(self):
            yield b"{"
            raise httpx2.ReadError("connection reset")

        async def aclose(self):
            closed.append(True)

    headers = {"content-type": "application/json"}
    with pytest.raises(httpx2.ReadError):
        await post_message(
            create_client(
                httpx2.MockTransport(lambda _: httpx2.Response(200, headers=headers, stream=TruncatedStream()))
            )
        )
    assert closed


def test_caching_transport_store_url_as_transport_raises():
    with pytest.raises(TypeError, match="store="):
        CachingTransport("sqlite:///cache.db")


async def test_cache_clear_erases_results_of_one_host_from_disk(app, create_client, tmp_path):
    async with create_client(store=f"sqlite:///{tmp_path}/cache.db") as client:
        for url, text in (URL, "replaced"), (URL, "erased"), ("https://two.example/mcp", "retained"):
            app.members = {"text": text * 2000}
            await post_message(client, url=url, headers={"cache-control": "no-cache"})
        await client.cache.clear(URL)
        content = b"".join(file.read_bytes() for file in tmp_path.glob("cache.db*"))
        assert [text in content for text in (b"replaced", b"erased", b"retained")] == [False, False, True]
        assert [entry.url for entry in await client.cache.list_entries()] == ["https://two.example/mcp"]
        await client.cache.clear()
        assert await client.cache.list_entries() == []


async def test_cache_entries_are_listed_without_credentials(client):
    await post_message(client, "resources/read", {"uri": "db://app:hunter2@host/a"}, url=f"{URL}?key=hunter2")
    [entry] = await client.cache.list_entries()
    assert (entry.url, entry.method, entry.uri.endswith("host/a")) == (URL, "resources/read", True)
    assert "hunter2" not in repr(entry)


async def test_cache_is_shared_between_event_loops_and_threads(app, live_server):
    cache, url = CachingTransport(), f"{(await live_server.serve(app, lifespan='off')).url}/mcp"

    async def list_and_ping():
        async with httpx2.AsyncClient(transport=cache) as client:
            assert await fetch_serial(client, "ping", url=url) > 0
            return await fetch_serial(client, url=url)

    async with httpx2.AsyncClient(transport=cache) as client:  # This client keeps its connection open.
        assert await fetch_serial(client, url=url) == 1
        assert await asyncio.gather(*(asyncio.to_thread(asyncio.run, list_and_ping()) for _ in range(4))) == [1] * 4


async def test_cache_public_result_of_login_survives_token_refresh(app, client):
    async def fetch_as(token, login_id, method):
        request = build_request(client, method, headers={"authorization": token})
        request.extensions["mcpguard.login_id"] = login_id
        return (await client.send(request)).json()["result"]["serial"]

    logins = ("old", "alice"), ("new", "alice"), ("other", "bob")
    app.members = {"cacheScope": "public"}
    assert [await fetch_as(*login, "tools/list") for login in logins] == [1, 1, 2]
    app.members = {"cacheScope": "private"}
    assert [await fetch_as(*login, "prompts/list") for login in logins] == [3, 4, 5]
