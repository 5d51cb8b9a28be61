"""Run each server in examples/ on uvicorn under its public host name, replacing only the issuer URL."""

import runpy

import httpx2
import pytest

from tests.interop.calls import RecordingAuth, build_modern_request, connect
from tests.support.programs import ROOT

PUBLIC_HOST_OPTIONS = {"headers": {"host": "mcp.example.com"}}
SINGLE_SERVER_EXAMPLES = ["sdk_server", "fastmcp_server", "policy_file", "as_middleware", "own_stack", "cache_alone"]


@pytest.fixture
def serve_example(live_server, issuer, tmp_path):
    async def serve_example(name):
        for source in (ROOT / "examples").glob(f"{name}.*"):
            (tmp_path / source.name).write_text(source.read_text().replace("https://id.example.com", issuer.url))
        await live_server.serve(runpy.run_path(str(tmp_path / f"{name}.py"))["app"])

    return serve_example


@pytest.fixture
async def http(live_server):
    async with httpx2.AsyncClient(base_url=live_server.url, **PUBLIC_HOST_OPTIONS) as client:
        yield client


@pytest.mark.parametrize("name", SINGLE_SERVER_EXAMPLES)
async def test_example_authenticates_serves_and_caches(serve_example, live_server, issuer, http, name):
    await serve_example(name)
    auth = RecordingAuth(issuer.create_token(sub="alice"))
    for era in "legacy", "modern":
        async with connect(f"{live_server.url}/mcp", auth, era=era, http=PUBLIC_HOST_OPTIONS) as client:
            assert (await client.call_tool("whoami")).content[0].text == "alice"
            assert (await client.list_tools()).tools == (await client.list_tools()).tools
            assert auth.was_hit == (era == "modern")

    other_audience, no_scope = (
        issuer.create_token(aud="https://other.example.com/mcp"),
        issuer.create_token(scope="other"),
    )
    for token, status in (None, 401), (other_audience, 401), (no_scope, 403):
        assert (await http.post("/mcp", **build_modern_request("tools/list", token))).status_code == status
    metadata = await http.get("/.well-known/oauth-protected-resource/mcp")
    assert metadata.json()["authorization_servers"] == [issuer.url]


async def test_policy_file_example_allows_health_check_and_origin(serve_example, issuer, http):
    await serve_example("policy_file")
    assert (await http.get("/healthz")).text == "ok"
    response = await http.post(
        "/mcp", **build_modern_request("tools/list", issuer.create_token(), {"origin": "https://app.example.com"})
    )
    assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, "https://app.example.com")


async def test_custom_middleware_runs_on_cache_hit(serve_example, issuer, http):
    await serve_example("own_stack")
    alice, bob, mallory = [
        await http.post("/mcp", **build_modern_request("tools/list", issuer.create_token(sub=name)))
        for name in ("alice", "bob", "mallory")
    ]
    assert "hit" in bob.headers["cache-status"]
    assert (alice.status_code, bob.status_code, mallory.status_code) == (200, 200, 403)


async def test_standalone_cache_does_not_share_between_tokens(serve_example, issuer, http):
    await serve_example("cache_alone")
    for name in "alice", "bob":
        response = await http.post("/mcp", **build_modern_request("tools/list", issuer.create_token(sub=name)))
        assert "fwd=miss" in response.headers["cache-status"]


async def test_mounted_servers_reject_each_others_tokens(serve_example, live_server, issuer, http):
    await serve_example("fastapi_two_servers")
    tokens = {name: issuer.create_token(aud=f"https://mcp.example.com/{name}/mcp") for name in ("orders", "billing")}

    async with connect(
        f"{live_server.url}/orders/mcp", RecordingAuth(tokens["orders"]), http=PUBLIC_HOST_OPTIONS
    ) as client:
        assert (await client.call_tool("order", {"product": "tea"})).content[0].text == "Ordered tea for alice"
    async with connect(
        f"{live_server.url}/billing/mcp", RecordingAuth(tokens["billing"]), era="legacy", http=PUBLIC_HOST_OPTIONS
    ) as client:
        assert (await client.call_tool("balance")).content[0].text == "alice owes nothing"

    for name, other in ("orders", "billing"), ("billing", "orders"):
        error_response = await http.post(f"/{name}/mcp", **build_modern_request("tools/list", tokens[other]))
        well_known = f"/.well-known/oauth-protected-resource/{name}/mcp"
        assert error_response.status_code == 401
        assert f'resource_metadata="https://mcp.example.com{well_known}"' in error_response.headers["www-authenticate"]
        assert (await http.get(well_known)).json()["resource"] == f"https://mcp.example.com/{name}/mcp"


async def test_rest_routes_beside_mounts_are_unguarded(serve_example, http):
    await serve_example("fastapi_two_servers")
    assert (await http.get("/products")).json() == ["tea", "coffee"]
    assert list((await http.get("/openapi.json")).json()["paths"]) == ["/products"]


async def test_roles_example_grants_by_annotations_and_group(serve_example, live_server, issuer):
    await serve_example("roles")
    for groups, expected_tools in ([], ["read_note"]), (["editors"], ["read_note", "delete_note"]):
        auth = RecordingAuth(issuer.create_token(groups=groups))
        async with connect(f"{live_server.url}/mcp", auth, http=PUBLIC_HOST_OPTIONS) as client:
            assert [tool.name for tool in (await client.list_tools()).tools] == expected_tools
            assert (await client.call_tool(expected_tools[-1], {"title": "welcome"})).content[0].text == "Hello."
