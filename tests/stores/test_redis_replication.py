"""Record writes that wait for a replica, and single-use values across a crash of the primary."""

import asyncio
import contextlib
import functools

import pytest

from mcpguard.stores import StoreError
from mcpguard.tokens.claims import LEEWAY
from tests.middleware.test_confirm import CALL, RULES, build_retry
from tests.stores.tcp_proxy import ReplicatedRedis
from tests.support.asgi import CAPABILITIES_KEY, send_rpc
from tests.support.redis_nodes import start_redis_node
from tests.tokens.test_dpop import BINDING_CLAIMS, create_proof, send_dpop_request


@pytest.fixture
async def replicated_redis(run_program, tmp_path, monkeypatch):
    monkeypatch.setattr("mcpguard.stores.redis.store.RECORD_TIMEOUT", 60)  # Prevent timeouts under CPU load.
    async with ReplicatedRedis.start(functools.partial(start_redis_node, run_program, tmp_path)) as redis:
        yield redis


@pytest.fixture
def table(new_store, replicated_redis):
    return new_store(replicated_redis.url).get_record_table("table", 9)


async def test_compare_and_swap_with_stalled_replica_fails_until_max_replica_lag(table, replicated_redis):
    replicated_redis.stall_replication()
    with pytest.raises(StoreError, match="no replica acknowledged"):
        await table.compare_and_swap("key", None, b"value", 60)
    assert not await table.compare_and_swap("key", None, b"other", 60)
    async with asyncio.timeout(40):  # Redis itself disconnects the replica after 60 seconds.
        while True:
            with contextlib.suppress(StoreError):
                assert await table.compare_and_swap("key", b"value", b"value", 60)
                break


async def test_compare_and_swap_without_wait_permission_succeeds_and_warns(table, replicated_redis, caplog):
    replicated_redis.primary.client.execute_command("ACL SETUSER default -wait")
    assert await table.compare_and_swap("key", None, b"value", 60) and await table.get("key") == b"value"
    assert "Redis rejects the WAIT command" in caplog.text


async def test_compare_and_swap_on_primary_demoted_during_wait_fails(table, replicated_redis, monkeypatch):
    monkeypatch.setattr("mcpguard.stores.redis.replication.REPLICATION_TIMEOUT", 50)
    primary = replicated_redis.primary
    replicated_redis.stall_replication()
    write = asyncio.create_task(table.compare_and_swap("key", None, b"value", 60))
    while not primary.client.info("clients")["blocked_clients"]:
        assert not (await asyncio.wait([write], timeout=0.01))[0]
    primary.client.replicaof("127.0.0.1", primary.port)
    with pytest.raises(StoreError):
        await write


async def test_confirmation_not_replicated_is_not_accepted_again(replicated_redis, new_guard, app, issuer, with_secret):
    async def call_tool(params):
        guard, meta = new_guard(**RULES, store=replicated_redis.url), {CAPABILITIES_KEY: {"elicitation": {}}}
        async with contextlib.aclosing(guard.services.resources):
            return await send_rpc(guard, "tools/call", params, meta=meta, token=issuer.create_token())

    acceptance = build_retry(await call_tool(CALL))
    await replicated_redis.wait_for_replication()
    replicated_redis.stall_replication()
    assert (await call_tool(acceptance)).result["resultType"] == "complete"
    replicated_redis.fail_over()
    assert ((await call_tool(acceptance)).result["resultType"], len(app.calls)) == ("input_required", 1)


async def test_dpop_proof_not_replicated_is_not_accepted_again(replicated_redis, new_guard, app, issuer):
    async def send_proof(proof):
        guard = new_guard(store=replicated_redis.url)
        async with contextlib.aclosing(guard.services.resources):
            return await send_dpop_request(guard, token, proof)

    token = issuer.create_token(**BINDING_CLAIMS)
    await asyncio.sleep(2)  # A proof is accepted only if `iat - LEEWAY` follows the start of Redis.
    assert (await send_proof(create_proof(token, age=-LEEWAY))).status == 200
    await replicated_redis.wait_for_replication()
    replicated_redis.stall_replication()
    assert (await send_proof(proof := create_proof(token, age=-LEEWAY))).status == 200
    replicated_redis.fail_over()
    assert ((await send_proof(proof)).status_and_reason, len(app.calls)) == ((503, "replay_check_failed"), 2)
