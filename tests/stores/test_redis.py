"""Replicas that share a Redis server which is inspected, modified, restarted, slow or unreachable."""

import asyncio
import contextlib
import re
import time

import pytest

from mcpguard.crypto import Secret
from mcpguard.stores import StoreError, open_store
from mcpguard.stores.base import MAX_GENERATION_LAG
from mcpguard.stores.redis.availability import PROBE_INTERVAL
from tests.stores.tcp_proxy import TCPProxy
from tests.support.asgi import send_rpc
from tests.support.ports import reserve_port
from tests.support.programs import ROOT, find_program
from tests.support.servers import wait_until
from tests.support.stores import get_entry_value, put_entry
from tests.support.tls import write_certificate

SECRET = "s" * 32


@pytest.fixture
def new_backend(new_store, redis_server):
    def create_backend(url=redis_server.url, secret=SECRET, namespace="", size=100_000):
        return new_store(url, namespace=namespace, secret=secret and Secret(secret)).create_cache_backend(size)

    return create_backend


@pytest.fixture
async def tcp_proxy(redis_server):
    async with TCPProxy(redis_server.port) as proxy:
        yield proxy


async def put_until_shared(writer, reader, key=b"probe", value=b"probe", **options):
    """Store `value` through `writer` until `reader` returns it. Machine load or an outage can delay that."""
    async with asyncio.timeout(20):
        while not (await put_entry(writer, key, value, **options) and await get_entry_value(reader, key) == value):  # noqa: ASYNC110
            await asyncio.sleep(0.05)


def read_entries(database):
    return {key: database.get(key) for key in database.keys("*:entry:*")}


async def test_guards_with_same_redis_share_results_and_invalidations(
    app, new_guard, issuer, redis_server, monkeypatch
):
    monkeypatch.setenv("MCPGUARD_SECRET", SECRET)
    app.handler = lambda call: {"serial": len(app.calls), "ttlMs": 60_000}
    first, second, token = new_guard(store=redis_server.url), new_guard(store=redis_server.url), issuer.create_token()

    async def get_serials(*guards, **options):
        return [(await send_rpc(guard, "tools/list", token=token, **options)).result["serial"] for guard in guards]

    await put_until_shared(
        first.services.resources.result_cache.backend, second.services.resources.result_cache.backend
    )
    assert await get_serials(first, second) == [1, 1]
    await second.invalidate("tools/list")
    await asyncio.sleep(MAX_GENERATION_LAG)
    assert await get_serials(first, second) == [2, 2]
    assert await get_serials(first, headers={"cache-control": "no-cache"}) == [3]
    await asyncio.sleep(MAX_GENERATION_LAG)
    assert await get_serials(second, first) == [3, 3]
    await first.services.resources.aclose(), await second.services.resources.aclose()


async def test_get_local_hit_does_not_read_from_redis(new_backend, database):
    reader = new_backend()
    await put_until_shared(new_backend(), reader)
    database.config_resetstat()
    for _ in range(100):
        assert await get_entry_value(reader, b"probe")
    assert "cmdstat_mget" not in database.info("commandstats")


async def test_redis_data_with_secret_contains_no_plaintext(new_backend, new_store, redis_server, database):
    await put_until_shared(new_backend(), new_backend(), b"needle", b"needle", owner="needle")
    await (
        new_store(redis_server.url, secret=Secret(SECRET))
        .get_record_table("table", 9)
        .compare_and_swap("needle", None, b"needle", 60)
    )
    database.config_set("rdbcompression", "no")
    assert not [key for key in database.keys("*") if b"needle" in key + database.dump(key)]


async def test_cache_without_secret_shares_only_invalidations(new_backend, database, caplog):
    first, second = new_backend(secret=None), new_backend(secret=None)
    assert "MCPGUARD_SECRET" in caplog.text
    assert await put_entry(first, b"a", b"a")
    assert (await get_entry_value(first, b"a"), read_entries(database)) == (b"a", {})
    await second.invalidate([1])
    await asyncio.sleep(MAX_GENERATION_LAG)
    assert await first.get(b"a") is None


async def test_cache_without_secret_loads_no_entry_from_redis(new_backend, database):
    """Anyone with write access to Redis can forge a checksum."""
    backend = new_backend(secret=None)
    await backend.invalidate([1])
    for _ in range(5):
        assert await backend.get(b"a") is None
        await asyncio.sleep(MAX_GENERATION_LAG / 2)
    assert "cmdstat_mget" not in database.info("commandstats")


