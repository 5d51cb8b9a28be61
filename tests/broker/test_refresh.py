"""Refreshes and code redemptions under store faults, `refresh_grace`, and the provider's token."""

import asyncio
import sqlite3
from contextlib import closing

import httpx2
import pytest
import redis

from mcpguard import Principal
from mcpguard.broker import refresh
from mcpguard.oauth.errors import OAuthError
from mcpguard.resources import GuardResources, get_default_broker_database
from mcpguard.stores import MemoryStore, StoreError
from mcpguard.stores.write_retries import WriteRetrier
from tests.broker.fakes import INVALID_GRANT, decode_claims, get_oauth_error, parse_success_response

UNAVAILABLE = 503, "temporarily_unavailable"


class FaultyStore:
    """A store whose outage begins at a chosen operation. That operation may still take effect."""

    def __init__(self):
        self._store = MemoryStore()
        self.recover()

    def schedule_outage(self, operation_index, *, is_applied):
        self._remaining_count, self._is_applied = operation_index, is_applied

    def recover(self):
        self._remaining_count, self.is_down = None, False

    def get_record_table(self, name, capacity):
        return FaultyTable(self, self._store.get_record_table(name, capacity))

    async def run_operation(self, operation, *args):
        if self._remaining_count == 0 and not self.is_down:
            self.is_down = True
            if self._is_applied:
                await operation(*args)
        if self.is_down:
            raise StoreError("the store is down")
        if self._remaining_count:
            self._remaining_count -= 1
        return await operation(*args)


class FaultyTable:
    def __init__(self, store, table):
        self._store, self._table = store, table

    def __getattr__(self, name):
        return lambda *args: self._store.run_operation(getattr(self._table, name), *args)


@pytest.fixture
async def store(deployment, monkeypatch):
    store = FaultyStore()
    monkeypatch.setattr(GuardResources, "get_broker_store", lambda _: store)
    monkeypatch.setattr(refresh, "TAKEOVER_DELAY", 0.6)
    await deployment.start(replicas=2)
    return store


async def get_principal(deployment, tokens):
    assert await deployment.call_tool(tokens) == 200
    return deployment.app.calls[-1].principal


@pytest.mark.parametrize("is_applied", [False, True])
@pytest.mark.parametrize("retry_delay", [0, 31, 7200])
async def test_refresh_store_outage_at_each_operation_keeps_grant(
    deployment, client, store, clock, is_applied, retry_delay
):
    for operation_index in range(20):
        tokens = await client.login()
        store.schedule_outage(operation_index, is_applied=is_applied)
        response = await client.refresh(tokens)
        if not store.is_down:
            break
        if response.is_success:
            tokens = response.json()
        else:
            assert get_oauth_error(response) == UNAVAILABLE
        clock.shift(retry_delay)
        store.recover()
        if retry_delay > 600:
            await asyncio.sleep(0.6)  # The other replica can see the outcome only after the background write.
        tokens = parse_success_response(await client.refresh(tokens))
        clock.shift(60)
        assert await deployment.call_tool(parse_success_response(await client.refresh(tokens))) == 200
    assert 3 < operation_index < 19


@pytest.mark.parametrize("is_applied", [False, True])
async def test_code_redemption_store_outage_at_each_operation_succeeds_once(deployment, client, store, is_applied):
    for operation_index in range(20):
        code = (await client.authorize())["code"]
        store.schedule_outage(operation_index, is_applied=is_applied)
        response = await client.redeem_code(code)
        had_outage = store.is_down
        store.recover()
        if not response.is_success:
            assert get_oauth_error(response) == UNAVAILABLE
            response = await client.redeem_code(code)
        parse_success_response(await client.refresh(parse_success_response(response)))
        assert get_oauth_error(await client.redeem_code(code)) == INVALID_GRANT
        if not had_outage:
            break
    assert 5 < operation_index < 19


def run_before_provider_responds(deployment, provider, function):
    """Call `function` once, when the provider has rotated its refresh token."""

    async def handle_request(request):
        response = await provider(request)
        deployment.provider = provider
        function()
        return response

    deployment.provider = handle_request


async def retry_refresh(client, tokens):
    for _ in range(200):
        if (response := await client.refresh(tokens)).status_code != 503:
            break
        await asyncio.sleep(0.1)
    return parse_success_response(response)


async def refresh_without_final_write(deployment, client, provider, store, monkeypatch):
    """Return the tokens of a login, and those of a refresh whose process has exited before the store recovered."""
    first = await client.login()
    with monkeypatch.context() as patch:
        patch.setattr(WriteRetrier, "schedule_write", lambda *_: None)
        run_before_provider_responds(deployment, provider, lambda: store.schedule_outage(0, is_applied=False))
        second = parse_success_response(await client.refresh(first))
    store.recover()
    return first, second


