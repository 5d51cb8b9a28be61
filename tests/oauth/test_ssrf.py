"""These tests connect only to loopback: DNS is stubbed, and requests to other addresses use a mock transport."""

import asyncio
import socket
import threading

import httpx2
import pytest
from starlette.responses import JSONResponse

from mcpguard.oauth import ssrf
from mcpguard.oauth.http import FetchError, fetch_json
from mcpguard.oauth.ssrf import PrivateAddress, PublicTransport, create_public_http_client, is_public_address

PUBLIC_V4 = "93.184.216.34"
PUBLIC_V6 = "2606:2800:220:1::1"


@pytest.mark.parametrize(
    "address",
    [
        *("0.0.0.0", "127.0.0.1", "10.0.0.1", "172.16.0.1", "192.168.0.1", "169.254.0.1", "100.64.0.1"),
        *("192.0.0.100", "198.18.0.1", "224.0.0.1", "240.0.0.1", "255.255.255.255"),
        *("::", "::1", "fe80::1%lo", "fc00::1", "fec0::1", "ff0e::1", "2001:db8::1", "2001::1"),
        *("::ffff:127.0.0.1", "::ffff:a00:1", "::127.0.0.1", "::ffff:0:a00:1", "64:ff9b::a00:1", "64:ff9b:1::1"),
        "2002:7f00:1::",
    ],
)
def test_is_public_address_rejects_special_purpose_address(address):
    assert not is_public_address(address)


@pytest.mark.parametrize("address", [PUBLIC_V4, PUBLIC_V6, f"::ffff:{PUBLIC_V4}", f"64:ff9b::{PUBLIC_V4}"])
def test_is_public_address_accepts_global_address(address):
    assert is_public_address(address)


@pytest.fixture
def create_client(monkeypatch):
    def create_client(sent_requests, *resolutions, unreachable=()):
        remaining = iter(resolutions)

        async def resolve(host):
            return next(remaining)

        def handle_request(request):
            sent_requests.append(request)
            if request.url.host in unreachable:
                raise httpx2.ConnectError("down")
            return httpx2.Response(200)

        monkeypatch.setattr(ssrf, "resolve_host", resolve)
        return httpx2.AsyncClient(transport=PublicTransport(httpx2.MockTransport(handle_request)))

    return create_client


async def test_public_transport_connects_to_validated_address(create_client):
    sent_requests = []
    http = create_client(sent_requests, [PUBLIC_V4], ["127.0.0.1"])
    await http.get("https://rebinding.test:8443/document")
    with pytest.raises(PrivateAddress):
        await http.get("https://rebinding.test:8443/document")
    [request] = sent_requests
    assert request.url == f"https://{PUBLIC_V4}:8443/document"
    assert (request.headers["host"], request.extensions["sni_hostname"]) == ("rebinding.test:8443", "rebinding.test")
    assert request.headers["connection"] == "close"


async def test_public_transport_rejects_host_with_any_private_address(create_client):
    sent_requests = []
    with pytest.raises(PrivateAddress):
        await create_client(sent_requests, [PUBLIC_V4, "10.0.0.1"]).get("https://mixed.test/")
    assert sent_requests == []


async def test_public_transport_connect_error_tries_next_address(create_client):
    sent_requests = []
    await create_client(sent_requests, [PUBLIC_V6, PUBLIC_V4], unreachable=[PUBLIC_V6]).get("https://dual.test/")
    assert [request.url.host for request in sent_requests] == [PUBLIC_V6, PUBLIC_V4]


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "[::ffff:127.0.0.1]", "2130706433", "0x7f.1"])
async def test_public_client_rejects_loopback_server(live_server, host):
    received_scopes = []

    async def app(scope, receive, send):
        received_scopes.append(scope)
        await JSONResponse({})(scope, receive, send)

    await live_server.serve(app, lifespan="off")
    async with await create_public_http_client() as http:
        with pytest.raises(PrivateAddress):
            await http.get(f"http://{host}:{live_server.port}/")
        with pytest.raises(FetchError, match="private"):
            await fetch_json(http, live_server.url)
    assert received_scopes == []


async def test_resolver_slow_lookups_do_not_block_other_work(monkeypatch):
    lookup_released = threading.Event()

    def getaddrinfo(host, *_, **__):
        if host == "slow.test":
            lookup_released.wait()
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (PUBLIC_V4, 0))]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    slow_lookups = asyncio.gather(*(ssrf.resolve_host("slow.test") for _ in range(50)))
    try:
        await asyncio.sleep(0)
        async with asyncio.timeout(30):
            assert await ssrf.resolve_host("quick.test") == await asyncio.to_thread(lambda: [PUBLIC_V4])
    finally:
        lookup_released.set()
        await slow_lookups


@pytest.mark.parametrize("result", [[], socket.gaierror("no such name")])
async def test_resolve_public_addresses_unresolvable_host_raises_connect_error(monkeypatch, result):
    async def resolve(host):
        if isinstance(result, OSError):
            raise result
        return result

    monkeypatch.setattr(ssrf, "resolve_host", resolve)
    with pytest.raises(httpx2.ConnectError, match="resolve"):
        await ssrf.resolve_public_addresses("nowhere.test")
