"""The behaviour specific to Google, Entra and GitHub, tested against fakes."""

import uuid

import httpx2
import pytest

from mcpguard.policy.broker import GITHUB, GOOGLE
from tests.broker.fakes import (
    INVALID_GRANT,
    PROVIDER_SECRET,
    FakeProvider,
    decode_claims,
    get_oauth_error,
    is_login_denied,
    parse_redirect_params,
    parse_success_response,
)

ENTRA = "https://login.microsoftonline.com/00000000-0000-0000-0000-000000000000/v2.0"


async def test_google_login_requests_offline_access(deployment, client):
    google = deployment.provider = FakeProvider(GOOGLE)
    google.metadata["scopes_supported"] = ["openid", "email", "profile"]
    google.id_token_changes = {"iss": "accounts.google.com"}
    await deployment.start({"upstream": "google"})
    client.browser = deployment.create_browser()
    parse_success_response(await client.refresh(await client.login()))
    params = google.get_requests("authorization")[0]
    assert (params["scope"], params["access_type"], params["prompt"]) == ("openid email profile", "offline", "consent")


@pytest.mark.parametrize("cloud", ["microsoftonline.com", "microsoftonline.us", "partner.microsoftonline.cn"])
async def test_entra_login_requires_xms_edov_and_skips_userinfo(deployment, client, cloud):
    entra = deployment.provider = FakeProvider(ENTRA.replace("microsoftonline.com", cloud))
    await deployment.start()
    client.browser = deployment.create_browser()
    assert await is_login_denied(client)
    entra.users["alice"]["xms_edov"] = True
    parse_success_response(await client.refresh(await client.login()))
    params = entra.get_requests("authorization")[0]
    assert "offline_access" in params["scope"] and "prompt" not in params and "code_challenge" in params
    assert not entra.get_requests("userinfo")
    assert entra.get_requests("token")[-1]["scope"] == "openid email profile offline_access"


async def test_entra_user_in_200_groups_has_small_token_and_all_groups(deployment, client, clock):
    entra = deployment.provider = FakeProvider(ENTRA)
    groups = entra.users["alice"]["groups"] = [str(uuid.uuid4()) for _ in range(200)]
    rules = [{"tools": ["work"], "when": f'"{groups[-1]}" in claims.groups'}]
    await deployment.start({"allow": True, "claims": ["name", "groups"]}, rules=rules, unmatched="deny", replicas=2)
    client.browser = deployment.create_browser()
    tokens = await client.login()
    assert len(tokens["access_token"]) < 2000 and decode_claims(tokens)["name"] == "Alice"
    assert [await deployment.call_tool(tokens) for _ in range(2)] == [200, 200]
    assert deployment.app.calls[-1].principal.claims["groups"] == groups
    parse_success_response(await client.post("revoke", token=tokens["refresh_token"]))
    clock.shift(31)
    assert [await deployment.call_tool(tokens) for _ in range(2)] == [401, 401]


async def test_entra_groups_overage_is_logged(deployment, client, caplog):
    entra = deployment.provider = FakeProvider(ENTRA)
    entra.id_token_changes = {"groups": None, "_claim_names": {"groups": "src1"}}
    await deployment.start({"allow": '"editors" in claims.groups'})
    client.browser = deployment.create_browser()
    assert await is_login_denied(client)
    assert "too many groups" in caplog.text


class FakeGitHub(FakeProvider):
    handle_authorize = FakeProvider.handle_authorization
    organizations = ({"id": 7, "login": "example"},)

    def handle_access_token(self, request, parameters):
        assert parameters["client_secret"] == PROVIDER_SECRET
        response = self.handle_token(request, parameters)
        return (
            {"error": "bad_refresh_token"} if isinstance(response, httpx2.Response) else response | {"id_token": None}
        )

    def handle_user(self, request, parameters):
        user = self.handle_userinfo(request, parameters)
        return user if isinstance(user, httpx2.Response) else {"id": 42, "login": user["sub"], "name": None}

    def handle_emails(self, request, parameters):
        return [
            {"email": "boss@example.com", "primary": False, "verified": False},
            {"email": "alice@example.org", "primary": True, "verified": self.users["alice"]["email_verified"]},
            {"email": "old@example.org", "primary": False, "verified": True},
        ]

    def handle_orgs(self, request, parameters):
        page_size, page_number = int(parameters["per_page"]), int(parameters["page"])
        return self.organizations[(page_number - 1) * page_size : page_number * page_size]


@pytest.fixture
async def github(deployment, client):
    deployment.provider = FakeGitHub(GITHUB)
    await deployment.start({"upstream": "github", "allow": '"7" in claims.org_ids', "claims": ["login", "email"]})
    client.browser = deployment.create_browser()
    return deployment.provider


async def test_github_claims_come_from_api(client, github):
    tokens = await client.login()
    claims = decode_claims(tokens)
    assert (claims["sub"], claims["login"], claims["email"]) == ("42", "alice", "alice@example.org")
    assert github.get_requests("authorize")[0]["scope"] == "user:email read:org"

    github.response_overrides["orgs"] = httpx2.Response(403, json=[])
    assert get_oauth_error(await client.refresh(tokens))[0] == 503
    github.response_overrides.clear()
    github.users["alice"]["email_verified"] = False
    tokens = parse_success_response(await client.refresh(tokens))
    assert "email" not in decode_claims(tokens)
    github.organizations = ()
    assert get_oauth_error(await client.refresh(tokens)) == INVALID_GRANT


@pytest.mark.parametrize("token_changes", [{}, {"refresh_token": None}])
async def test_github_revoked_token_revokes_grant(client, github, token_changes):
    github.token_changes = token_changes
    tokens = await client.login()
    github.issued_tokens.clear()
    assert get_oauth_error(await client.refresh(tokens)) == INVALID_GRANT


async def test_github_reclaimed_organization_name_is_denied(client, github):
    github.organizations = [{"id": 8, "login": "example"}]
    assert await is_login_denied(client)


async def test_github_organization_on_later_page_is_in_claims(deployment, client, github):
    await deployment.start({"upstream": "github", "allow": '"7" in claims.org_ids && "team-7" in claims.orgs'})
    github.organizations = [{"id": number, "login": f"team-{number}"} for number in range(250, 0, -1)]
    assert await deployment.call_tool(await client.login()) == 200


@pytest.mark.parametrize(
    ("issuer", "expected_params"),
    [
        ("https://id.example.com", {"prompt": "login consent", "login_hint": "bob"}),
        (GOOGLE, {"prompt": "select_account consent", "login_hint": "bob"}),
        (ENTRA, {"prompt": "select_account", "login_hint": "bob"}),
        (GITHUB, {"prompt": "select_account", "login": "bob"}),
    ],
)
async def test_prompt_and_login_hint_are_forwarded_in_provider_format(deployment, client, issuer, expected_params):
    deployment.provider = FakeProvider(issuer)
    await deployment.start()
    page = await client.request_authorization(prompt="consent select_account", login_hint="bob")
    assert (
        parse_redirect_params(await client.browser.submit_form(page, decision="allow")).items()
        >= expected_params.items()
    )
