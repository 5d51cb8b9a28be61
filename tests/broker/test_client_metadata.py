"""Clients whose id is the URL of a metadata document."""

import asyncio
import contextlib
import ssl

import httpx2
import pytest
from starlette.responses import JSONResponse

from mcpguard.broker.client_metadata import MAX_FETCHES, MAX_FETCHES_PER_ADDRESS
from mcpguard.oauth import environment_transport, ssrf
from tests.broker.fakes import (
    PUBLIC_ADDRESS,
    Client,
    decode_claims,
    parse_error_page,
    parse_redirect_params,
    parse_success_response,
)
from tests.support.issuer import RESOURCE
from tests.support.servers import wait_until

DOCUMENT_URL = "https://notes.example.net/client.json"
DOCUMENT = {"client_id": DOCUMENT_URL, "client_name": "Notes", "redirect_uris": ["http://127.0.0.1/callback"]}


class DocumentHost:
    """A fake server for the client's metadata document."""

    def __init__(self):
        self.response_options = {"status_code": 200, "json": DOCUMENT}
        self.fetch_count = 0
        self.may_respond = asyncio.Event()
        self.may_respond.set()

    async def create_http_client(self):
        return httpx2.AsyncClient(transport=httpx2.MockTransport(self._handle_request))

    async def _handle_request(self, request):
        self.fetch_count += 1
        await self.may_respond.wait()
        return httpx2.Response(**self.response_options)


@pytest.fixture
async def host(deployment, monkeypatch):
    host = DocumentHost()
    monkeypatch.setattr("mcpguard.broker.server.create_public_http_client", host.create_http_client)
    await deployment.start()
    return host


@pytest.fixture
def document_client(deployment):
    return Client(deployment.create_browser(), RESOURCE, DOCUMENT_URL)


async def test_document_client_logs_in_and_refreshes_during_host_outage(document_client, host, clock):
    assert "As described by notes.example.net" in (await document_client.request_authorization()).text
    tokens = await document_client.login()
    assert (decode_claims(tokens)["client_id"], host.fetch_count) == (DOCUMENT_URL, 1)
    host.response_options = {"status_code": 500}
    clock.shift(4000)
    parse_success_response(await document_client.refresh(tokens))


@pytest.mark.parametrize(("cache_control", "ttl"), [("", 300), ("max-age=20", 20), ("max-age=999999", 3600)])
async def test_document_ttl_follows_cache_control(document_client, host, clock, cache_control, ttl):
    host.response_options["headers"] = {"cache-control": cache_control}
    for delay, fetch_count in (0, 1), (ttl - 10, 1), (11, 2):
        clock.shift(delay)
        await document_client.request_authorization()
        assert host.fetch_count == fetch_count


@pytest.mark.parametrize("cache_control", ["no-store", "No-Cache, max-age=60"])
async def test_document_with_no_store_or_no_cache_is_not_cached(document_client, host, cache_control):
    host.response_options["headers"] = {"cache-control": cache_control}
    await document_client.request_authorization()
    await document_client.request_authorization()
    assert host.fetch_count == 2


@pytest.mark.parametrize(
    "response_options",
    [
        {"json": DOCUMENT | {"client_id": f"{DOCUMENT_URL}?other"}},
        {"json": DOCUMENT | {"client_name": None}},
        {"json": DOCUMENT | {"redirect_uris": None}},
        {"json": DOCUMENT | {"token_endpoint_auth_method": "private_key_jwt"}},
        {"json": DOCUMENT | {"padding": "x" * 20_000}},
        {"text": "<html>"},
        {"status_code": 404, "json": DOCUMENT},
        {"status_code": 302, "headers": {"location": DOCUMENT_URL}},
    ],
)
async def test_invalid_document_is_rejected_and_not_cached(document_client, host, response_options):
    valid_options, host.response_options = host.response_options, {"status_code": 200} | response_options
    assert parse_error_page(await document_client.request_authorization()) == (400, "invalid_client")
    assert host.fetch_count == 1
    host.response_options = valid_options
    assert (await document_client.request_authorization()).status_code == 200


