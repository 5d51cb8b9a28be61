import re

import pytest

from mcpguard import PolicyError
from tests.broker.fakes import REDIRECT_URI, Client, get_oauth_error, is_login_denied, parse_success_response
from tests.support.issuer import RESOURCE

CLIENT_SECRET = "the-secret-of-the-ci-job"
MACHINE = {"id": "ci", "name": "Nightly build", "secret_env": "CI_SECRET", "grant_types": ["client_credentials"]}
WEB_CLIENT = {"id": "web", "secret_env": "CI_SECRET", "redirect_uris": [REDIRECT_URI]}


@pytest.fixture
async def machine(deployment, monkeypatch):
    monkeypatch.setenv("CI_SECRET", CLIENT_SECRET)
    clients = [MACHINE | {"scopes": ["files:read", "deploy"]}, WEB_CLIENT]
    await deployment.start({"clients": clients}, rules=[{"tools": ["deploy"], "scopes": ["deploy"]}], unmatched="allow")
    client = Client(deployment.create_browser(), RESOURCE, "ci")
    client.secret = CLIENT_SECRET
    return client


async def request_token(client, **changes):
    return await client.post("token", grant_type="client_credentials", **changes)


async def test_client_credentials_listed_client_gets_assigned_scopes(deployment, machine, provider):
    metadata = (await machine.browser.get(f"{RESOURCE}/.well-known/openid-configuration")).json()
    assert "client_credentials" in metadata["grant_types_supported"]
    tokens = parse_success_response(await request_token(machine, auth=("ci", CLIENT_SECRET), client_secret=None))
    assert tokens["scope"] == "mcp files:read deploy" and "refresh_token" not in tokens
    assert await deployment.call_tool(tokens) == 200
    principal = deployment.app.calls[0].principal
    assert (principal.subject, principal.client, principal.claims["client_name"]) == (
        "client:ci",
        "ci",
        "Nightly build",
    )
    assert parse_success_response(await request_token(machine, scope="deploy"))["scope"] == "mcp deploy"
    assert get_oauth_error(await machine.post("revoke", token=tokens["access_token"])) == (
        400,
        "unsupported_token_type",
    )
    assert not provider.request_log


@pytest.mark.parametrize(
    ("changes", "expected_error"),
    [
        ({"client_secret": "wrong"}, "invalid_client"),
        ({"client_secret": None}, "invalid_client"),
        ({"client_id": "web"}, "unauthorized_client"),
        ({"resource": "https://other.example/mcp"}, "invalid_target"),
        ({"scope": "files:write"}, "invalid_scope"),
    ],
)
async def test_client_credentials_invalid_request_is_rejected(machine, changes, expected_error):
    assert get_oauth_error(await request_token(machine, **changes))[1] == expected_error


async def test_client_credentials_registered_client_is_rejected(deployment, machine):
    client = await deployment.register_client(token_endpoint_auth_method="client_secret_post")
    assert get_oauth_error(await request_token(client)) == (400, "unauthorized_client")


@pytest.mark.parametrize("clients", [[], [WEB_CLIENT | {"id": "ci"}], [MACHINE]])
async def test_client_credentials_token_after_client_or_scope_is_removed_is_rejected(deployment, machine, clients):
    tokens = parse_success_response(await request_token(machine))
    await deployment.start({"clients": clients})
    assert await deployment.call_tool(tokens) == 401
    assert not deployment.app.calls


async def test_user_gets_neither_scope_nor_subject_of_machine(machine, client, provider):
    assert (await client.login(scope="deploy"))["scope"] == "mcp"
    provider.users["alice"]["sub"] = "client:ci"
    assert await is_login_denied(client)


@pytest.mark.parametrize(
    ("client_settings", "message"),
    [
        ({"id": "ci", "grant_types": ["client_credentials"]}, "'secret_env' is required"),
        (MACHINE | {"redirect_uris": [REDIRECT_URI]}, 'requires "authorization_code"'),
        (MACHINE | {"grant_types": []}, "or both"),
        (WEB_CLIENT | {"scopes": ["mcp"]}, 'requires "client_credentials"'),
    ],
)
async def test_inconsistent_client_settings_are_rejected(deployment, client_settings, message):
    with pytest.raises(PolicyError, match=re.escape(message)):
        await deployment.start({"clients": [client_settings]})
