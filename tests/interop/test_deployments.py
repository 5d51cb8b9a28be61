"""The SDK's server behind nginx and mounted in a larger app, called by clients that know only its URL."""

import asyncio
import ssl

import httpx2
import pytest
from fastapi import FastAPI
from mcp.client.oauth import ClientCredentialsAuth
from mcp.server import MCPServer
from mcp.server.mcpserver import Context
from mcp.server.transport_security import TransportSecuritySettings
from starlette.applications import Starlette
from starlette.routing import Mount

from mcpguard import Guard, current_principal
from tests.interop.calls import RecordingAuth, build_modern_request, connect
from tests.support.ports import reserve_port

WELL_KNOWN = "/.well-known/oauth-protected-resource"


@pytest.fixture
def server():
    server = MCPServer("orders")

    @server.tool()
    def subject() -> str:
        return current_principal().subject

    return server


@pytest.fixture
def create_guard(server, oidc):
    def create_guard(resource, path="/mcp", **settings):
        security = TransportSecuritySettings(allowed_hosts=[httpx2.URL(resource).netloc.decode()])
        app = server.streamable_http_app(streamable_http_path=path, transport_security=security)
        return Guard(app, resource=resource, issuer=oidc.url, scopes=["mcp"], **settings)

    return create_guard


@pytest.fixture
def tls_options(certificate):
    return {"verify": ssl.create_default_context(cafile=certificate)}


@pytest.fixture
def start_proxy(nginx, certificate):
    """`start_proxy(locations)` starts nginx with TLS and these location blocks, and returns its origin."""

    def start(locations):
        port = reserve_port()
        tls = f"listen 127.0.0.1:{port} ssl; ssl_certificate {certificate}; ssl_certificate_key {certificate};"
        nginx(f"server {{ {tls} proxy_http_version 1.1; proxy_set_header Host $http_host; {locations} }}", port=port)
        return f"https://localhost:{port}"

    return start


@pytest.fixture
def assert_usable(oidc, tls_options, certificate, typescript_client):
    """Asserts that the challenge points to the metadata, and that both SDKs obtain a token and call a tool."""

    async def check(resource, metadata_url):
        async with httpx2.AsyncClient(**tls_options) as http:
            error_response = await http.post(resource, **build_modern_request("tools/list"))
            metadata = (await http.get(metadata_url)).json()
        assert error_response.status_code == 401
        assert error_response.headers["www-authenticate"] == f'Bearer resource_metadata="{metadata_url}", scope="mcp"'
        assert (metadata["resource"], metadata["authorization_servers"]) == (resource, [oidc.url])

        client_id, secret = oidc.client_id, oidc.client_secret
        auth = ClientCredentialsAuth(
            resource,
            issuer=oidc.url,
            client_id=client_id,
            client_secret=secret,
            scopes=["mcp"],
            http_client_factory=lambda: httpx2.AsyncClient(**tls_options),
        )
        async with connect(resource, auth, http=tls_options) as client:
            assert (await client.call_tool("subject")).content[0].text == client_id

        report = await typescript_client(
            resource,
            ["callTool", {"name": "subject"}],
            credentials={"clientId": client_id, "clientSecret": secret},
            env={"NODE_EXTRA_CA_CERTS": str(certificate)},
        )
        assert report["results"][0]["content"][0]["text"] == client_id

    return check


async def test_guard_behind_tls_proxy_is_usable(live_server, start_proxy, create_guard, assert_usable):
    origin = start_proxy(f"location / {{ proxy_pass {live_server.url}; }}")
    await live_server.serve(create_guard(f"{origin}/mcp"))
    await assert_usable(f"{origin}/mcp", f"{origin}{WELL_KNOWN}/mcp")


@pytest.mark.parametrize("root_path", ["", "/orders"])
async def test_guard_behind_prefix_stripping_proxy_is_usable(
    live_server, start_proxy, create_guard, assert_usable, root_path
):
    origin = start_proxy(
        f"location /orders/ {{ proxy_pass {live_server.url}/; }}"
        f"location = {WELL_KNOWN}/orders/mcp {{ proxy_pass {live_server.url}; }}"
    )
    await live_server.serve(create_guard(f"{origin}/orders/mcp"), root_path=root_path)
    await assert_usable(f"{origin}/orders/mcp", f"{origin}{WELL_KNOWN}/orders/mcp")


