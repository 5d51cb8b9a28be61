"""Test each bundled provider policy against tokens in the format that the provider documents."""

import time
from dataclasses import dataclass, field, replace
from pathlib import Path

import httpx2
import pytest

from mcpguard import Policy, PolicyError
from mcpguard.middleware.challenges import ChallengeBuilder
from mcpguard.policy.presets import PRESETS
from mcpguard.wire.errors import InvalidToken
from tests.support.asgi import send_http, send_rpc
from tests.support.guards import build_stack
from tests.support.issuer import RESOURCE, build_public_jwk, get_rsa_key, sign_jwt

POLICIES = Path(__file__).parents[2] / "policies"
OTHER_API = "https://billing.example.com/mcp"
TENANT, SECOND_TENANT, UNLISTED_TENANT = (f"aaaaaaaa-0000-0000-0000-00000000000{n}" for n in "123")
API, OTHER_APP, CLIENT = (f"cccccccc-0000-0000-0000-00000000000{n}" for n in "123")
ENTRA = "https://login.microsoftonline.com"
AUTHENTIK_CLIENT = "ExampleClientId0000000000000000000000001"
PROJECT = "200000000000000001"
ZITADEL_ROLES = f"urn:zitadel:iam:org:project:{PROJECT}:roles"


@dataclass
class TokenFixture:
    """The claims of a provider's access token, and the principal that they are expected to produce.

    `id_token` and `other_api` override claims of `access`. The ID token has this server's audience, so only the
    token type check can reject it.
    """

    access: dict
    id_token: dict
    other_api: dict
    other_tenant: str
    subject: str = "alice"
    client: str | None = CLIENT
    scopes: set = field(default_factory=lambda: {"mcp"})
    roles: list | None = None