async def test_redirect_uri_not_in_document_is_rejected(document_client, host):
    assert parse_error_page(
        await document_client.request_authorization(redirect_uri="https://other.example/callback")
    ) == (
        400,
        "invalid_request",
    )


async def test_insecure_redirect_uri_in_document_is_rejected(document_client, host):
    host.response_options["json"] = DOCUMENT | {"redirect_uris": ["http://notes.example.net/callback"]}
    assert parse_error_page(await document_client.request_authorization(redirect_uri=None)) == (400, "invalid_request")


async def test_code_goes_to_displayed_redirect_uri_after_document_change(document_client, host):
    host.response_options["headers"] = {"cache-control": "no-store"}
    page = await document_client.request_authorization(redirect_uri=None)
    host.response_options["json"] = DOCUMENT | {"redirect_uris": ["https://other.example/callback"]}
    response = await document_client.browser.follow_login(page)
    assert response.headers["location"].startswith("http://127.0.0.1/callback?") and "code" in parse_redirect_params(
        response
    )
    assert "other.example" in (await document_client.request_authorization(redirect_uri=None)).text


@pytest.mark.parametrize(
    "path", ["", "/", "/a/../client.json", "/a/%2E%2e/client.json", "/client.json#a", "/" + "a" * 2048]
)
async def test_invalid_document_url_is_not_fetched(document_client, host, path):
    assert parse_error_page(
        await document_client.request_authorization(client_id=f"https://notes.example.net{path}")
    ) == (
        400,
        "invalid_client",
    )
    assert host.fetch_count == 0


async def test_http_loopback_document_url_is_not_fetched(document_client, host):
    assert parse_error_page(await document_client.request_authorization(client_id="http://127.0.0.1/client.json")) == (
        400,
        "invalid_client",
    )
    assert host.fetch_count == 0


def start_authorization_request(deployment, number, address):
    return asyncio.create_task(
        Client(deployment.create_browser(address), RESOURCE, f"{DOCUMENT_URL}?{number}").request_authorization()
    )


async def test_shared_document_fetch_survives_cancellation_of_first_request(document_client, host):
    host.may_respond.clear()
    host.response_options["headers"] = {"cache-control": "no-store"}
    first, *others = [
        asyncio.create_task(document_client.request_authorization()) for _ in range(MAX_FETCHES_PER_ADDRESS + 2)
    ]
    await wait_until(lambda: host.fetch_count)
    first.cancel()
    host.may_respond.set()
    assert ({page.status_code for page in await asyncio.gather(*others)}, host.fetch_count) == ({200}, 1)


async def test_concurrent_fetches_are_limited_per_address(deployment, host):
    host.may_respond.clear()
    tasks = [
        start_authorization_request(deployment, number, PUBLIC_ADDRESS.format(1) + str(number))
        for number in range(MAX_FETCHES_PER_ADDRESS + 1)
    ]
    assert parse_error_page(await next(asyncio.as_completed(tasks))) == (503, "temporarily_unavailable")
    other_address_task = asyncio.create_task(
        Client(deployment.create_browser(PUBLIC_ADDRESS.format(2)), RESOURCE, DOCUMENT_URL).request_authorization()
    )
    await wait_until(lambda: host.fetch_count == MAX_FETCHES_PER_ADDRESS + 1)
    host.may_respond.set()
    await asyncio.gather(*tasks)
    assert (await other_address_task).status_code == 200


async def test_document_host_outage_consumes_no_quota(deployment, host):
    client = Client(deployment.create_browser(PUBLIC_ADDRESS.format(1)), RESOURCE, DOCUMENT_URL)
    host.response_options["status_code"] = 503
    assert {(await client.request_authorization()).status_code for _ in range(MAX_FETCHES_PER_ADDRESS + 1)} == {400}
    host.response_options["status_code"] = 200
    assert (await client.request_authorization()).status_code == 200