@pytest.mark.parametrize("corruption", ["altered", "moved", "emptied", "retyped"])
async def test_get_corrupted_entry_is_miss(new_backend, database, corruption):
    for key in b"a", b"b":
        await put_until_shared(new_backend(), new_backend(), key, key)
    stored = read_entries(database)
    for (name, encoded), other_value in zip(stored.items(), reversed(stored.values()), strict=True):
        database.delete(name)
        if corruption == "retyped":
            database.rpush(name, encoded)
        else:
            database.set(
                name,
                {"altered": encoded[:-1] + bytes([encoded[-1] ^ 1]), "moved": other_value, "emptied": b""}[corruption],
            )
    assert await new_backend().get(b"a", b"b") is None


async def test_entry_key_differs_by_secret(new_backend, database):
    for secret in SECRET, "t" * 32:
        await put_until_shared(new_backend(secret=secret), new_backend(secret=secret))
    assert len(read_entries(database)) == 2


async def test_cache_is_isolated_by_namespace_and_secret(new_backend):
    await put_until_shared(new_backend(), new_backend(), b"a", b"original")
    for isolated_backend in new_backend(namespace="https://other.example/mcp"), new_backend(secret="t" * 32):
        assert await isolated_backend.get(b"a") is None
        await put_entry(isolated_backend, b"a", b"isolated")
    await new_backend(namespace="https://other.example/mcp").invalidate([1])
    assert await get_entry_value(new_backend(), b"a") == b"original"


@pytest.mark.parametrize("loss", ["none", "flush", "restart", "restart from snapshot"])
async def test_entry_restored_after_invalidation_stays_invalid(new_store, new_backend, redis_server, database, loss):
    stores = [new_store(redis_server.url, secret=Secret(SECRET)) for _ in range(2)]
    backend, second = (store.create_cache_backend(100_000) for store in stores)
    await put_until_shared(backend, second, b"a", b"old")
    old_entries = read_entries(database)
    if "snapshot" in loss:
        database.save()
    await backend.invalidate([1])
    for store in stores:
        await store.aclose()  # No remaining process has the invalidation in memory.
    if "restart" in loss:
        redis_server.stop(), redis_server.start()
    elif "flush" in loss:
        database.flushall()
    database.mset(old_entries)
    new_replica = new_backend()
    await put_until_shared(new_backend(), new_replica)
    assert await new_replica.get(b"a") is None


async def test_cache_after_redis_rollback_invalidates_all_entries(new_backend, database):
    running_replica = new_backend()
    await put_until_shared(running_replica, new_backend(), b"a", b"old")
    [invalidations_key] = database.keys("*:changes")
    before = database.dump(invalidations_key)
    await running_replica.invalidate([1])
    database.restore(invalidations_key, 0, before, replace=True)
    await running_replica.invalidate([2])
    assert await new_backend().get(b"a") is None


async def test_disconnected_replica_serves_and_stores_nothing(new_backend, tcp_proxy):
    direct, proxied = new_backend(), new_backend(tcp_proxy.url)
    await put_until_shared(direct, proxied, b"a", b"old")
    generation = await proxied.get_generation((1,))
    tcp_proxy.forwarding.clear()
    await direct.invalidate([1])
    await asyncio.sleep(MAX_GENERATION_LAG)
    assert (await proxied.get(b"a"), await proxied.get_generation((1,))) == (None, None)
    assert not await put_entry(proxied, b"a", b"degraded", generation=generation)
    tcp_proxy.forwarding.set()
    await put_until_shared(direct, proxied, tags=(3,))
    assert await proxied.get(b"a") is None


@pytest.mark.parametrize("is_reader_active", [False, True])
@pytest.mark.parametrize("fault", ["full", "read-only", "no replicas"])
async def test_invalidation_rejected_by_redis_takes_effect_after_writer_exits(
    new_backend, redis_server, database, fault, is_reader_active
):
    writer, reader = new_backend(), new_backend()
    await put_until_shared(writer, reader, b"a", b"old")
    start_command, end_command = {
        "full": ("CONFIG SET maxmemory 1", "CONFIG SET maxmemory 0"),
        "read-only": (f"REPLICAOF 127.0.0.1 {redis_server.port}", "REPLICAOF NO ONE"),
        "no replicas": ("CONFIG SET min-replicas-to-write 1", "CONFIG SET min-replicas-to-write 0"),
    }[fault]
    database.execute_command(*start_command.split())
    await writer.invalidate([1])
    await writer.aclose()
    await asyncio.sleep(MAX_GENERATION_LAG)
    if is_reader_active:
        assert await reader.get(b"a") is None
    database.execute_command(*end_command.split())
    await put_until_shared(new_backend(), reader, tags=(3,))
    assert (await reader.get(b"a"), await new_backend().get(b"a")) == (None, None)


