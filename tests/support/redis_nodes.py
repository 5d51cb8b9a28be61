"""Redis servers with a configuration file, for replication, Sentinel and clusters."""

import redis

from tests.support.ports import reserve_port
from tests.support.programs import find_program
from tests.support.servers import wait_until

PASSWORD = "test password"


def start_redis_node(run_program, parent_directory, *options, config="", password=None):
    """Return a running `Program` whose `client` is connected to it."""
    port = reserve_port()
    (directory := parent_directory / str(port)).mkdir()
    (directory / "redis.conf").write_text(config)
    options = *options, "--bind", "127.0.0.1", "--port", port, "--dir", directory
    server = run_program(find_program("redis-server"), directory / "redis.conf", *options, port=port)
    server.client = redis.Redis("127.0.0.1", port, password=password, decode_responses=True)
    return server


async def start_sentinel(start_node, node_config=""):
    """Return a Sentinel without a password, and the primary and the replica of its service `main`, which have one."""
    config = f'save ""\nrepl-diskless-sync-delay 0\nrequirepass "{PASSWORD}"\nmasterauth "{PASSWORD}"\n{node_config}'
    primary = start_node(config=config, password=PASSWORD)
    replica = start_node(config=f"replicaof 127.0.0.1 {primary.port}\n{config}", password=PASSWORD)
    await wait_until(lambda: is_replicating(replica), 60)
    settings = f"monitor main 127.0.0.1 {primary.port} 1", f'auth-pass main "{PASSWORD}"'
    settings += "down-after-milliseconds main 1000", "failover-timeout main 3000"
    sentinel = start_node("--sentinel", config="".join(f"sentinel {setting}\n" for setting in settings))
    await wait_until(lambda: can_fail_over(sentinel), 60)
    sentinel.url = f"redis+sentinel://:test%20password@127.0.0.1:{reserve_port()},127.0.0.1:{sentinel.port}/main/1"
    return sentinel, primary, replica


def is_replicating(server):
    return server.client.info("replication").get("master_link_status") == "up"


def can_fail_over(sentinel):
    states = sentinel.client.sentinel_slaves("main")
    return [(state["flags"], state["master-link-status"]) for state in states] == [("slave", "ok")]
