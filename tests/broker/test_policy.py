import re

import httpx2
import pytest

from mcpguard import Guard, Policy, PolicyError
from mcpguard.broker import BrokerServer
from mcpguard.crypto import Secret
from mcpguard.stores import MemoryStore
from mcpguard.testing import sandbox
from tests.broker.fakes import (
    BROKER_SETTINGS,
    REDIRECT_URI,
    Browser,
    Client,
    decode_claims,
    omit_none,
    parse_error_page,
    parse_redirect_params,
    parse_success_response,
)
from tests.support.asgi import send_rpc
from tests.support.issuer import RESOURCE
from tests.support.programs import ROOT

LOCAL_RESOURCE = "http://127.0.0.1:8000/mcp"
DEVELOPMENT_POLICY = {"resource": LOCAL_RESOURCE, "scopes": ["mcp"], "broker": {"upstream": "development"}}
LISTED = {"id": "notes", "redirect_uris": [REDIRECT_URI]}


def build_policy(broker=None, **settings):
    return Policy(
        **{"resource": RESOURCE, "broker": omit_none({"upstream": "google"} | BROKER_SETTINGS | (broker or {}))}
        | settings
    )


@pytest.mark.parametrize(
    ("broker", "settings", "message"),
    [
        ({"allow": None}, {}, "broker: the key 'allow' is required"),
        ({"allow": None}, {}, "For example: allow = 'claims.hd == "),
        ({"allow": "args.a == 1"}, {}, "unknown variable 'args'"),
        ({"scopes": None}, {"scopes": ["mcp"]}, "broker: scopes: assign each scope with a condition on claims"),
        ({}, {"implies": {"admin": ["mcp"]}}, '"admin" = ...'),
        ({}, {"unmatched": "deny", "rules": [{"tools": ["pay"], "scopes": ["money"]}]}, '"money" = ...'),
        ({"client_id": None}, {}, "'client_id' is required"),
        ({"client_secret_env": "GOCSPX-a-secret"}, {}, "name an environment variable"),
        ({"upstream": "http://id.example.com"}, {}, "must use https"),
        ({"upstream": "https://login.microsoftonline.com/common/v2.0"}, {}, "name one tenant"),
        ({"upstream": "development"}, {}, "must be loopback"),
        ({"claims": ["scope"]}, {}, "'scope' is a reserved claim"),
        ({"clients": [LISTED, LISTED]}, {}, "listed twice"),
        ({"clients": [LISTED | {"redirect_uris": ["http://notes.example.net/"]}]}, {}, "must use https"),
        ({"clients": [LISTED | {"redirect_uris": ["notes://callback"]}]}, {}, "must be in app_redirect_uris"),
        ({"app_redirect_uris": ["http://notes.example.net/"]}, {}, "a private-use scheme"),
        ({"app_redirect_uris": ["javascript:/a/"]}, {}, "a private-use scheme"),
        ({"app_redirect_uris": ["notes://callback#a"]}, {}, "a private-use scheme"),
        ({"app_redirect_uris": ["notes"]}, {}, "a private-use scheme"),
        ({"upstream": "https://id.example.com/?tenant=a"}, {}, "not a document's address"),
        ({"upstream": "https://id.example.com/.well-known/openid-configuration"}, {}, "not a document's address"),
        ({"clients": [LISTED | {"redirect_uris": []}]}, {}, "list at least one"),
        ({"session_lifetime": "1m"}, {}, "at least token_lifetime"),
        ({"unlisted_clients": False}, {}, "unlisted_clients: false requires at least one"),
        ({"token_lifetime": "1d"}, {}, "token_lifetime"),
        ({}, {"resource": "http://mcp.example.com/mcp"}, "must use https"),
        ({}, {"resource": f"{RESOURCE}?a=b"}, "no query"),
    ],
)
def test_invalid_broker_policy_is_rejected(broker, settings, message):
    with pytest.raises(PolicyError, match=re.escape(message)):
        build_policy(broker, **settings)


@pytest.mark.parametrize("variable", ["MCPGUARD_SECRET", "PROVIDER_SECRET"])
def test_guard_without_secret_fails_to_start(app, monkeypatch, variable):
    monkeypatch.delenv(variable)
    with pytest.raises(PolicyError, match=f"{variable}.* is not set"):
        Guard(app, build_policy())


@pytest.mark.parametrize("provider", ["google", "github", "entra"])
async def test_example_broker_policies_start(app, monkeypatch, provider):
    example = Policy.load(ROOT / f"policies/broker-{provider}.toml")
    monkeypatch.setenv(example.broker.client_secret_env, "test-secret")
    guard = Guard(app, example)
    assert (await send_rpc(guard, "tools/list")).status == 401
    assert example.broker.allow.get_failure_reason(
        {"claims": {"sub": "1", "email": "a@example.org", "org_ids": [], "roles": []}}
    )