async def test_idle_replica_sends_no_commands(new_backend, database):
    await put_until_shared(new_backend(), new_backend())
    await asyncio.sleep(MAX_GENERATION_LAG)
    database.config_resetstat()
    await asyncio.sleep(5 * MAX_GENERATION_LAG)
    assert "cmdstat_evalsha" not in database.info("commandstats")


async def test_event_loop_lag_is_not_a_timeout(new_store, redis_server, caplog):
    store = new_store(redis_server.url, secret=Secret(SECRET))
    backend, records = store.create_cache_backend(100_000), store.get_record_table("table", 9)
    await asyncio.gather(records.get("a"), backend.get_generation((1,)))
    operations = asyncio.gather(records.compare_and_swap("a", None, b"a", 60), backend.invalidate([1]))
    for _ in range(2):
        await asyncio.sleep(0)
        time.sleep(1.1)  # noqa: ASYNC251
    assert (await operations)[0]
    assert await backend.get_generation((1,)) is not None
    assert not caplog.records


def test_store_with_new_event_loop_per_request_recovers_from_outage(redis_server, database):
    store = open_store(redis_server.url, secret=Secret(SECRET))
    backend, records = store.create_cache_backend(100_000), store.get_record_table("table", 9)
    assert asyncio.run(put_entry(backend, b"a", b"a"))
    redis_server.stop()
    time.sleep(MAX_GENERATION_LAG)
    assert asyncio.run(backend.get(b"a")) is None
    redis_server.start()
    time.sleep(PROBE_INTERVAL)
    assert asyncio.run(put_entry(backend, b"a", b"new"))
    assert asyncio.run(get_entry_value(backend, b"a")) == b"new"
    assert all(asyncio.run(records.compare_and_swap(str(number), None, b"", 60)) for number in range(9))
    assert len(database.client_list()) == 1


@pytest.mark.parametrize("policy", ["volatile-lru", "allkeys-lru", "noeviction"])
async def test_cached_results_over_maxmemory_displace_no_record(new_store, new_backend, redis_server, database, policy):
    database.config_set("maxmemory", "10mb", "maxmemory-policy", policy)
    records, backend = new_store(redis_server.url).get_record_table("table", 99), new_backend(size=64_000_000)
    for number in range(10):
        await records.compare_and_swap(str(number), None, b"grant", 60)
    for size in 200_000, 1_000_000:
        await asyncio.gather(*(put_entry(backend, b"%d %d" % (size, number), bytes(size)) for number in range(60)))
    assert read_entries(database)
    assert database.info("memory")["used_memory"] < 7_000_000
    assert all([await records.compare_and_swap(str(number), b"grant", b"next", 60) for number in range(10)])


@pytest.mark.parametrize("policy", ["volatile-lru", "noeviction"])
async def test_records_in_full_redis_displace_results_and_stop_at_maxmemory(new_store, redis_server, database, policy):
    database.config_set("maxmemory", "6mb", "maxmemory-policy", policy)
    store = new_store(redis_server.url, secret=Secret(SECRET))
    records, backend = store.get_record_table("table", 999), store.create_cache_backend(64_000_000)
    for number in range(20):
        await put_entry(backend, b"%d" % number, bytes(100_000))
    assert read_entries(database)
    with pytest.raises(StoreError, match="maxmemory"):
        for number in range(200):
            await records.compare_and_swap(str(number), None, bytes(50_000), 60)
    assert not read_entries(database)
    assert database.info("memory")["used_memory"] < 6.2 * 2**20
    assert await records.get("0") == bytes(50_000)


async def test_invalidation_in_degraded_mode_is_published_after_recovery(new_backend, tcp_proxy):
    direct, proxied = new_backend(), new_backend(tcp_proxy.url)
    await put_until_shared(direct, proxied, b"a", b"old")
    tcp_proxy.forwarding.clear()
    await proxied.invalidate([1])
    await asyncio.sleep(1.1)
    tcp_proxy.forwarding.set()
    await put_until_shared(proxied, direct, tags=(3,))
    await asyncio.sleep(MAX_GENERATION_LAG)
    assert (await direct.get(b"a"), await proxied.get(b"a")) == (None, None)


