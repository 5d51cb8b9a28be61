"""Who a token identifies: subject claims, immutable ids, and issuers that anyone can get a token from."""

from pathlib import Path

import pytest

from mcpguard import Guard, InvalidHandle, Policy, PolicyError, open_handle, seal_handle
from mcpguard.testing import sandbox
from tests.support.asgi import send_rpc
from tests.support.issuer import RESOURCE

GITHUB = "https://token.actions.githubusercontent.com"
OKTA = "https://example.okta.com/oauth2/default"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"url": "https://accounts.google.com"}, "anyone with an account"),
        ({"url": GITHUB + "/"}, 'tenant_claim = "repository_owner_id"'),
        ({"url": "https://agent.buildkite.com", "audiences": ["orders"]}, "anyone with an account"),
        ({"url": "https://app.terraform.io", "tenant_claim": "aud", "tenants": ["a"]}, "anyone with an account"),
        ({"url": GITHUB, "tenant_claim": "repository_owner", "tenants": ["acme"]}, "not an immutable id"),
        ({"url": "https://gitlab.com", "tenant_claim": "namespace_path", "tenants": ["acme"]}, "not an immutable id"),
    ],
)
def test_shared_issuer_without_restriction_is_rejected(settings, message):
    with pytest.raises(PolicyError, match=message):
        Policy(resource=RESOURCE, issuers=[settings])


@pytest.mark.parametrize(
    "settings", [{"clients": ["100"]}, {"tenant_claim": "sub", "tenants": ["100"]}], ids=["clients", "tenants"]
)
async def test_google_issuer_accepts_only_listed_service_account(app, settings):
    guard = Guard(app, resource=RESOURCE, issuers=[{"url": "https://accounts.google.com", **settings}])
    async with sandbox(guard) as environment:
        app.calls.clear()  # The lifespan.
        for account, status in ("200", 401), ("100", 200):
            token = environment.token(sub=account, azp=account, client_id=None)
            assert (await send_rpc(guard, "ping", token=token)).status == status
    assert len(app.calls) == 1


async def test_github_actions_policy_rejects_reclaimed_owner_name(app):
    guard = Guard(app, Path(__file__).parents[2] / "policies/github-actions.toml")
    claims = {"sub": "repo:acme/orders:ref:refs/heads/main", "repository_id": "7", "client_id": None, "scope": None}
    async with sandbox(guard) as environment:
        app.calls.clear()  # The lifespan.
        for owner_id, status in ("2000002", 401), ("1000001", 200):
            token = environment.token(repository_owner_id=owner_id, **claims)
            assert (await send_rpc(guard, "ping", token=token)).status == status
    assert [call.principal.subject for call in app.calls] == ["7"]


@pytest.mark.parametrize(
    ("claims", "subject"),
    [({"uid": "u1", "name": "a"}, "u1"), ({"name": "a"}, "a"), ({"uid": 7}, "7"), ({"sub": "app"}, "app")],
)
async def test_subject_claims_first_present_claim_is_subject(new_guard, app, issuer, claims, subject):
    guard = new_guard(issuers=[{"url": issuer.url, "subject_claims": ["uid", "name"]}])
    await send_rpc(guard, "ping", token=issuer.create_token(**claims))
    assert app.calls[0].principal.subject == subject


async def test_subject_claims_absent_from_user_token_is_rejected(new_guard, app, issuer):
    guard = new_guard(issuers=[{"url": issuer.url, "subject_claims": ["uid"]}])
    assert (await send_rpc(guard, "ping", token=issuer.create_token())).status_and_reason == (401, "missing_claim")
    assert not app.calls


@pytest.fixture
def run_as(app, with_secret):
    """`await run_as(issuer_settings, claims, function)` returns the result of `function` inside a request."""

    async def run(settings, claims, function):
        guard = Guard(app, resource=RESOURCE, issuers=[{"url": OKTA, **settings}])
        app.handler = lambda call: {"value": function()}
        async with sandbox(guard) as environment:
            return (await send_rpc(guard, "ping", token=environment.token(**claims))).result["value"]

    return run


@pytest.mark.parametrize("settings", [{"provider": "okta"}, {"provider": "okta", "subject_claims": ["uid"]}])
async def test_okta_handle_follows_user_id_and_earlier_handle_still_opens(run_as, settings):
    alice = {"sub": "alice@example.com", "uid": "00u1"}
    earlier_handle = await run_as({}, alice, lambda: seal_handle("earlier"))
    assert await run_as(settings, alice, lambda: open_handle(earlier_handle)) == "earlier"

    handle = await run_as(settings, alice, lambda: seal_handle("value"))
    assert await run_as(settings, alice | {"sub": "renamed@example.com"}, lambda: open_handle(handle)) == "value"
    for login in "alice@example.com", "00u1":
        with pytest.raises(InvalidHandle):
            await run_as(settings, {"sub": login, "uid": "00u2"}, lambda: open_handle(handle))
