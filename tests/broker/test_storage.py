"""Restarts, replicas, secret rotation and storage limits."""

import asyncio
import sqlite3
from contextlib import closing

import jwt
import redis

from mcpguard.broker import grants
from mcpguard.resources import get_default_broker_database
from tests.broker.fakes import INVALID_GRANT, SECRET, FakeProvider, get_oauth_error, parse_success_response
from tests.support.issuer import RESOURCE

NEW_SECRET = "the second secret of over thirty-two characters"


def count_stored_records():
    with closing(sqlite3.connect(get_default_broker_database())) as database:
        return database.execute("SELECT count(*) FROM records").fetchone()[0]


async def test_login_survives_restart_at_each_step(deployment, client):
    page = await client.request_authorization()
    await deployment.start()
    callback = await client.browser.follow_login(page, "/oauth/callback")
    await deployment.start()
    code = (await client.browser.follow_login(callback)).next_request.url.params["code"]
    await deployment.start()
    tokens = parse_success_response(await client.redeem_code(code))
    await deployment.start()
    assert await deployment.call_tool(tokens) == 200
    parse_success_response(await client.refresh(tokens))
    assert (await client.request_authorization()).status_code == 303


async def test_login_works_across_replicas(deployment, client, redis_server, clock):
    await deployment.start(replicas=3, store=redis_server.url)
    first = await client.login()
    second = parse_success_response(await client.refresh(first))
    assert await deployment.call_tool(second) == 200
    clock.shift(601)
    assert get_oauth_error(await client.refresh(first)) == INVALID_GRANT
    assert get_oauth_error(await client.refresh(second)) == INVALID_GRANT
    assert not get_default_broker_database().exists()


async def test_store_outage_fails_broker_requests_but_not_access_tokens(deployment, client, redis_server, clock):
    await deployment.start(store=redis_server.url)
    tokens, revoked = await client.login(), await client.login()
    parse_success_response(await client.post("revoke", token=revoked["refresh_token"]))
    assert await deployment.call_tool(tokens) == 200
    redis_server.stop()
    clock.shift(60)
    assert get_oauth_error(await client.refresh(tokens)) == (503, "temporarily_unavailable")
    assert (await client.authorize())["error"] == "temporarily_unavailable"
    assert (await deployment.call_tool(tokens), await deployment.call_tool(revoked)) == (200, 401)


async def test_keys_rotate_with_secret(deployment, client, monkeypatch):
    active, idle = await client.login(), await client.login()
    monkeypatch.setenv("MCPGUARD_SECRET", f"{NEW_SECRET},{SECRET}")
    await deployment.start()
    assert await deployment.call_tool(active) == 200
    active = parse_success_response(await client.refresh(active))
    assert len({jwt.get_unverified_header(tokens["access_token"])["kid"] for tokens in (active, idle)}) == 2

    monkeypatch.setenv("MCPGUARD_SECRET", NEW_SECRET)
    await deployment.start()
    assert (await deployment.call_tool(active), await deployment.call_tool(idle)) == (200, 401)
    parse_success_response(await client.refresh(active))
    assert get_oauth_error(await client.refresh(idle)) == INVALID_GRANT
    assert await deployment.call_tool(await client.login()) == 200


async def test_provider_change_invalidates_tokens(deployment, client):
    tokens = await client.login()
    deployment.provider = FakeProvider("https://id.example.org")
    await deployment.start()
    assert await deployment.call_tool(tokens) == 401
    assert get_oauth_error(await client.refresh(tokens)) == INVALID_GRANT


async def test_servers_with_same_secret_have_different_keys(deployment, client):
    keys = (await client.browser.get(f"{RESOURCE}/oauth/jwks")).json()
    await deployment.start(resource=f"{RESOURCE}/other")
    assert (await client.browser.get(f"{RESOURCE}/other/oauth/jwks")).json()["keys"] != keys["keys"]


async def test_unauthorized_users_create_no_records(deployment, client, provider):
    await client.login()
    before = count_stored_records()
    provider.current_user = "carol"
    for _ in range(10):
        untrusted_client = await deployment.register_client()
        await untrusted_client.browser.submit_form(await untrusted_client.request_authorization(), decision="allow")
        assert (await untrusted_client.authorize())["error"] == "access_denied"
    assert count_stored_records() == before


