import json

import pytest

from tests.support.asgi import send_http
from tests.support.issuer import RESOURCE

WELL_KNOWN = "/.well-known/oauth-protected-resource"


@pytest.mark.parametrize("path", [f"{WELL_KNOWN}/mcp", f"{WELL_KNOWN}/mcp/", WELL_KNOWN])
async def test_metadata_ignores_host_headers(new_guard, app, path):
    issuers = ["https://id.example.com", "https://Second.example.com/"]
    guard = new_guard(issuers=[{"url": url} for url in issuers], scopes=["mcp"])
    reply = await send_http(guard, "GET", path, headers={"host": "evil.example", "x-forwarded-host": "evil.example"})
    document = json.loads(reply.body)
    assert (document["resource"], document["authorization_servers"]) == (RESOURCE, issuers)
    assert (document["scopes_supported"], document["bearer_methods_supported"]) == (["mcp"], ["header"])
    assert not app.calls


async def test_metadata_is_served_under_root_path(new_guard):
    guard = new_guard(resource="https://example.com/api/mcp")
    for path in f"{WELL_KNOWN}/api/mcp", f"/api{WELL_KNOWN}/api/mcp", f"/api{WELL_KNOWN}":
        assert (await send_http(guard, "GET", path, root_path="/api")).status == 200


@pytest.mark.parametrize(("method", "path"), [("POST", WELL_KNOWN), ("GET", f"{WELL_KNOWN}/other")])
async def test_other_well_known_requests_require_token(guard, app, method, path):
    assert (await send_http(guard, method, path)).status == 401
    assert not app.calls


@pytest.mark.parametrize(
    ("rules", "expected_scopes"),
    [
        ([{"tools": ["read_*"], "scopes": ["a"]}, {"resources": ["docs://*"], "scopes": ["b"]}], "mcp a b"),
        ([{"methods": ["tools/*"], "scopes": ["a"]}], "mcp a"),
        ([{"tools": ["read_*"], "scopes": ["a"]}, {"tools": ["read_file"], "visible": True}], "mcp a"),
        ([{"tools": ["read_*"], "scopes": ["a"]}, {"tools": ["*"], "visible": True}], "mcp"),
        ([{"tools": ["read_*"], "scopes": ["a"], "visible": True}], "mcp"),
        ([{"tools": ["read_*"], "scopes": ["a"], "enforce": False}], "mcp"),
        ([{"methods": ["logging/setLevel"], "scopes": ["a"]}], "mcp"),
    ],
)
async def test_scopes_of_hidden_targets_are_advertised(new_guard, rules, expected_scopes):
    guard = new_guard(scopes=["mcp"], rules=rules, unmatched="allow")
    [document] = (await send_http(guard, "GET", "/.well-known/oauth-protected-resource/mcp")).messages
    assert document["scopes_supported"] == expected_scopes.split()
    assert f'scope="{expected_scopes}"' in (await send_http(guard)).headers["www-authenticate"]
