"""Real TLS to a server and issuer whose hostname a stub resolves to the test's loopback server."""

import asyncio
import socket
from contextlib import suppress
from ipaddress import ip_address

import httpx2
import pytest
from starlette.responses import JSONResponse

from mcpguard.client import CachingTransport, ClientCredentials, OAuthClient
from mcpguard.oauth import ssrf
from mcpguard.oauth.errors import OAuthError
from mcpguard.oauth.http import get_ssl_context
from tests.support.tls import write_certificate


@pytest.fixture
async def origin(live_server, tmp_path, monkeypatch):
    origin = f"https://named.test:{live_server.port}"
    documents = {
        "/.well-known/oauth-protected-resource": {"resource": origin, "authorization_servers": [origin]},
        "/.well-known/oauth-authorization-server": {"issuer": origin, "token_endpoint": f"{origin}/token"},
        "/token": {"access_token": "token"},
    }

    async def app(scope, receive, send):
        allowed = scope["path"] in documents or b"authorization" in dict(scope["headers"])
        await JSONResponse(documents.get(scope["path"]), 200 if allowed else 401)(scope, receive, send)

    pem = str(write_certificate(tmp_path / "named.pem", "named.test"))
    await live_server.serve(app, lifespan="off", ssl_certfile=pem)
    getaddrinfo = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *args, **kwargs: getaddrinfo("127.0.0.1", *args, **kwargs))
    monkeypatch.setenv("SSL_CERT_FILE", pem)
    get_ssl_context.cache_clear()
    yield origin
    get_ssl_context.cache_clear()


@pytest.fixture
async def connect_targets(monkeypatch, live_server):
    """The CONNECT targets received by an HTTPS proxy, which tunnels all of them to `live_server`."""
    targets = []

    async def copy_stream(reader, writer):
        with suppress(OSError):
            while data := await reader.read(2**16):
                writer.write(data)
        writer.close()

    async def handle_connect(reader, writer):
        targets.append((await reader.readuntil(b"\r\n\r\n")).split()[1].decode().rpartition(":")[0])
        server_reader, server_writer = await asyncio.open_connection("127.0.0.1", live_server.port)
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await asyncio.gather(copy_stream(reader, server_writer), copy_stream(server_reader, writer))

    async with await asyncio.start_server(handle_connect, "127.0.0.1") as proxy:
        monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{proxy.sockets[0].getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "")
        yield targets


async def post_and_get_status(origin, new_auth, transport=None):
    auth = new_auth(origin, login=ClientCredentials(), client=OAuthClient(issuer=origin, id="machine", secret="secret"))
    async with httpx2.AsyncClient(auth=auth, transport=transport) as http:
        return (await http.post(origin)).status_code


@pytest.mark.parametrize("cached", [False, True])
async def test_oauth_intranet_server_needs_no_allow_private(origin, new_auth, cached):
    assert await post_and_get_status(origin, new_auth, CachingTransport() if cached else None) == 200


async def test_oauth_private_proxy_address_does_not_make_server_private(origin, new_auth, connect_targets):
    with pytest.raises(OAuthError, match="private or reserved"):
        await post_and_get_status(origin, new_auth)
    assert connect_targets == ["named.test"]


async def test_oauth_proxy_receives_validated_address(origin, new_auth, connect_targets, monkeypatch):
    monkeypatch.setattr(ssrf, "is_public_address", lambda address: ip_address(address).is_loopback)
    assert await post_and_get_status(origin, new_auth) == 200
    assert connect_targets == ["named.test", "127.0.0.1", "127.0.0.1", "127.0.0.1"]


async def test_public_transport_verifies_certificate_for_each_hostname(origin, monkeypatch):
    monkeypatch.setattr(ssrf, "is_public_address", lambda address: address == "127.0.0.1")
    async with httpx2.AsyncClient(transport=ssrf.PublicTransport(httpx2.AsyncHTTPTransport())) as http:
        assert (await http.get(f"{origin}/token")).status_code == 200
        with pytest.raises(httpx2.ConnectError, match="mismatch"):
            await http.get(f"{origin.replace('named', 'other')}/token")