async def test_concurrent_fetches_are_limited_in_total(deployment, document_client, host):
    host.may_respond.clear()
    tasks = [start_authorization_request(deployment, number, "10.0.0.2") for number in range(MAX_FETCHES + 1)]
    assert parse_error_page(await next(asyncio.as_completed(tasks))) == (503, "temporarily_unavailable")
    host.may_respond.set()
    await asyncio.gather(*tasks)
    assert host.fetch_count == MAX_FETCHES
    assert parse_error_page(await document_client.request_authorization(client_id=f"{DOCUMENT_URL}?next")) == (
        400,
        "invalid_client",
    )


@pytest.mark.parametrize("name", ["127.0.0.1", "localhost"])
async def test_document_is_not_fetched_from_loopback(document_client, name, caplog):
    connections = []
    async with await asyncio.start_server(lambda *streams: connections.append(streams), "127.0.0.1") as server:
        page = await document_client.request_authorization(
            client_id=f"https://{name}:{server.sockets[0].getsockname()[1]}/client.json"
        )
    assert parse_error_page(page) == (400, "invalid_client")
    assert not connections
    assert "loopback" in caplog.text and "loopback" not in page.text


async def test_document_is_fetched_over_tls_from_validated_address(deployment, live_server, certificate, monkeypatch):
    url, request_headers = f"https://localhost:{live_server.port}/client.json", []

    async def app(scope, receive, send):
        request_headers.append(dict(scope["headers"]))
        await JSONResponse(DOCUMENT | {"client_id": url})(scope, receive, send)

    async def resolve(name):
        return ["127.0.0.1"]

    await live_server.serve(app, lifespan="off", ssl_certfile=certificate)
    # Treat the loopback test server as a public host.
    monkeypatch.setattr(ssrf, "resolve_host", resolve)
    monkeypatch.setattr(ssrf, "is_public_address", lambda address: address == "127.0.0.1")
    client = Client(deployment.create_browser(), RESOURCE, url)
    assert (parse_error_page(await client.request_authorization()), request_headers) == ((400, "invalid_client"), [])

    monkeypatch.setattr(
        environment_transport, "get_ssl_context", lambda: ssl.create_default_context(cafile=certificate)
    )
    tokens = await client.login()
    assert (decode_claims(tokens)["client_id"], await deployment.call_tool(tokens)) == (url, 200)
    assert [headers[b"host"] for headers in request_headers] == [f"localhost:{live_server.port}".encode()]


async def test_document_is_fetched_through_https_proxy_from_validated_address(
    deployment, live_server, certificate, monkeypatch
):
    url, connect_lines = f"https://localhost:{live_server.port}/client.json", []

    async def copy_stream(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            while data := await reader.read(65536):
                writer.write(data)

    async def handle_tunnel(reader, writer):
        connect_lines.append((await reader.readuntil(b"\r\n\r\n")).decode().splitlines()[0])
        server_reader, server_writer = await asyncio.open_connection("127.0.0.1", live_server.port)
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await asyncio.gather(copy_stream(reader, server_writer), copy_stream(server_reader, writer))

    async def resolve(name):
        return ["127.0.0.1"]

    await live_server.serve(JSONResponse(DOCUMENT | {"client_id": url}), lifespan="off", ssl_certfile=certificate)
    monkeypatch.setattr(ssrf, "resolve_host", resolve)
    monkeypatch.setattr(
        environment_transport, "get_ssl_context", lambda: ssl.create_default_context(cafile=certificate)
    )
    client = Client(deployment.create_browser(), RESOURCE, url)
    async with await asyncio.start_server(handle_tunnel, "127.0.0.1") as proxy:
        monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{proxy.sockets[0].getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "")
        assert (parse_error_page(await client.request_authorization()), connect_lines) == ((400, "invalid_client"), [])
        # Treat the loopback test server as a public host.
        monkeypatch.setattr(ssrf, "is_public_address", lambda address: address == "127.0.0.1")
        assert decode_claims(await client.login())["client_id"] == url
    assert connect_lines == [f"CONNECT 127.0.0.1:{live_server.port} HTTP/1.1"]