async def test_invalidation_not_yet_published_applies_locally(new_backend, tcp_proxy, monkeypatch):
    direct, proxied = new_backend(), new_backend(tcp_proxy.url)
    monkeypatch.setattr("mcpguard.stores.redis.invalidation.MAX_GENERATION_LAG", 60)
    await put_until_shared(direct, proxied, b"a", b"old")
    tcp_proxy.forwarding.clear()
    earlier_invalidation = asyncio.create_task(proxied.invalidate([2]))
    await asyncio.sleep(0.05)  # The next invalidation is queued behind this one.
    tcp_proxy.blocked_forwarding, tcp_proxy.forwarding = tcp_proxy.forwarding, asyncio.Event()
    tcp_proxy.forwarding.set()
    invalidation = asyncio.create_task(proxied.invalidate([1]))
    await asyncio.sleep(0)
    assert await proxied.get(b"a") is None
    tcp_proxy.blocked_forwarding.set()
    await invalidation, await earlier_invalidation


async def test_cache_with_slow_redis_is_disabled(new_backend, tcp_proxy, caplog):
    backend = new_backend(tcp_proxy.url)
    await put_until_shared(new_backend(), backend, b"a")
    tcp_proxy.delay = 5
    await asyncio.sleep(MAX_GENERATION_LAG)
    assert await backend.get(b"a") is None
    assert "The cache is disabled" in caplog.text


async def test_store_during_outage_caches_nothing_fails_records_and_recovers(new_store, new_backend, redis_server):
    store = new_store(redis_server.url, secret=Secret(SECRET))
    backend, records = store.create_cache_backend(100_000), store.get_record_table("table", 9)
    await put_until_shared(backend, new_backend())
    await asyncio.gather(*(records.get("nonce") for _ in range(5)))
    redis_server.stop()
    await asyncio.sleep(MAX_GENERATION_LAG)
    assert await backend.get(b"probe") is None
    with pytest.raises(StoreError):
        await records.compare_and_swap("nonce", None, b"", 60)
    redis_server.start()
    await put_until_shared(backend, new_backend(), b"b")
    assert all(await asyncio.gather(*(records.compare_and_swap(f"nonce {n}", None, b"", 60) for n in range(5))))


async def test_record_table_after_timeout_fails_immediately(new_store, tcp_proxy):
    records = new_store(tcp_proxy.url).get_record_table("table", 9)
    tcp_proxy.forwarding.clear()
    with pytest.raises(StoreError, match="timed out"):
        await records.compare_and_swap("nonce", None, b"", 60)
    tcp_proxy.forwarding.set()
    with pytest.raises(StoreError, match="timed out"):
        await records.get("nonce")


async def test_script_error_is_not_retried(new_store, redis_server, database):
    records = new_store(redis_server.url).get_record_table("table", 9)
    await records.compare_and_swap("first", None, b"", 60)
    database.execute_command("ACL SETUSER default -evalsha")
    with pytest.raises(StoreError, match="evalsha"):
        await records.compare_and_swap("second", None, b"", 60)


async def test_cache_with_corrupted_invalidations_enters_degraded_mode(new_backend, database, caplog):
    await put_until_shared(new_backend(), new_backend())
    database.zadd(*database.keys("*:changes"), {"invalid": 2**52})
    assert await new_backend().get(b"probe") is None
    await wait_until(lambda: "holds invalid data; delete it" in caplog.text)


async def test_rate_limiter_with_failing_probe_stays_degraded(new_guard, issuer, redis_server, caplog, monkeypatch):
    monkeypatch.setattr("mcpguard.stores.redis.availability.PROBE_INTERVAL", 0)
    guard = new_guard(store=redis_server.url, limits=[{"tools": ["add"], "rate": "99/minute"}])
    async with contextlib.aclosing(guard.services.resources):
        assert await guard.services.resources.revocations.check_usability()
        redis_server.stop()
        for _ in range(5):
            assert (await send_rpc(guard, "tools/call", {"name": "add"}, token=issuer.create_token())).status == 200
            await asyncio.sleep(0.02)
    assert caplog.text.count("Rate limits fall back") == 1 and "Rate limits are shared" not in caplog.text


