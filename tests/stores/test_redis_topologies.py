"""Redis Cluster, a cluster behind one endpoint, and Sentinel, on real local servers."""

import asyncio
import contextlib
import functools
import itertools
import signal
import time

import pytest
import redis

from mcpguard.crypto import Secret
from mcpguard.oauth.principal import Principal
from mcpguard.stores import StoreError
from mcpguard.stores.codec import StorageCodec
from mcpguard.stores.user_records import ReplayCache, ReplayDetected
from tests.stores.tcp_proxy import wait_for_replica_acknowledgement
from tests.stores.test_redis import SECRET, put_until_shared
from tests.support.asgi import send_rpc
from tests.support.ports import reserve_port
from tests.support.redis_nodes import PASSWORD, is_replicating, start_redis_node, start_sentinel
from tests.support.servers import wait_until

SLOT_COUNT = 16384


@pytest.fixture
def start_redis(run_program, tmp_path):
    return functools.partial(start_redis_node, run_program, tmp_path)


@pytest.fixture
def start_cluster(start_redis):
    """`await start_cluster(n)` returns `n` primaries that share all slots, followed by any replicas."""

    async def start_nodes(primary_count, *, with_replicas=False):
        config = 'save ""\ncluster-enabled yes\ncluster-node-timeout 1000\nrepl-diskless-sync-delay 0\n'
        bus_ports = [reserve_port() for _ in range(primary_count * (2 if with_replicas else 1))]
        nodes = [start_redis("--cluster-port", bus_port, config=config) for bus_port in bus_ports]
        for index, node in enumerate(nodes[:primary_count]):
            first_slot, end_slot = (SLOT_COUNT * n // primary_count for n in (index, index + 1))
            node.client.execute_command("CLUSTER", "SET-CONFIG-EPOCH", index + 1)
            node.client.execute_command("CLUSTER", "ADDSLOTSRANGE", first_slot, end_slot - 1)
        for node in nodes[1:]:
            node.client.execute_command("CLUSTER", "MEET", "127.0.0.1", nodes[0].port, bus_ports[0])

        def is_ready(node):
            info = node.client.cluster("INFO")
            return (info["cluster_state"], int(info["cluster_known_nodes"])) == ("ok", len(nodes))

        await wait_until(lambda: all(map(is_ready, nodes)), 60)
        for primary, replica in zip(nodes, nodes[primary_count:], strict=False):
            replica.client.execute_command("CLUSTER", "REPLICATE", primary.client.execute_command("CLUSTER", "MYID"))
        await wait_until(lambda: all(map(is_replicating, nodes[primary_count:])), 60)
        return nodes

    return start_nodes


class Workload:
    """Two replicas that concurrently present each nonce, and each write records and invalidate results."""

    def __init__(self, stores):
        self.completed_rounds = 0
        self.written_keys = []
        self._tables = [store.get_record_table("table", 100_000) for store in stores]
        self._replay_caches = [ReplayCache(store, "nonces", capacity=100_000, ttl=600) for store in stores]
        self._backends = [store.create_cache_backend(100_000) for store in stores]

    async def run_rounds(self):
        for number in itertools.count():
            with contextlib.suppress(StoreError):
                await self._run_round(number)
                self.completed_rounds += 1
            await asyncio.sleep(0.01)

    async def _run_round(self, number):
        user = Principal(issuer="issuer", subject=str(number))
        created_at, database_id = await self._replay_caches[number % 2].get_checkpoint()
        outcomes = await asyncio.gather(
            *(
                cache.consume_nonce(user, b"nonce", created_at=created_at, database_id=database_id)
                for cache in self._replay_caches
            ),
            return_exceptions=True,
        )
        assert all(isinstance(outcome, ReplayDetected | StoreError | None) for outcome in outcomes), outcomes
        assert outcomes.count(None) <= 1
        assert await self._tables[number % 2].compare_and_swap(str(number), None, b"value", 600)
        self.written_keys.append(str(number))
        await self._backends[number % 2].invalidate([1])
        if any(isinstance(outcome, StoreError) for outcome in outcomes):
            raise StoreError("a replica has not recovered")

    async def wait_for_rounds(self, round_count):
        expected = self.completed_rounds + round_count
        await wait_until(lambda: self.completed_rounds >= expected, 60)

    async def assert_survives(self, fail_over):
        """Await `fail_over()` under load. Acknowledged records must remain, and the replicas must share again."""
        async with asyncio.TaskGroup() as tasks:
            load = tasks.create_task(self.run_rounds())
            await self.wait_for_rounds(20)
            await fail_over()
            await self.wait_for_rounds(20)
            load.cancel()
        assert {await self._tables[0].get(key) for key in self.written_keys} == {b"value"}
        await put_until_shared(*self._backends)


@pytest.mark.parametrize(("scheme", "primary_count"), [("redis", 1), ("redis", 3), ("redis+cluster", 3)])
async def test_cluster_shares_records_results_and_limits(
    start_cluster, new_guard, issuer, with_secret, caplog, scheme, primary_count
):
    url = f"{scheme}://127.0.0.1:{(await start_cluster(primary_count))[0].port}"
    guards = [new_guard(store=url, limits=[{"rate": "3/hour"}]) for _ in range(2)]
    async with (
        contextlib.aclosing(guards[0].services.resources) as first,
        contextlib.aclosing(guards[1].services.resources) as second,
    ):
        for table in map(str, range(8)):
            assert await first.store.get_record_table(table, 9).compare_and_swap("key", None, b"value", 60)
            assert await second.store.get_record_table(table, 9).get("key") == b"value"
        await put_until_shared(first.result_cache.backend, second.result_cache.backend)
        responses = [await send_rpc(guard, "ping", token=issuer.create_token()) for guard in guards * 2]
        assert [response.status for response in responses] == [200, 200, 200, 429]
    assert "CROSSSLOT" not in caplog.text


async def test_record_of_previous_release_imported_into_cluster_migrates(start_cluster, new_store):
    [node] = await start_cluster(1)
    codec = StorageCodec("", None)
    index_key = f"mcpguard:1:{codec.namespace_id}:records:table"
    legacy_key = f"{index_key}:{codec.derive_record_key(index_key, 'key')}"
    node.client.set(legacy_key, codec.encode_value(legacy_key, b"old"), ex=60)
    node.client.zadd(index_key, {legacy_key: int(time.time() + 60) * 1000})
    records = new_store(f"redis://127.0.0.1:{node.port}").get_record_table("table", 1)
    assert await records.get("key") == b"old"
    assert not await records.compare_and_swap("key", None, b"new", 60)
    assert sum(await asyncio.gather(*(records.compare_and_swap("key", b"old", b"new", 60) for _ in range(9)))) == 1
    assert (await records.get("key"), node.client.exists(legacy_key)) == (b"new", 0)


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "suspended"])
async def test_cluster_failover_under_load_recovers_without_replay(start_cluster, new_store, fault):
    nodes = await start_cluster(3, with_replicas=True)
    index_key = f"mcpguard:1:{StorageCodec('', None).namespace_id}:records:nonces-v1"
    primary = nodes[redis.crc.key_slot(index_key.encode()) * 3 // SLOT_COUNT]
    await asyncio.gather(*map(wait_for_replica_acknowledgement, nodes[:3]))

    async def fail_over():
        primary.process.send_signal(fault)

    stores = [new_store(f"redis+cluster://127.0.0.1:{primary.port}", secret=Secret(SECRET)) for _ in range(2)]
    try:
        await Workload(stores).assert_survives(fail_over)
    finally:
        primary.process.kill()


@pytest.mark.parametrize("fault", ["killed", "planned"])
async def test_sentinel_failover_under_load_recovers_without_replay(start_redis, new_store, fault):
    sentinel, primary, _ = await start_sentinel(start_redis)
    await wait_for_replica_acknowledgement(primary)

    async def fail_over():
        primary.process.kill() if fault == "killed" else sentinel.client.execute_command("SENTINEL", "FAILOVER", "main")
        await wait_until(lambda: sentinel.client.sentinel_master("main")["port"] != primary.port, 60)

    await Workload([new_store(sentinel.url, secret=Secret(SECRET)) for _ in range(2)]).assert_survives(fail_over)


@pytest.mark.parametrize("topology", ["cluster", "sentinel"])
async def test_compare_and_swap_returns_only_after_replica_has_record(start_cluster, start_redis, new_store, topology):
    if topology == "cluster":
        primary, replica = await start_cluster(1, with_replicas=True)
        url = f"redis+cluster://127.0.0.1:{primary.port}"
    else:
        sentinel, primary, replica = await start_sentinel(start_redis)
        sentinel.client.sentinel_set("main", "down-after-milliseconds", 60_000)
        url = sentinel.url
    await wait_for_replica_acknowledgement(primary)
    table = new_store(url).get_record_table("table", 9)

    async def repeat_write_until(is_expected):
        async with asyncio.timeout(60):
            while True:
                try:
                    outcome = await table.compare_and_swap("key", await table.get("key"), b"value", 60)
                except StoreError as error:
                    outcome = str(error)
                if is_expected(outcome):
                    return
                await asyncio.sleep(0.05)

    await repeat_write_until(lambda outcome: outcome is True)
    assert replica.client.info("keyspace")
    replica.process.send_signal(signal.SIGSTOP)
    try:
        await repeat_write_until(lambda outcome: "no replica acknowledged" in str(outcome))
    finally:
        replica.process.kill()
    await repeat_write_until(lambda outcome: outcome is True)


async def test_sentinel_planned_failover_loses_no_acknowledged_write(start_redis, new_store):
    sentinel, primary, _ = await start_sentinel(start_redis)
    await wait_for_replica_acknowledgement(primary)
    # The URL's first Sentinel learns of the failover only after the promotion.
    other_sentinel = start_redis("--sentinel", config=f"sentinel monitor main 127.0.0.1 {primary.port} 2\n")
    other_sentinel.client.sentinel_set("main", "auth-pass", PASSWORD)
    store = new_store(sentinel.url.replace("@", f"@127.0.0.1:{other_sentinel.port},"), secret=Secret(SECRET))
    workload = Workload([store, store])
    async with asyncio.TaskGroup() as tasks:
        load = tasks.create_task(workload.run_rounds())
        await workload.wait_for_rounds(5)
        sentinel.client.execute_command("SENTINEL", "FAILOVER", "main")
        await wait_until(lambda: sentinel.client.sentinel_master("main")["port"] != primary.port, 60)
        await workload.wait_for_rounds(5)
        load.cancel()
    table = new_store(sentinel.url, secret=Secret(SECRET)).get_record_table("table", 100_000)
    assert {await table.get(key) for key in workload.written_keys} == {b"value"}


async def test_sentinel_suspended_keeps_last_known_primary(start_redis, new_store):
    sentinel, _, _ = await start_sentinel(start_redis)
    table = new_store(sentinel.url).get_record_table("table", 1)
    assert await table.compare_and_swap("key", None, b"value", 60)
    sentinel.process.send_signal(signal.SIGSTOP)
    try:
        for _ in range(20):
            await asyncio.sleep(0.1)
            assert await table.get("key") == b"value"
    finally:
        sentinel.process.kill()