async def test_unredeemed_codes_evict_no_grant(deployment, client, monkeypatch, clock):
    monkeypatch.setattr(grants, "MAX_CODES", 3)
    await deployment.start()
    tokens = await client.login()
    assert ["code" in await client.authorize() for _ in range(4)] == [True, True, True, False]
    parse_success_response(await client.refresh(tokens))
    clock.shift(61)
    await client.login()


async def test_user_grant_limit_evicts_own_least_recently_used_grant(client, provider, monkeypatch):
    limit = 3
    monkeypatch.setattr(grants, "MAX_GRANTS_PER_USER", limit)
    provider.current_user = "bob"
    bob_tokens = await client.login()
    provider.current_user = "alice"
    in_use, idle = await client.login(), await client.login()
    for _ in range(2 * limit):
        in_use = parse_success_response(await client.refresh(in_use))
        await client.login()
    assert get_oauth_error(await client.refresh(idle)) == INVALID_GRANT
    parse_success_response(await client.refresh(bob_tokens))
    assert count_stored_records() == (limit + 1) + 2 * (1 + 1)


async def test_user_grant_limit_holds_for_concurrent_redemptions(client, monkeypatch):
    monkeypatch.setattr(grants, "MAX_GRANTS_PER_USER", 2)
    codes = [(await client.authorize())["code"] for _ in range(12)]
    responses = await asyncio.gather(*map(client.redeem_code, codes))
    assert sum([(await client.refresh(parse_success_response(response))).is_success for response in responses]) <= 2


async def test_full_store_keeps_grants_and_leaves_code_redeemable(deployment, client, monkeypatch):
    monkeypatch.setattr(grants, "MAX_GRANTS", 1)
    await deployment.start()
    tokens, code = await client.login(), (await client.authorize())["code"]
    assert get_oauth_error(await client.redeem_code(code)) == (503, "temporarily_unavailable")
    parse_success_response(
        await client.post("revoke", token=parse_success_response(await client.refresh(tokens))["refresh_token"])
    )
    assert await deployment.call_tool(parse_success_response(await client.redeem_code(code))) == 200


async def test_full_user_index_leaves_no_orphan_grant(deployment, client, provider, monkeypatch):
    monkeypatch.setattr(grants, "MAX_GRANTS", 1)
    await deployment.start()
    parse_success_response(await client.post("revoke", token=(await client.login())["refresh_token"]))
    provider.current_user = "bob"
    assert get_oauth_error(await client.redeem_code((await client.authorize())["code"])) == (
        503,
        "temporarily_unavailable",
    )
    provider.current_user = "alice"
    assert await deployment.call_tool(await client.login()) == 200


async def test_concurrent_redemptions_of_one_code_count_as_one_grant(client, monkeypatch):
    monkeypatch.setattr(grants, "MAX_GRANTS_PER_USER", 2)
    unrelated_tokens, code = await client.login(), (await client.authorize())["code"]
    await asyncio.gather(*(client.redeem_code(code) for _ in range(8)))
    parse_success_response(await client.refresh(unrelated_tokens))


async def test_refresh_after_store_rollback_is_rejected(client):
    tokens = parse_success_response(await client.refresh(await client.login()))
    with (
        closing(sqlite3.connect(get_default_broker_database())) as database,
        closing(sqlite3.connect(":memory:")) as copy,
    ):
        database.backup(copy)
        tokens = parse_success_response(await client.refresh(tokens))
        copy.backup(database)
    assert get_oauth_error(await client.refresh(tokens)) == INVALID_GRANT


async def test_used_code_is_rejected_after_redis_snapshot_restore(deployment, client, redis_server):
    await deployment.start(store=redis_server.url)
    code = (await client.authorize())["code"]
    with redis.Redis(host="127.0.0.1", port=redis_server.port) as database:
        database.save()
    parse_success_response(await client.redeem_code(code))
    redis_server.stop()
    redis_server.start()
    await deployment.start(store=redis_server.url)
    assert get_oauth_error(await client.redeem_code(code)) == INVALID_GRANT
    assert await deployment.call_tool(await client.login()) == 200


async def test_codes_are_limited_per_user(deployment, provider, monkeypatch):
    monkeypatch.setattr(grants, "MAX_CODES", 3)
    monkeypatch.setattr(grants, "MAX_CODES_PER_USER", 2)
    await deployment.start()
    client = await deployment.register_client()
    assert [(await client.authorize()).get("error") for _ in range(3)] == [None, None, "temporarily_unavailable"]
    provider.current_user = "bob"
    assert await deployment.call_tool(await client.login()) == 200