ENTRA_V2 = TokenFixture(
    {"iss": f"{ENTRA}/{TENANT}/v2.0", "aud": API, "azp": CLIENT, "azpacr": "0", "scp": "mcp", "tid": TENANT}
    | {"roles": ["admin"], "oid": "0", "uti": "fqiB", "ver": "2.0"},
    id_token={"azp": None, "azpacr": None, "scp": None, "roles": ["mcp"]},
    other_api={"aud": OTHER_APP},
    other_tenant=f"{ENTRA}/{UNLISTED_TENANT}/v2.0",
    roles=["admin"],
)
TOKEN_FIXTURES = {
    "entra": ENTRA_V2,
    "entra-multi-tenant": replace(
        ENTRA_V2, access=ENTRA_V2.access | {"iss": f"{ENTRA}/{SECOND_TENANT}/v2.0", "tid": SECOND_TENANT}
    ),
    "entra-v1": TokenFixture(
        {"iss": f"https://sts.windows.net/{TENANT}/", "aud": f"api://{API}", "appid": CLIENT, "appidacr": "0"}
        | {"scp": "mcp", "tid": TENANT, "amr": ["pwd"], "ver": "1.0"},
        id_token={"aud": API, "appid": None, "appidacr": None, "scp": None},
        other_api={"aud": f"api://{OTHER_APP}"},
        other_tenant=f"https://sts.windows.net/{UNLISTED_TENANT}/",
        roles=[],
    ),
    "auth0": TokenFixture(
        {"iss": "https://example.eu.auth0.com/", "aud": [RESOURCE, "https://example.eu.auth0.com/userinfo"]}
        | {"azp": CLIENT, "scope": "openid mcp", "permissions": ["mcp", "files:write"]},
        id_token={"aud": RESOURCE, "azp": None, "scope": None, "permissions": None, "nonce": "n", "sid": "s"},
        other_api={"aud": [OTHER_API, "https://example.eu.auth0.com/userinfo"]},
        other_tenant="https://other.eu.auth0.com/",
        scopes={"openid", "mcp"},
        roles=["mcp", "files:write"],
    ),
    "okta": TokenFixture(
        {"iss": "https://example.okta.com/oauth2/aus0000000000000001", "aud": RESOURCE, "ver": 1, "jti": "AT.0mP4"}
        | {"cid": CLIENT, "uid": "00u1", "scp": ["mcp"], "auth_time": 1},
        id_token={"jti": "ID.radC", "cid": None, "uid": None, "scp": None, "amr": ["pwd"], "idp": "00o1"},
        other_api={"aud": "api://default"},
        other_tenant="https://other.okta.com/oauth2/aus0000000000000001",
        subject="00u1",
        roles=[],
    ),
    "keycloak": TokenFixture(
        {"iss": "https://id.example.com/realms/main", "aud": [RESOURCE, "account"], "typ": "Bearer", "azp": CLIENT}
        | {"scope": "mcp", "sid": "s", "realm_access": {"roles": ["admin"]}},
        id_token={"typ": "ID", "scope": None, "realm_access": None},
        other_api={"aud": "account"},
        other_tenant="https://id.example.com/realms/other",
        roles=["admin"],
    ),
    "cognito": TokenFixture(
        {"iss": "https://cognito-idp.eu-west-1.amazonaws.com/eu-west-1_Example01", "client_id": "1example23456789"}
        | {"token_use": "access", "scope": f"{RESOURCE}/mcp", "username": "alice", "cognito:groups": ["admin"]},
        id_token={"token_use": "id", "aud": RESOURCE, "client_id": None, "scope": None},
        other_api={"aud": OTHER_API},
        other_tenant="https://cognito-idp.eu-west-1.amazonaws.com/eu-west-1_Other0001",
        client="1example23456789",
        roles=["admin"],
    ),
    "kubernetes": TokenFixture(
        {"iss": "https://oidc.cluster.example.com", "aud": ["orders-mcp"], "sub": "system:serviceaccount:agents:bot"}
        | {"kubernetes.io": {"namespace": "agents", "serviceaccount": {"name": "bot", "uid": "e6a8680e"}}},
        id_token={"kubernetes.io": None},
        other_api={"aud": ["https://kubernetes.default.svc.cluster.local"]},
        other_tenant="https://oidc.other.example.com",
        subject="system:serviceaccount:agents:bot",
        client=None,
        scopes=set(),
    ),
    "workos": TokenFixture(
        {"iss": "https://example.authkit.app", "aud": RESOURCE, "client_id": CLIENT, "org_id": "org_01"}
        | {"sid": "app_consent_01", "scope": "openid", "jti": "01JQ"},
        id_token={"client_id": None, "scope": None, "sid": None, "nonce": "n", "email": "alice@example.com"},
        other_api={"aud": "client_123456789"},
        other_tenant="https://other.authkit.app",
        scopes={"openid"},
    ),
    "authentik": TokenFixture(
        {"iss": "https://id.example.com/application/o/mcp/", "aud": AUTHENTIK_CLIENT, "azp": AUTHENTIK_CLIENT}
        | {"uid": "u", "nonce": "n", "auth_time": 1, "groups": ["authentik Admins"]},
        id_token={"azp": None, "uid": None},
        other_api={"aud": "Other", "azp": "Other"},
        other_tenant="https://id.example.com/application/o/other/",
        client=AUTHENTIK_CLIENT,
        scopes=set(),
        roles=["authentik Admins"],
    ),
    "zitadel": TokenFixture(
        {"iss": "https://example.zitadel.cloud", "aud": [CLIENT, PROJECT], "client_id": CLIENT, "jti": "V2_1-at_2"}
        | {ZITADEL_ROLES: {"mcp": {"100000000000000001": "example.zitadel.cloud"}}},
        id_token={"jti": None, "azp": CLIENT, "amr": ["pwd"], "auth_time": 1, "sid": "s"},
        other_api={"aud": [CLIENT, "200000000000000002"]},
        other_tenant="https://other.zitadel.cloud",
        roles=["mcp"],
    ),
}
parametrize_providers = pytest.mark.parametrize("name", TOKEN_FIXTURES)


class Deployment:
    """A provider policy with a mock HTTP transport. One key signs for all tenants, as in Entra."""

    def __init__(self, app, name, **overrides):
        self.fixture = TOKEN_FIXTURES[name]
        self.requests = []
        policy = Policy.load(POLICIES / f"{name}.toml")
        self.app = build_stack(
            app, policy.replace(issuers=[policy.issuers[0].replace(**overrides)]), self._create_http_client
        )

    async def list_tools(self, overrides=None):
        claims = {"sub": "alice", "exp": int(time.time()) + 600} | self.fixture.access | (overrides or {})
        return await send_rpc(
            self.app, "tools/list", token=sign_jwt(claims, get_rsa_key("provider"), "RS256", {"kid": "k"})
        )

    async def get_metadata(self):
        return (await send_http(self.app, "GET", "/.well-known/oauth-protected-resource/mcp")).messages[0]

    async def _create_http_client(self):
        return httpx2.AsyncClient(transport=httpx2.MockTransport(self._handle_request))

    def _handle_request(self, request):
        url = str(request.url)
        self.requests.append(url)
        if url.endswith("/keys"):
            return httpx2.Response(200, json={"keys": [build_public_jwk(get_rsa_key("provider"), "k")]})
        issuer = self.fixture.access["iss"]
        if url == issuer.removesuffix("/") + "/.well-known/openid-configuration":
            return httpx2.Response(200, json={"issuer": issuer, "jwks_uri": f"{issuer}/keys"})
        return httpx2.Response(404)


