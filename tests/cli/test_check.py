import secrets
from pathlib import Path

import pytest
from starlette.responses import Response

from mcpguard import Guard, PolicyError
from tests.support.findings import collect_findings, run_command
from tests.support.issuer import RESOURCE

POLICY_PATHS = sorted((Path(__file__).parents[2] / "policies").glob("*.toml"))
METADATA_PATH = "/.well-known/oauth-authorization-server"
OPENID_PATH = "/.well-known/openid-configuration"
INTROSPECTION = 'introspection = { client_id = "tests", client_secret_env = "CHECK_SECRET" }'
COGNITO_ISSUER = "https://cognito-idp.eu-west-1.amazonaws.com/eu-west-1_Example01"


@pytest.fixture
def write_policy(tmp_path):
    def write_file(issuer="https://id.example.com", settings="", *, resource=RESOURCE, top_level_settings=""):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.toml"
        path.write_text(f'resource = "{resource}"\n{top_level_settings}\n[[issuers]]\nurl = "{issuer}"\n{settings}')
        return path

    return write_file


@pytest.mark.parametrize("path", POLICY_PATHS, ids=lambda path: path.stem)
async def test_check_bundled_policy_passes(path):
    assert (await run_command("check", "--offline", "--strict", path)).exit_code == 0


async def test_check_invalid_policy_reports_same_error_as_guard(write_policy):
    path = write_policy(settings='audience = ["api://orders"]')
    with pytest.raises(PolicyError) as raised:
        Guard(Response(), path)
    findings = await collect_findings("check", "--offline", path, write_policy(), path.with_name("absent.toml"))
    assert [finding["code"] for finding in findings.all] == ["invalid_policy", "policy", "invalid_policy"]
    assert findings.status == 1 and str(raised.value) == f"{path}: {findings.all[0]['message']}"
    assert "issuers #1: unknown key 'audience'. Did you mean 'audiences'?" in findings.get_text("invalid_policy")


async def test_check_policy_without_issuer_warns_unless_own_verifiers(tmp_path, monkeypatch):
    (path := tmp_path / "policy.toml").write_text(f'resource = "{RESOURCE}"')
    findings = await collect_findings("check", path)
    assert (findings.status, findings.get_codes("warning")) == (0, {"no_issuer"})
    assert (await collect_findings("check", "--strict", "--own-verifiers", path)).status == 0
    monkeypatch.setenv("MCPGUARD_SECRET", "short")
    assert (await collect_findings("check", "--own-verifiers", path)).get_codes("error") == {"environment"}


async def test_check_broker_provider_uses_openid_discovery(tmp_path, issuer, monkeypatch):
    monkeypatch.setenv("MCPGUARD_SECRET", secrets.token_urlsafe(32))
    monkeypatch.setenv("CHECK_SECRET", "unused")
    (path := tmp_path / "policy.toml").write_text(
        f'resource = "{RESOURCE}"\nstore = "sqlite:///{tmp_path}/store.db"\n[broker]\nupstream = "{issuer.url}"\n'
        'client_id = "broker"\nclient_secret_env = "CHECK_SECRET"\nallow = true'
    )
    assert (await collect_findings("check", path)).get_codes("error") == {"no_discovery"} and issuer.requests == [
        OPENID_PATH
    ]
    issuer.documents[OPENID_PATH] = document = {"issuer": issuer.url}
    assert (await collect_findings("check", path)).get_codes("error") == {"no_keys", "no_code_flow"}
    document |= dict.fromkeys(("jwks_uri", "authorization_endpoint", "token_endpoint"), f"{issuer.url}/jwks")
    assert (await collect_findings("check", "--strict", path)).status == 0


async def test_check_offline_needs_no_network_or_secret(write_policy, issuer):
    path = write_policy(issuer.url, INTROSPECTION)
    assert (await collect_findings("check", "--offline", path)).status == 0 and not issuer.requests
    assert "CHECK_SECRET is not set" in (await collect_findings("check", path)).get_text("environment")