async def test_record_after_secret_rotation_or_tampering_is_not_absent(new_store, redis_server, database):
    def open_table(secret):
        return new_store(redis_server.url, secret=Secret(secret)).get_record_table("table", 9)

    await open_table(SECRET).compare_and_swap("nonce", None, b"used", 60)
    rotated = open_table(f"{'t' * 32},{SECRET}")
    assert not await rotated.compare_and_swap("nonce", None, b"used", 60)
    assert await rotated.compare_and_swap("nonce", b"used", b"again", 60)
    [values_key] = database.keys("*:values-v2")
    database.hset(values_key, *database.hkeys(values_key), b"forged")
    assert not await rotated.compare_and_swap("nonce", None, b"used", 60)
    with pytest.raises(StoreError, match="altered"):
        await rotated.get("nonce")


async def test_redis_cache_is_bounded_fair_and_expires(new_backend, database):
    backend = new_backend()
    await put_until_shared(backend, new_backend(), b"small", b"small", owner="light user")
    for number in range(60):
        await put_entry(backend, b"%d" % number, bytes(5_000), owner="heavy user")
    assert await get_entry_value(new_backend(), b"small") == b"small"
    for key in b"a", b"b", b"c":
        await put_entry(backend, key, bytes(5_000), owner="short-lived", ttl=30)
    assert all([await new_backend().get(key) for key in (b"a", b"b", b"c")])
    for number in range(200):
        await put_entry(backend, b"%d" % number, bytes(5_000), owner=str(number))
    assert 50_000 < sum(map(len, read_entries(database).values())) <= 100_000
    assert database.dbsize() < 40
    assert all(database.ttl(key) > 0 for key in database.keys("*"))


async def test_tls_connection_uses_password_from_environment(run_program, new_guard, tmp_path, monkeypatch):
    pem = write_certificate(tmp_path / "redis.pem", "127.0.0.1")
    port, password = reserve_port(), "p@ss/w:rd#%41"
    options = ["--bind", "127.0.0.1", "--port", 0, "--tls-port", port, "--tls-auth-clients", "no", "--save", ""]
    options += ["--tls-cert-file", pem, "--tls-key-file", pem, "--requirepass", password, "--dir", tmp_path]
    run_program(find_program("redis-server"), *options, port=port)

    async def insert_record(url, password):
        monkeypatch.setenv("REDIS_PASSWORD", password)
        async with contextlib.aclosing(
            new_guard(store=url, store_password_env="REDIS_PASSWORD").services.resources
        ) as stack:
            return await stack.store.get_record_table("table", 9).compare_and_swap("nonce", None, b"", 60)

    url = f"rediss://127.0.0.1:{port}"
    assert await insert_record(f"{url}?ssl_ca_certs={pem}", password)
    with pytest.raises(StoreError, match="certificate verify failed"):
        await insert_record(url, password)
    with pytest.raises(StoreError, match="password"):
        await insert_record(f"{url}?ssl_ca_certs={pem}", "wrong")


async def test_shared_entry_after_backward_clock_step_keeps_its_remaining_ttl(new_backend, clock):
    await put_until_shared(new_backend(), new_backend(), ttl=60)
    clock.shift(-3600)
    assert 0 < (await new_backend().get(b"probe")).expires_at - time.time() <= 60.1


async def test_store_with_documented_acl_commands_works(new_guard, issuer, redis_server, database, with_secret):
    [commands] = re.findall(r"`(\+eval [^`]+)`", (ROOT / "docs/stores.md").read_text())
    database.execute_command("ACL", "SETUSER", "default", "resetkeys", "~mcpguard:*", "~{mcpguard:*")
    database.execute_command("ACL", "SETUSER", "default", "-@all", "+acl", *commands.split())
    guards = [new_guard(store=f"{redis_server.url}/1", limits=[{"rate": "1/hour"}]) for _ in range(2)]
    first, second = (guard.services.resources for guard in guards)
    async with contextlib.aclosing(first), contextlib.aclosing(second):
        await put_until_shared(first.result_cache.backend, second.result_cache.backend)
        await put_until_shared(first.result_cache.backend, second.result_cache.backend)
        records = first.store.get_record_table("table", 9)
        assert await records.get_last_data_loss_time()
        assert await records.compare_and_swap("a", None, b"a", 60) and await records.compare_and_swap("a", b"a", None)
        assert [(await send_rpc(guard, "ping", token=issuer.create_token())).status for guard in guards] == [200, 429]
    assert {entry["object"] for entry in database.acl_log()} <= {"client|setinfo"}