def test_presets_all_have_tested_policy():
    assert {Policy.load(POLICIES / f"{name}.toml").issuers[0].provider for name in TOKEN_FIXTURES} == set(PRESETS)


@parametrize_providers
async def test_provider_access_token_is_accepted(app, name):
    fixture = TOKEN_FIXTURES[name]
    assert (await Deployment(app, name).list_tools()).status == 200
    principal = app.calls[0].principal
    assert principal.identity == (fixture.access["iss"], fixture.subject, fixture.client)
    assert principal.scopes == fixture.scopes
    assert principal.claims.get("roles") == fixture.roles


@parametrize_providers
async def test_provider_id_token_is_rejected(app, name):
    deployment, id_token = Deployment(app, name), TOKEN_FIXTURES[name].id_token
    assert (await deployment.list_tools(id_token)).status_and_reason == (401, "not_an_access_token")
    assert (await deployment.list_tools(id_token | {"aud": CLIENT})).status_and_reason == (401, "wrong_audience")
    assert not app.calls


@parametrize_providers
async def test_provider_token_for_other_api_is_rejected(app, name):
    assert (await Deployment(app, name).list_tools(TOKEN_FIXTURES[name].other_api)).status_and_reason == (
        401,
        "wrong_audience",
    )
    assert not app.calls


@parametrize_providers
async def test_provider_token_of_other_tenant_is_rejected_without_request(app, name):
    deployment = Deployment(app, name)
    assert (await deployment.list_tools({"iss": TOKEN_FIXTURES[name].other_tenant})).status_and_reason == (
        401,
        "unknown_issuer",
    )
    assert not app.calls and not deployment.requests


@pytest.mark.parametrize("name", sorted(TOKEN_FIXTURES.keys() - {"cognito"}))
async def test_provider_listed_client_does_not_replace_audience(app, name):
    deployment = Deployment(app, name, clients=[TOKEN_FIXTURES[name].client or CLIENT])
    assert (await deployment.list_tools({"aud": None})).status_and_reason == (401, "wrong_audience")
    assert not app.calls


async def test_cognito_token_without_audience_is_validated_by_client(app):
    deployment = Deployment(app, "cognito")
    assert (await deployment.list_tools({"client_id": "another"})).status_and_reason == (401, "unknown_client")
    assert (await deployment.list_tools({"client_id": None})).status_and_reason == (401, "unknown_client")
    assert (await deployment.list_tools({"aud": []})).status_and_reason == (401, "wrong_audience")
    assert (await deployment.list_tools({"scope": f"{OTHER_API}/mcp"})).status_and_reason == (403, "insufficient_scope")
    assert not app.calls
    assert (await deployment.list_tools({"aud": RESOURCE})).status == 200


async def test_entra_roles_are_scopes_only_without_scp_claim(app):
    deployment = Deployment(app, "entra")
    assert (await deployment.list_tools({"scp": "other", "roles": ["mcp.app"]})).status_and_reason == (
        403,
        "insufficient_scope",
    )
    assert (await deployment.list_tools({"scp": "", "roles": ["mcp.app"]})).status_and_reason == (
        403,
        "nothing_granted",
    )
    assert (await deployment.list_tools({"scp": None, "roles": None})).status_and_reason == (403, "nothing_granted")
    assert not app.calls
    assert (await deployment.list_tools({"scp": None, "roles": ["mcp.app"]})).status == 200


async def test_zitadel_roles_of_other_project_grant_no_scopes(app):
    other_project_roles = {
        ZITADEL_ROLES: None,
        "urn:zitadel:iam:org:project:roles": {"mcp": {"9": "other.zitadel.cloud"}},
    }
    assert (await Deployment(app, "zitadel").list_tools(other_project_roles)).status_and_reason == (
        403,
        "nothing_granted",
    )
    assert not app.calls


@pytest.mark.parametrize("name", ["auth0", "workos"])
async def test_provider_unlisted_organization_is_rejected(app, name):
    deployment = Deployment(app, name, tenants=["org_01"])
    for organization in "org_02", None, ["org_01"]:
        assert (await deployment.list_tools({"org_id": organization})).status_and_reason == (401, "unknown_tenant")
    assert not app.calls
    assert (await deployment.list_tools({"org_id": "org_01"})).status == 200