@pytest.mark.parametrize("reused_index", [0, 1])
async def test_refresh_token_that_repaired_grant_keeps_reuse_detection(
    deployment, client, provider, store, monkeypatch, clock, reused_index
):
    used_tokens = await refresh_without_final_write(deployment, client, provider, store, monkeypatch)
    tokens = parse_success_response(await client.refresh(used_tokens[1]))
    clock.shift(601)
    assert get_oauth_error(await client.refresh(used_tokens[reused_index])) == INVALID_GRANT
    assert get_oauth_error(await client.refresh(tokens)) == INVALID_GRANT


async def test_refresh_token_of_unsaved_refresh_does_not_restore_revoked_grant(
    deployment, client, provider, store, monkeypatch
):
    first, second = await refresh_without_final_write(deployment, client, provider, store, monkeypatch)
    parse_success_response(await client.post("revoke", token=first["refresh_token"]))
    assert get_oauth_error(await client.refresh(second)) == INVALID_GRANT


async def test_refresh_token_of_unsaved_refresh_repeated_keeps_newer_provider_token(
    deployment, client, provider, store, monkeypatch, clock
):
    _, second = await refresh_without_final_write(deployment, client, provider, store, monkeypatch)
    third = parse_success_response(await client.refresh(second))
    clock.shift(60)
    assert parse_success_response(await client.refresh(second))["refresh_token"] == third["refresh_token"]
    parse_success_response(await client.refresh(third))


async def test_unsaved_refresh_with_oversized_provider_token_relies_on_background_write(
    deployment, client, provider, store
):
    tokens, provider_token = await client.login(), "x" * 40_000
    provider.token_changes, provider.issued_tokens[provider_token] = {"refresh_token": provider_token}, ("alice", {})
    await deployment.start()
    run_before_provider_responds(deployment, provider, lambda: store.schedule_outage(0, is_applied=False))
    tokens = parse_success_response(await client.refresh(tokens))
    store.recover()
    parse_success_response(await client.refresh(tokens))


async def test_access_token_of_unsaved_refresh_predates_revocation_during_refresh(
    deployment, client, provider, store, clock
):
    def start_outage():
        clock.shift(5)
        store.schedule_outage(0, is_applied=False)

    tokens = await client.login()
    run_before_provider_responds(deployment, provider, start_outage)
    claims = decode_claims(parse_success_response(await client.refresh(tokens)))
    store.recover()
    assert claims["exp"] - claims["iat"] >= 600 + 5


async def test_shutdown_during_store_outage_completes_write_of_provider_token(
    deployment, client, provider, store, clock
):
    provider.token_changes = {"expires_in": 300}
    tokens = await client.login()
    principal = await get_principal(deployment, tokens)
    clock.shift(250)
    run_before_provider_responds(deployment, provider, lambda: store.schedule_outage(0, is_applied=False))
    await deployment.replicas[0].services.broker.get_provider_token(principal)
    shutdown = asyncio.create_task(deployment.stop())
    assert not (await asyncio.wait([shutdown], timeout=0.5))[0]
    store.recover()
    await shutdown
    await deployment.start()
    parse_success_response(await client.refresh(tokens))


async def test_shutdown_without_store_recovery_discards_write_after_timeout(
    deployment, client, provider, store, monkeypatch, caplog
):
    monkeypatch.setattr("mcpguard.stores.write_retries.DRAIN_TIMEOUT", 0.1)
    tokens = await client.login()
    run_before_provider_responds(deployment, provider, lambda: store.schedule_outage(0, is_applied=False))
    tokens = parse_success_response(await client.refresh(tokens))
    await deployment.start()
    assert "Discarded 1 writes" in caplog.text
    store.recover()
    parse_success_response(await client.refresh(tokens))


@pytest.mark.parametrize("failed_refresh", ["downstream token", "userinfo"])
async def test_refresh_without_response_before_process_exit_is_recovered_from_journal(
    deployment, client, provider, store, monkeypatch, clock, state_directory, failed_refresh
):
    monkeypatch.setattr("mcpguard.stores.write_retries.DRAIN_TIMEOUT", 0)
    provider.token_changes = {"expires_in": 300}
    tokens = await client.login()
    principal = await get_principal(deployment, tokens)
    clock.shift(250)
    await deployment.start()
    run_before_provider_responds(deployment, provider, lambda: store.schedule_outage(0, is_applied=False))
    if failed_refresh == "userinfo":
        provider.response_overrides["userinfo"] = httpx2.Response(500)
        assert get_oauth_error(await client.refresh(tokens)) == UNAVAILABLE
        provider.response_overrides.clear()
    else:
        await deployment.replicas[0].services.broker.get_provider_token(principal)
    assert store.is_down
    await deployment.start()
    assert not any(b"upstream-" in path.read_bytes() for path in state_directory.glob("*/*"))
    store.recover()
    clock.shift(refresh.LOCK_TTL + 1)
    assert await deployment.call_tool(parse_success_response(await client.refresh(tokens))) == 200