async def test_check_warning_fails_only_with_strict(write_policy):
    guid = "aaaaaaaa-0000-0000-0000-000000000001"
    path = write_policy(f"https://login.microsoftonline.com/{guid}/v2.0", f'provider = "entra"\naudiences = ["{guid}"]')
    findings = await collect_findings("check", "--offline", path)
    assert (findings.status, findings.get_codes("warning")) == (0, {"entra_scope_prefix"})
    assert (await collect_findings("check", "--offline", "--strict", path)).status == 1


async def test_check_dry_run_rule_adds_note(write_policy):
    path = write_policy(
        settings='[[rules]]\ntools = ["x"]\ndeny = true\nenforce = false', top_level_settings='unmatched = "allow"'
    )
    assert "rules #1" in (await collect_findings("check", "--offline", path)).get_text("trial")


async def test_check_oidc_provider_verifies_introspection_and_dpop(write_policy, oidc, monkeypatch):
    path = write_policy(oidc.url, INTROSPECTION)
    monkeypatch.setenv("CHECK_SECRET", oidc.client_secret)
    findings = await collect_findings("check", "--strict", path)
    assert findings.get_codes("ok") == {
        "policy",
        "discovery",
        "keys",
        "introspection",
        "pkce",
        "rfc9207",
        "registration",
    }
    assert findings.status == 0
    monkeypatch.setenv("CHECK_SECRET", "wrong-secret")
    assert (await collect_findings("check", path)).get_codes("error") == {"no_introspection"}
    assert (await collect_findings("check", write_policy(oidc.url, 'dpop = "required"'))).get_codes("error") == {
        "no_dpop"
    }


async def test_check_issuer_accepting_random_token_is_error(write_policy, issuer, monkeypatch):
    monkeypatch.setenv("CHECK_SECRET", "unused")
    issuer.documents[METADATA_PATH]["introspection_endpoint"] = f"{issuer.url}/introspect"
    issuer.documents["/introspect"] = {"active": True}
    assert "a random token is active" in (
        await collect_findings("check", write_policy(issuer.url, INTROSPECTION))
    ).get_text("no_introspection")


async def test_check_missing_client_features_are_warnings(write_policy, issuer):
    findings = await collect_findings("check", write_policy(issuer.url))
    assert (findings.status, findings.get_codes("warning")) == (
        0,
        {"no_code_flow", "no_pkce", "no_rfc9207", "no_registration"},
    )


async def test_check_issuer_with_trailing_slash_reports_difference(write_policy, issuer):
    findings = await collect_findings("check", write_policy(f"{issuer.url}/"))
    assert (findings.status, findings.get_codes("error")) == (1, {"issuer_mismatch"})
    assert "the only difference is a trailing slash" in findings.get_text("issuer_mismatch")


@pytest.mark.parametrize(
    ("path", "document", "expected_code"),
    [
        (METADATA_PATH, None, "no_discovery"),
        ("/jwks", None, "no_keys"),
        ("/jwks", {"keys": "none"}, "no_keys"),
        ("/jwks", {"keys": [{"kty": "oct", "k": "AAAA"}]}, "no_usable_key"),
    ],
)
async def test_check_missing_metadata_or_keys_is_error(write_policy, issuer, path, document, expected_code):
    issuer.documents[path] = document
    findings = await collect_findings("check", write_policy(issuer.url))
    assert (findings.status, findings.get_codes("error")) == (1, {expected_code})


async def test_check_jwks_url_makes_discovery_optional(write_policy, issuer):
    findings = await collect_findings("check", write_policy(f"{issuer.url}/realm", f'jwks_url = "{issuer.url}/jwks"'))
    assert (findings.status, findings.get_codes("warning")) == (0, {"no_discovery"}) and "keys" in findings.get_codes(
        "ok"
    )