async def test_kubernetes_token_of_unlisted_namespace_is_rejected(app):
    reply = await Deployment(app, "kubernetes").list_tools({"kubernetes.io": {"namespace": "default"}})
    assert reply.status_and_reason == (401, "unknown_tenant")
    assert not app.calls


def test_kubernetes_api_server_audience_is_rejected(app):
    with pytest.raises(PolicyError, match="tokens for other APIs"):
        Deployment(app, "kubernetes", audiences=["https://kubernetes.default.svc.cluster.local"])


async def test_entra_tenant_placeholder_as_issuer_is_rejected(app):
    deployment = Deployment(app, "entra-multi-tenant")
    assert (await deployment.list_tools({"iss": ENTRA + "/{tenantid}/v2.0"})).status_and_reason == (
        401,
        "unknown_issuer",
    )
    assert not app.calls and not deployment.requests


async def test_entra_v1_fetches_keys_per_tenant(app):
    deployment = Deployment(
        app, "entra-v1", url="https://sts.windows.net/{tenantid}/", tenants=[UNLISTED_TENANT, TENANT]
    )
    assert (await deployment.list_tools()).status == 200
    assert deployment.requests == [f"{ENTRA}/{TENANT}/discovery/keys"]


@pytest.mark.parametrize(
    ("name", "server", "scopes"),
    [
        ("entra", f"{ENTRA}/{TENANT}/v2.0", f"{RESOURCE}/mcp"),
        ("entra-v1", f"{ENTRA}/{TENANT}/v2.0", f"{RESOURCE}/mcp"),
        ("entra-multi-tenant", f"{ENTRA}/organizations/v2.0", f"{RESOURCE}/mcp"),
        ("auth0", "https://example.eu.auth0.com/", "mcp"),
        (
            "zitadel",
            "https://example.zitadel.cloud",
            f"urn:zitadel:iam:org:project:role:mcp urn:zitadel:iam:org:project:id:{PROJECT}:aud "
            "urn:zitadel:iam:org:projects:roles",
        ),
    ],
)
async def test_provider_metadata_advertises_authorization_server_and_scopes(app, name, server, scopes):
    deployment = Deployment(app, name)
    metadata = await deployment.get_metadata()
    assert (metadata["authorization_servers"], metadata["scopes_supported"]) == ([server], scopes.split())
    assert f'scope="{scopes}"' in (await send_rpc(deployment.app, "tools/list")).headers["www-authenticate"]


def test_challenge_description_is_sanitized():
    challenges = ChallengeBuilder(Policy(resource=RESOURCE), "https://mcp.example.com/metadata", ["Bearer"])
    [challenge] = challenges(InvalidToken("malformed_token", 'a" scope="admin\r\n'))
    assert b'error_description="a? scope=?admin??",' in challenge


async def test_entra_wrong_token_version_logs_hint(app, caplog):
    await Deployment(app, "entra").list_tools(TOKEN_FIXTURES["entra-v1"].access)
    assert "requestedAccessTokenVersion" in caplog.text


async def test_issuer_missing_trailing_slash_logs_hint(app, caplog):
    await Deployment(app, "auth0").list_tools({"iss": "https://example.eu.auth0.com"})
    assert "the only difference is a trailing slash" in caplog.text


async def test_issuer_claim_settings_support_provider_without_preset(app, issuer, new_guard):
    claim_settings = {
        "scope_claims": ["ext.grants"],
        "role_claims": ["https://example.com/roles"],
        "client_claims": ["app"],
    }
    guard = new_guard(issuers=[{"url": issuer.url, "access_token_marks": ["kind=api"], **claim_settings}])
    claims = {"ext": {"grants": ["read"]}, "https://example.com/roles": "no admin", "app": "cli", "roles": ["forged"]}
    assert (await send_rpc(guard, "ping", token=issuer.create_token(kind="id2", **claims))).status_and_reason == (
        401,
        "not_an_access_token",
    )
    assert (await send_rpc(guard, "ping", token=issuer.create_token(kind="api", **claims))).status == 200
    [call] = app.calls
    assert (call.principal.scopes, call.principal.client) == ({"read"}, "cli")
    assert call.principal.claims["roles"] == ["no admin"]


INTROSPECTION = {"client_id": "id", "client_secret_env": "SECRET"}
GENERIC_ISSUER = {"url": "https://id.example.com"}
MULTI_TENANT_ISSUER = {"provider": "entra", "url": ENTRA + "/{tenantid}/v2.0", "audiences": [API]}