async def test_guard_behind_prefix_only_proxy_is_usable_with_metadata_url(
    live_server, start_proxy, create_guard, assert_usable
):
    origin = start_proxy(f"location /orders/ {{ proxy_pass {live_server.url}/; }}")
    metadata_url = f"{origin}/orders{WELL_KNOWN}"
    await live_server.serve(create_guard(f"{origin}/orders/mcp", metadata_url=metadata_url))
    await assert_usable(f"{origin}/orders/mcp", metadata_url)


@pytest.mark.parametrize("era", ["modern", "legacy"])
async def test_events_behind_proxy_are_not_buffered(
    live_server, start_proxy, server, create_guard, oidc, tls_options, era
):
    progress_received = asyncio.Event()

    @server.tool()
    async def wait(ctx: Context) -> str:
        await ctx.report_progress(1)
        await progress_received.wait()
        return "done"

    async def on_progress(*_):
        progress_received.set()

    resource = start_proxy(f"location / {{ proxy_pass {live_server.url}; }}") + "/mcp"
    await live_server.serve(create_guard(resource))
    async with connect(resource, RecordingAuth(oidc.obtain_token(resource)), era=era, http=tls_options) as client:
        assert (await client.call_tool("wait", progress_callback=on_progress)).content[0].text == "done"


@pytest.mark.parametrize("framework", [Starlette, FastAPI])
async def test_mounted_guard_is_usable(live_server, create_guard, assert_usable, framework):
    api = framework()
    create_guard(f"{live_server.url}/orders/mcp").mount(api, "/orders")
    await live_server.serve(api)
    await assert_usable(f"{live_server.url}/orders/mcp", f"{live_server.url}{WELL_KNOWN}/orders/mcp")


@pytest.mark.parametrize("framework", [Starlette, FastAPI])
async def test_guard_mounted_at_endpoint_is_usable_without_redirect(
    live_server, start_proxy, create_guard, assert_usable, framework
):
    origin, api = start_proxy(f"location / {{ proxy_pass {live_server.url}; }}"), framework()
    create_guard(f"{origin}/mcp", path="/").mount(api, "/mcp")
    await live_server.serve(api)
    await assert_usable(f"{origin}/mcp", f"{origin}{WELL_KNOWN}/mcp")


async def test_mount_path_that_is_not_endpoint_reaches_host_app(live_server, create_guard, http):
    api = FastAPI()
    create_guard(f"{live_server.url}/orders/mcp").mount(api, "/orders")
    api.get("/orders")(lambda: ["tea"])
    await live_server.serve(api)
    assert (await http.get(f"{live_server.url}/orders")).json() == ["tea"]


async def test_manually_mounted_guard_is_usable(live_server, server, create_guard, assert_usable):
    routes = [Mount("/orders", create_guard(f"{live_server.url}/orders/mcp"))]
    await live_server.serve(Starlette(routes=routes, lifespan=lambda _: server.session_manager.run()))
    await assert_usable(f"{live_server.url}/orders/mcp", f"{live_server.url}/orders{WELL_KNOWN}")


@pytest.mark.parametrize("root_path", ["", "/api"])
async def test_mounted_guard_behind_prefix_stripping_proxy_is_usable(
    live_server, start_proxy, create_guard, assert_usable, root_path
):
    origin = start_proxy(
        f"location /api/ {{ proxy_pass {live_server.url}/; }}"
        f"location {WELL_KNOWN}/api/ {{ proxy_pass {live_server.url}; }}"
    )
    api = FastAPI()
    create_guard(f"{origin}/api/orders/mcp").mount(api, "/orders")
    await live_server.serve(api, root_path=root_path)
    await assert_usable(f"{origin}/api/orders/mcp", f"{origin}{WELL_KNOWN}/api/orders/mcp")
