"""Logins across a crash of the Redis primary, and across the exit of a process during an outage of the store."""

import asyncio
import contextlib
import functools
import sqlite3

import httpx2
import pytest
from redis import Redis
from starlette.requests import Request
from starlette.responses import Response

from tests.broker.fakes import (
    INVALID_GRANT,
    Browser,
    Client,
    FakeProvider,
    decode_claims,
    get_oauth_error,
    parse_success_response,
)
from tests.broker.test_refresh import UNAVAILABLE, retry_refresh, run_before_provider_responds
from tests.stores.tcp_proxy import ReplicatedRedis, TCPProxy
from tests.support.ports import reserve_port
from tests.support.redis_nodes import start_redis_node


@pytest.fixture
async def replicated_redis(run_program, tmp_path, deployment, monkeypatch):
    monkeypatch.setattr("mcpguard.stores.redis.store.RECORD_TIMEOUT", 60)  # Prevent timeouts under CPU load.
    monkeypatch.setattr("mcpguard.stores.redis.replication.REPLICATION_TIMEOUT", 3)
    monkeypatch.setattr("mcpguard.stores.write_retries.DRAIN_TIMEOUT", 0.1)
    async with ReplicatedRedis.start(functools.partial(start_redis_node, run_program, tmp_path)) as redis:
        await deployment.start(replicas=2, store=redis.url)
        yield redis
        await deployment.stop()


@pytest.mark.parametrize("stall_point", ["before lock", "before final write"])
async def test_refresh_not_replicated_before_primary_crash_keeps_grant(
    deployment, replicated_redis, client, provider, clock, stall_point
):
    first = tokens = await client.login()
    if stall_point == "before lock":
        replicated_redis.stall_replication()
        assert get_oauth_error(await client.refresh(tokens)) == UNAVAILABLE
        assert len(provider.get_requests("token")) == 1
    else:
        run_before_provider_responds(deployment, provider, replicated_redis.stall_replication)
        tokens = parse_success_response(await client.refresh(tokens))
    replicated_redis.fail_over()
    for _ in range(2):
        tokens = await retry_refresh(client, tokens)
    assert await deployment.call_tool(tokens) == 200
    clock.shift(31)
    assert get_oauth_error(await client.refresh(first)) == INVALID_GRANT
    assert get_oauth_error(await client.refresh(tokens)) == INVALID_GRANT


async def test_refresh_retry_does_not_return_token_that_only_primary_has(
    deployment, replicated_redis, client, provider
):
    tokens = await client.login()
    run_before_provider_responds(deployment, provider, replicated_redis.stall_replication)
    parse_success_response(await client.refresh(tokens))
    assert get_oauth_error(await client.refresh(tokens)) == UNAVAILABLE


async def test_code_and_revocation_not_replicated_are_not_acknowledged(replicated_redis, client):
    tokens, code = await client.login(), (await client.authorize())["code"]
    replicated_redis.stall_replication()
    responses = await asyncio.gather(client.redeem_code(code), client.post("revoke", token=tokens["refresh_token"]))
    assert list(map(get_oauth_error, responses)) == [UNAVAILABLE] * 2


async def test_used_code_is_rejected_after_primary_crash_without_replication(deployment, replicated_redis, client):
    code = (await client.authorize())["code"]
    replicated_redis.stall_replication()
    replicated_redis.primary.client.client_kill_filter(_type="replica")
    parse_success_response(await client.redeem_code(code))
    replicated_redis.fail_over()
    await deployment.start(store=replicated_redis.url)
    assert get_oauth_error(await client.redeem_code(code)) == INVALID_GRANT


class ProviderApp:
    """Serves a `FakeProvider` over HTTP. `on_refresh` is called when it has rotated its refresh token."""

    def __init__(self, url):
        self.provider = FakeProvider(url)
        self.on_refresh = lambda: None

    async def __call__(self, scope, receive, send):
        request = Request(scope, receive)
        body = await request.body()
        forwarded = httpx2.Request(request.method, str(request.url), headers=request.headers.raw, content=body)
        response = await self.provider(forwarded)
        if b"grant_type=refresh_token" in body:
            self.on_refresh()
        await Response(response.content, response.status_code, response.headers)(scope, receive, send)


@pytest.fixture(params=["redis", "sqlite"])
async def store_outage(request, tmp_path):
    """The URL of a store, a function that starts an outage in which writes are lost, and one that ends it."""
    if request.param == "sqlite":
        with contextlib.closing(sqlite3.connect(tmp_path / "db", isolation_level=None, timeout=60)) as database:
            yield f"sqlite:///{tmp_path}/db", lambda: database.execute("BEGIN EXCLUSIVE"), database.rollback
    else:
        async with TCPProxy(request.getfixturevalue("redis_server").port) as proxy:
            yield proxy.url, proxy.forwarding.clear, lambda: (proxy.drop_connections(), proxy.forwarding.set())


async def test_refresh_process_killed_during_store_outage_keeps_grant(store_outage, live_server, run_serve, tmp_path):
    store_url, start_outage, end_outage = store_outage
    await live_server.serve(provider_app := ProviderApp(live_server.url), lifespan="off")
    resource = f"http://127.0.0.1:{(port := reserve_port())}/mcp"
    (policy := tmp_path / "policy.toml").write_text(
        f'resource = "{resource}"\nstore = "{store_url}"\nscopes = ["mcp"]\n[broker]\nupstream = "{live_server.url}"\n'
        'client_id = "broker"\nclient_secret_env = "PROVIDER_SECRET"\nallow = true\nscopes = {mcp = true}'
    )
    server = await run_serve("--upstream", live_server.url, "--policy", policy, port=port)
    async with Browser(verify=False, timeout=60, limits=httpx2.Limits(max_keepalive_connections=0)) as browser:
        client = await Client(browser, resource).register()
        tokens = await client.login()
        provider_app.on_refresh = start_outage
        tokens = await retry_refresh(client, tokens)
        server.process.kill()
        await asyncio.to_thread(server.process.wait)
        provider_app.on_refresh = lambda: None
        end_outage()
        await asyncio.to_thread(server.start)
        tokens = await retry_refresh(client, await retry_refresh(client, tokens))
    assert decode_claims(tokens)["sub"] == "alice"
    assert len(provider_app.provider.get_requests("token")) == 4


async def test_refresh_after_store_restores_snapshot_names_data_loss(deployment, redis_server, client):
    await deployment.start(store=redis_server.url)
    tokens = await client.login()
    with Redis("127.0.0.1", redis_server.port) as database:
        snapshot = {key: database.dump(key) for key in database.keys("*broker-grants*")}
        tokens = parse_success_response(await client.refresh(tokens))
        for key, value in snapshot.items():
            database.restore(key, 0, value, replace=True)
    response = await client.refresh(tokens)
    assert get_oauth_error(response) == INVALID_GRANT
    assert "The store has lost" in response.json()["error_description"]
