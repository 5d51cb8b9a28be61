"""Stores with fault injection. Each function in `faults` injects one fault, and returns when it has ended."""

import asyncio
import contextlib
import itertools
import resource
import signal
import sqlite3
from urllib.parse import quote

import redis

from tests.support.redis_nodes import PASSWORD, can_fail_over, is_replicating, start_sentinel
from tests.support.servers import wait_until

NODE_CONFIG = "appendonly yes\nmaxmemory 30mb\nmaxmemory-policy volatile-lru\n"
FAULT_DURATION = 3
RECOVERY_TIMEOUT = 60


class FaultyRedis:
    """A primary with one replica and one Sentinel."""

    def __init__(self, sentinel, primary, replica):
        url = sentinel.url.replace(f":{quote(PASSWORD)}@", "")
        self.policy_settings = f'store = "{url}"\nstore_password_env = "REDIS_PASSWORD"'
        self.faults = [
            self.pause_primary,
            self.fill_memory,
            self.restart_primary,
            self.kill_primary,
            self.suspend_primary,
            self.request_failover,
        ]
        self._sentinel, self._primary, self._replica = sentinel, primary, replica
        # With the default periods, Sentinel takes about 20 seconds to reconfigure a former primary.
        sentinel.client.execute_command("SENTINEL", "DEBUG", "info-period", 300, "publish-period", 300)
        self._set_failure_timeout(RECOVERY_TIMEOUT)

    @classmethod
    async def start(cls, start_node):
        store = cls(*await start_sentinel(start_node, NODE_CONFIG))
        await store._wait_for_replication()
        return store

    async def pause_primary(self):
        with self._suspend_process():
            await asyncio.sleep(FAULT_DURATION)

    async def fill_memory(self):
        """Another application fills the server with keys that cannot be evicted."""
        client = self._primary.client

        def write_until_full():
            with contextlib.suppress(redis.OutOfMemoryError):
                for index in itertools.count():
                    client.set(f"filler:{index}", bytes(200_000))

        async with asyncio.timeout(RECOVERY_TIMEOUT):
            # Memory becomes available again whenever Redis releases a buffer.
            for _ in range(10):
                await asyncio.to_thread(write_until_full)
                await asyncio.sleep(FAULT_DURATION / 10)
        await asyncio.to_thread(client.flushdb)  # The store uses database 1, and the filler database 0.

    async def restart_primary(self):
        """The primary crashes, and recovers from its append-only file before Sentinel reacts."""
        self._primary.process.kill()
        await asyncio.sleep(1)
        await self._start_node(self._primary)
        await self._wait_for_replication()

    async def kill_primary(self):
        self._set_failure_timeout(1)
        self._primary.process.kill()
        await self._wait_for_failover()
        await self._start_node(self._replica)
        await self._wait_for_replication()

    async def suspend_primary(self):
        """The primary resumes after a failover, and executes the commands that it has received in the meantime."""
        self._set_failure_timeout(1)
        with self._suspend_process():
            await self._wait_for_failover()
        await self._wait_for_replication()

    async def request_failover(self):
        """A planned failover, during which the former primary still accepts writes."""
        self._sentinel.client.execute_command("SENTINEL", "FAILOVER", "main")
        await self._wait_for_failover()
        await self._wait_for_replication()

    @contextlib.contextmanager
    def _suspend_process(self):
        process = self._primary.process
        process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            process.send_signal(signal.SIGCONT)

    def _set_failure_timeout(self, seconds):
        self._sentinel.client.sentinel_set("main", "down-after-milliseconds", seconds * 1000)

    async def _start_node(self, node):
        await asyncio.to_thread(node.process.wait)
        await asyncio.to_thread(node.start)

    async def _wait_for_failover(self):
        sentinel = self._sentinel.client
        await wait_until(lambda: sentinel.sentinel_master("main")["port"] == self._replica.port, RECOVERY_TIMEOUT)
        self._primary, self._replica = self._replica, self._primary
        self._set_failure_timeout(RECOVERY_TIMEOUT)

    async def _wait_for_replication(self):
        async with asyncio.timeout(RECOVERY_TIMEOUT):
            while not await asyncio.to_thread(self._is_replicated):  # noqa: ASYNC110
                await asyncio.sleep(0.1)

    def _is_replicated(self):
        with contextlib.suppress(redis.ConnectionError):
            states = self._primary.client.info("replication")
            return (
                states.get("slave0", {}).get("offset")
                and is_replicating(self._replica)
                and can_fail_over(self._sentinel)
            )
        return False


class FaultySQLite:
    """A database at `path`. `replicas` must hold the programs that use it before a fault is injected."""

    def __init__(self, path, replicas):
        self.policy_settings = f'store = "sqlite:///{path}"'
        self.faults = [self.lock_database, self.limit_file_size]
        self._path, self._replicas = path, replicas

    async def lock_database(self):
        options = {"timeout": RECOVERY_TIMEOUT, "isolation_level": None, "check_same_thread": False}
        with contextlib.closing(sqlite3.connect(self._path, **options)) as connection:
            await asyncio.to_thread(connection.execute, "BEGIN IMMEDIATE")
            await asyncio.sleep(FAULT_DURATION)

    async def limit_file_size(self):
        """The kernel rejects the replicas' writes to the database. The limit leaves room for their output."""
        original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        for replica in self._replicas:
            limits = len(replica.output) + 100_000, original_limits[1]
            resource.prlimit(replica.process.pid, resource.RLIMIT_FSIZE, limits)
        await asyncio.sleep(FAULT_DURATION)
        for replica in self._replicas:
            resource.prlimit(replica.process.pid, resource.RLIMIT_FSIZE, original_limits)