async def test_sandbox_supports_broker_policy(app):
    async with sandbox(guard := Guard(app, build_policy())) as test_sandbox:
        assert (await send_rpc(guard, "tools/list", token=test_sandbox.token())).status == 200


async def test_development_issuer_needs_no_secret_or_files_and_survives_reload(app, monkeypatch, tmp_path):
    monkeypatch.delenv("MCPGUARD_SECRET")
    guard = Guard(app, **DEVELOPMENT_POLICY, implies={"files:admin": ["files:read"]})
    client = await Client(Browser(transport=httpx2.ASGITransport(guard)), LOCAL_RESOURCE).register()
    tokens = await client.login(scope="files:read")
    assert (decode_claims(tokens)["sub"], tokens["scope"]) == ("alice", "mcp files:read")
    await guard.reload(guard.policy)
    assert (await send_rpc(guard, "tools/list", token=tokens["access_token"])).status == 200
    parse_success_response(await client.refresh(tokens))
    assert not list(tmp_path.iterdir())


async def test_development_issuer_rejects_remote_address(app):
    transport = httpx2.ASGITransport(Guard(app, **DEVELOPMENT_POLICY), client=("192.0.2.1", 1))
    assert parse_error_page(await Client(Browser(transport=transport), LOCAL_RESOURCE).request_authorization()) == (
        403,
        "access_denied",
    )


@pytest.mark.parametrize(
    "headers",
    [
        {"host": "tunnel.example.net"},
        {"host": "localhost.example.net:8000"},
        {"x-forwarded-host": "tunnel.example.net"},
        {"x-forwarded-for": "127.0.0.1, 192.0.2.1"},
        {"x-real-ip": "2001:db8::1"},
        {"forwarded": 'proto=https;For="[2001:db8::1]:4711"'},
        {"forwarded": "for=127.0.0.1;host=tunnel.example.net"},
    ],
)
async def test_development_issuer_request_through_tunnel_is_rejected(app, headers):
    browser = Browser(transport=httpx2.ASGITransport(Guard(app, **DEVELOPMENT_POLICY)))
    client = await Client(browser, LOCAL_RESOURCE).register()
    code = (await client.authorize())["code"]
    browser.headers.update(headers)
    assert parse_error_page(await client.request_authorization()) == (403, "access_denied")
    assert (await client.redeem_code(code)).status_code == 403
    assert not app.calls


async def test_development_issuer_local_proxy_is_accepted(app):
    headers = {"host": "localhost:3000", "x-forwarded-for": "::1", "forwarded": 'for="[::1]:4711";host=localhost'}
    browser = Browser(transport=httpx2.ASGITransport(Guard(app, **DEVELOPMENT_POLICY)), headers=headers)
    assert "access_token" in await (await Client(browser, LOCAL_RESOURCE).register()).login()


async def test_development_login_page_is_absent_with_real_provider(client):
    assert (await client.browser.get(f"{RESOURCE}/oauth/sign-in")).status_code == 401


async def test_development_issuer_rejects_invalid_name(app):
    browser = Browser(transport=httpx2.ASGITransport(Guard(app, **DEVELOPMENT_POLICY)))
    client = await Client(browser, LOCAL_RESOURCE).register()
    assert (
        parse_redirect_params(await browser.follow_login(await client.request_authorization(), name="two\nlines"))[
            "error"
        ]
        == "access_denied"
    )


async def test_development_issuer_accepts_ipv4_mapped_loopback(app):
    local = "http://127.0.0.1:8000/mcp"
    guard = Guard(app, resource=local, broker={"upstream": "development"})
    browser = Browser(transport=httpx2.ASGITransport(guard, client=("::ffff:127.0.0.1", 1)))
    assert "access_token" in await (await Client(browser, local).register()).login()


def test_broker_server_requires_broker_section(provider):
    with pytest.raises(PolicyError, match=r"no \[broker\] table"):
        BrokerServer(Policy(resource=RESOURCE, issuers=[{"url": provider.issuer}]), None, MemoryStore())


async def test_development_issuer_without_secret_shares_logins_between_workers(app, monkeypatch):
    monkeypatch.delenv("MCPGUARD_SECRET")
    first_worker = Guard(app, **DEVELOPMENT_POLICY)
    client = await Client(Browser(transport=httpx2.ASGITransport(first_worker)), LOCAL_RESOURCE).register()
    tokens = await client.login()
    Secret.get_ephemeral_secret.cache_clear()
    second_worker = Guard(app, **DEVELOPMENT_POLICY)
    assert (await send_rpc(second_worker, "tools/list", token=tokens["access_token"])).status == 200
    client.browser = Browser(transport=httpx2.ASGITransport(second_worker))
    parse_success_response(await client.refresh(tokens))