async def test_refresh_redis_paused_keeps_grant(deployment, client, provider, redis_server, clock):
    await deployment.start(replicas=2, store=redis_server.url)
    tokens = await client.login()
    for _ in deployment.replicas:
        tokens = parse_success_response(await client.refresh(tokens))
    with redis.Redis(host="127.0.0.1", port=redis_server.port) as database:
        run_before_provider_responds(deployment, provider, lambda: database.client_pause(3000))
        await client.refresh(tokens)
    clock.shift(31)
    tokens = await retry_refresh(client, await retry_refresh(client, tokens))
    assert await deployment.call_tool(tokens) == 200


async def test_refresh_sqlite_locked_keeps_grant(deployment, client, provider, clock):
    tokens = await client.login()
    with closing(sqlite3.connect(get_default_broker_database(), isolation_level=None)) as database:
        run_before_provider_responds(deployment, provider, lambda: database.execute("BEGIN EXCLUSIVE"))
        tokens = parse_success_response(await client.refresh(tokens))
        assert get_oauth_error(await client.refresh(tokens)) == UNAVAILABLE
    clock.shift(31)
    assert await deployment.call_tool(await retry_refresh(client, await retry_refresh(client, tokens))) == 200


async def test_refresh_request_cancelled_keeps_rotated_provider_token(deployment, client, provider):
    tokens = await client.login()
    run_before_provider_responds(deployment, provider, lambda: request.cancel())
    request = asyncio.create_task(client.refresh(tokens))
    await asyncio.wait([request])
    assert request.cancelled()
    parse_success_response(await client.refresh(parse_success_response(await client.refresh(tokens))))


@pytest.mark.parametrize(("refresh_grace", "seconds"), [(None, 600), ("1h", 3600)])
async def test_previous_refresh_token_is_accepted_for_refresh_grace(deployment, client, clock, refresh_grace, seconds):
    await deployment.start({"refresh_grace": refresh_grace})
    first = await client.login()
    second = parse_success_response(await client.refresh(first))
    clock.shift(seconds - 60)
    repeated = parse_success_response(await client.refresh(first))
    assert repeated["refresh_token"] == second["refresh_token"] and await deployment.call_tool(repeated) == 200
    clock.shift(61)
    assert get_oauth_error(await client.refresh(first)) == INVALID_GRANT
    assert get_oauth_error(await client.refresh(second)) == INVALID_GRANT


async def test_previous_refresh_token_of_disabled_user_is_rejected(client, provider, clock):
    first = await client.login()
    parse_success_response(await client.refresh(first))
    del provider.users["alice"]
    clock.shift(60)
    assert get_oauth_error(await client.refresh(first)) == INVALID_GRANT


async def test_get_provider_token_concurrent_calls_refresh_once_when_due(deployment, client, provider, clock):
    provider.token_changes = {"expires_in": 300}
    await deployment.start(replicas=2)
    brokers = [replica.services.broker for replica in deployment.replicas]
    tokens = await client.login()
    principal = await get_principal(deployment, tokens)
    first = await brokers[0].get_provider_token(principal)
    assert provider.issued_tokens[first.access_token][0] == "alice" and first.access_token not in repr(first)
    clock.shift(250)
    (second,) = set(await asyncio.gather(*(broker.get_provider_token(principal) for broker in brokers * 4)))
    assert second.access_token != first.access_token and second.expires_at > first.expires_at
    assert len(provider.get_requests("token")) == 2
    parse_success_response(await client.refresh(tokens))


async def test_get_provider_token_failures_have_distinct_reasons(deployment, client, provider, clock):
    async def get_reason(principal):
        with pytest.raises(OAuthError) as error:
            await deployment.replicas[0].services.broker.get_provider_token(principal)
        return error.value.reason

    provider.token_changes = {"expires_in": 300}
    principal = await get_principal(deployment, await client.login())
    other_principal = Principal(issuer="https://other.example", subject="alice", claims=principal.claims)
    assert await get_reason(other_principal) == "no_provider_token"
    clock.shift(301)
    provider.response_overrides["token"] = httpx2.Response(401, json={"error": "invalid_client"})
    assert await get_reason(principal) == "issuer_unavailable"
    provider.response_overrides["token"] = httpx2.Response(400, json={"error": "invalid_grant"})
    assert await get_reason(principal) == "login_required"