@pytest.mark.parametrize(
    ("issuers", "expected_message"),
    [
        ([GENERIC_ISSUER | {"provider": "keycloack"}], "Did you mean 'keycloak'"),
        ([GENERIC_ISSUER | {"provider": "google"}], "broker"),
        ([GENERIC_ISSUER | {"provider": "auth0"}], "with the trailing slash"),
        ([GENERIC_ISSUER | {"provider": "okta"}], "org server"),
        ([GENERIC_ISSUER | {"provider": "zitadel"}], "the project's id"),
        ([MULTI_TENANT_ISSUER], "list the tenants"),
        ([MULTI_TENANT_ISSUER | {"tenants": ["*"]}], "no wildcard"),
        ([MULTI_TENANT_ISSUER | {"tenants": ["common"]}], "the tenant's id"),
        ([MULTI_TENANT_ISSUER | {"tenants": ["a/../b"]}], "not valid in a URL"),
        ([MULTI_TENANT_ISSUER | {"tenants": [TENANT], "audiences": [RESOURCE]}], "application .client. id"),
        (
            [MULTI_TENANT_ISSUER | {"tenants": [TENANT]}, MULTI_TENANT_ISSUER | {"url": f"{ENTRA}/{TENANT}/v2.0"}],
            "listed twice",
        ),
        ([MULTI_TENANT_ISSUER | {"url": f"{ENTRA}/common/v2.0"}], "list `tenants`"),
        ([{"provider": "cognito", "url": TOKEN_FIXTURES["cognito"].access["iss"]}], "list the clients"),
        ([GENERIC_ISSUER | {"tenants": ["acme"]}], "tenant cannot be determined"),
        ([GENERIC_ISSUER | {"tenants": [], "tenant_claim": "org"}], "would admit everyone"),
        ([{"url": "https://id.example.com/realms/main", "audiences": ["account"]}], "tokens for other APIs"),
        ([GENERIC_ISSUER | {"audiences": ["https://example.auth0.com/userinfo"]}], "tokens for other APIs"),
        ([GENERIC_ISSUER | {"access_token_marks": ["cid", "sub"]}], "ID tokens have 'sub' too"),
        *(
            (
                [GENERIC_ISSUER | {"introspection": INTROSPECTION | {"token_prefix": prefix}}, {"url": ENTRA}],
                "every JWT begins",
            )
            for prefix in ("e", "eyJhbGc")
        ),
        ([{"url": "https://id.example.com?p=sign-in"}], "not a document's address"),
        (
            [GENERIC_ISSUER | {"introspection": INTROSPECTION | {"token_prefix": "at_*"}}],
            "literal prefix with no wildcard",
        ),
        ([MULTI_TENANT_ISSUER | {"tenants": [TENANT], "introspection": INTROSPECTION}], "does not identify its tenant"),
        ([GENERIC_ISSUER | {"jwks_url": "https://id.example.com/{tenantid}/keys"}], "requires it in `url` too"),
        ([GENERIC_ISSUER | {"clients": []}], "would admit everyone"),
        ([GENERIC_ISSUER | {"tenant_claim": "org"}], "restricts nothing"),
        (
            [GENERIC_ISSUER | {"introspection": INTROSPECTION | {"client_secret_env": "hunter2"}}],
            "name an environment variable",
        ),
        ([GENERIC_ISSUER | {"introspection": INTROSPECTION | {"remember": "1h"}}], "a revoked token"),
        (
            [GENERIC_ISSUER | {"introspection": INTROSPECTION}, {"url": "https://other.example.com"}],
            "Set introspection's token_prefix",
        ),
        (
            [
                GENERIC_ISSUER | {"introspection": INTROSPECTION | {"token_prefix": ""}},
                {"url": "https://other.example.com", "introspection": INTROSPECTION | {"token_prefix": "at_"}},
            ],
            "could be either issuer's",
        ),
    ],
)
def test_issuer_invalid_settings_raise_policy_error(issuers, expected_message):
    with pytest.raises(PolicyError, match=expected_message):
        Policy(resource=RESOURCE, issuers=issuers)


def test_issuer_jwt_introspection_requires_single_issuer():
    issuers = [GENERIC_ISSUER | {"introspection": INTROSPECTION | {"token_prefix": "ey"}}]
    policy = Policy(resource="http://127.0.0.1:8000/mcp", issuers=issuers)
    with pytest.raises(PolicyError, match="every JWT begins"):
        policy.replace(broker={"upstream": "development"})


def test_issuer_generic_audience_of_other_provider_is_accepted():
    assert Policy(resource=RESOURCE, issuers=[GENERIC_ISSUER | {"audiences": ["account"]}]).issuers[0].audiences == (
        "account",
    )
