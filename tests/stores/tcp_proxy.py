"""A TCP proxy with fault injection, and a replicated Redis whose connections pass through such proxies."""

import asyncio
import contextlib

from tests.support.servers import wait_until


class TCPProxy:
    """Forwards `port` to `target_port` with `delay` seconds of latency. It stalls while `forwarding` is clear."""

    def __init__(self, target_port):
        self.target_port = target_port
        self.delay = 0
        self.forwarding = asyncio.Event()
        self.forwarding.set()
        self._relay_tasks = set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._accept_connection, "127.0.0.1")
        self.port = self._server.sockets[0].getsockname()[1]
        self.url = f"redis://127.0.0.1:{self.port}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        self.drop_connections()

    def drop_connections(self):
        """Close every connection, and discard the data that has not been forwarded."""
        while self._relay_tasks:
            self._relay_tasks.pop().cancel()

    async def _accept_connection(self, reader, writer):
        try:
            target_reader, target_writer = await asyncio.open_connection("127.0.0.1", self.target_port)
        except OSError:
            writer.close()
            return
        relays = self._relay_bytes(reader, target_writer), self._relay_bytes(target_reader, writer)
        self._relay_tasks.update(map(asyncio.create_task, relays))

    async def _relay_bytes(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(65536):
                await self.forwarding.wait()
                await asyncio.sleep(self.delay)
                writer.write(data)


class ReplicatedRedis:
    """A primary and a replica behind the one address `url`, as in a managed service."""

    def __init__(self, primary, replica, endpoint, replication_link):
        self.primary, self.url = primary, endpoint.url
        self._replica, self._endpoint, self._replication_link = replica, endpoint, replication_link

    @classmethod
    @contextlib.asynccontextmanager
    async def start(cls, start_node):
        primary = start_node(config='save ""\nrepl-diskless-sync-delay 0\n')
        async with TCPProxy(primary.port) as endpoint, TCPProxy(primary.port) as replication_link:
            replica = start_node(config=f'save ""\nreplicaof 127.0.0.1 {replication_link.port}\n')
            await wait_for_replica_acknowledgement(primary)
            yield cls(primary, replica, endpoint, replication_link)

    async def wait_for_replication(self):
        offset = self.primary.client.info("replication")["master_repl_offset"]
        await wait_until(lambda: self._replica.client.info("replication")["slave_repl_offset"] >= offset, 60)

    def stall_replication(self):
        self._replication_link.forwarding.clear()

    def fail_over(self):
        """Kill the primary and promote the replica. The writes since `stall_replication` are lost."""
        self.primary.process.kill()
        self.primary.process.wait()
        self._replica.client.replicaof("no", "one")
        self._endpoint.target_port = self._replica.port
        self._endpoint.drop_connections()


async def wait_for_replica_acknowledgement(primary):
    """Wait until the replica of `primary` has acknowledged a nonzero offset."""

    def has_acknowledged():
        primary.client.publish("replication", "")
        return primary.client.info("replication").get("slave0", {}).get("offset")

    await wait_until(has_acknowledged, 60)