async def test_check_multi_tenant_issuer_checks_each_tenant_and_advertised_server(write_policy, issuer):
    for tenant, name in ("a", "a"), ("all", "{tenantid}"):
        document = {"issuer": f"{issuer.url}/{name}", "jwks_uri": f"{issuer.url}/jwks"}
        issuer.documents[f"{METADATA_PATH}/{tenant}"] = document
    path = write_policy(issuer.url + "/{tenantid}", f'tenants = ["a", "b"]\nadvertise = "{issuer.url}/all"')
    findings = await collect_findings("check", path)
    assert [(finding["subject"].removeprefix(issuer.url), finding["code"]) for finding in findings.all[1:]] == [
        ("/a", "discovery"),
        ("/a", "keys"),
        ("/b", "no_discovery"),
        ("/all", "issuer_mismatch"),
    ]


SHARED_AUDIENCE = 'audiences = ["api://default"]\n'


@pytest.mark.parametrize(
    ("issuer", "first_settings", "second_settings", "expected_text"),
    [
        ("https://id.example.com", "", "", None),
        ("https://id.example.com", SHARED_AUDIENCE, SHARED_AUDIENCE, "audience api://default"),
        ("https://id.example.com", "", f'audiences = ["{RESOURCE}/"]', f"audience {RESOURCE}"),
        ("https://id.example.com", SHARED_AUDIENCE + 'clients = ["a"]', SHARED_AUDIENCE, "audience api://default"),
        ("https://id.example.com", SHARED_AUDIENCE + 'clients = ["a"]', SHARED_AUDIENCE + 'clients = ["b"]', None),
        (
            "https://id.example.com/{tenantid}",
            SHARED_AUDIENCE + 'tenants = ["a"]',
            SHARED_AUDIENCE + 'tenants = ["b"]',
            None,
        ),
        (
            COGNITO_ISSUER,
            'provider = "cognito"\nclients = ["a", "b"]',
            'provider = "cognito"\nclients = ["b"]',
            "client b",
        ),
        (COGNITO_ISSUER, 'provider = "cognito"\nclients = ["a"]', 'provider = "cognito"\nclients = ["b"]', None),
    ],
)
async def test_check_multiple_policies_reports_shared_tokens(
    write_policy, issuer, first_settings, second_settings, expected_text
):
    paths = (
        write_policy(issuer, first_settings),
        write_policy(issuer, second_settings, resource="https://billing.example.com/mcp"),
    )
    findings = await collect_findings("check", "--offline", *paths)
    if expected_text:
        assert findings.status == 1 and expected_text in findings.get_text("shared_tokens")
    else:
        assert findings.status == 0 and "separate" in findings.get_codes("ok")


async def test_check_policy_trusting_another_broker_reports_shared_tokens(write_policy, tmp_path):
    resource = "http://127.0.0.1:8000/mcp"
    (broker := tmp_path / "broker.toml").write_text(f'resource = "{resource}"\n[broker]\nupstream = "development"')
    findings = await collect_findings(
        "check", "--offline", broker, write_policy(resource, f'audiences = ["{resource}"]')
    )
    assert findings.get_codes("error") == {"shared_tokens"}


async def test_check_policies_with_same_resource_warns(write_policy):
    findings = await collect_findings("check", "--offline", write_policy(), write_policy())
    assert (findings.status, findings.get_codes("warning")) == (0, {"same_resource"})


async def test_check_text_output_includes_finding_code(tmp_path):
    assert "[invalid_policy]" in (await run_command("check", "--offline", str(tmp_path / "missing.toml"))).output


async def test_check_metadata_url_appended_to_issuer_path_warns(write_policy, issuer):
    url = f"{issuer.url}/o"
    issuer.documents[f"/o{METADATA_PATH}"] = issuer.documents.pop(METADATA_PATH) | {"issuer": url}
    findings = await collect_findings("check", write_policy(url))
    assert findings.status == 0 and f"{issuer.url}{METADATA_PATH}/o" in findings.get_text("nonstandard_metadata_url")
