"""Writes that return only after a replica has received them, so that a failover does not lose them."""

import functools
import logging
from typing import Any

from redis.asyncio import RedisCluster
from redis.exceptions import ResponseError

from ..base import StoreError

logger = logging.getLogger("mcpguard")

REPLICATION_TIMEOUT = 0.5
"""Maximum time, in seconds, that a write waits for a replica."""
MAX_REPLICA_LAG = 10
"""Seconds without an acknowledgement after which writes no longer wait for a replica."""

# A replica that is still loading its first snapshot is online with offset 0.
LUA_HAS_REPLICA = f"""
local function has_replica()
    for lag in tostring(redis.pcall('INFO', 'replication')):gmatch('state=online,offset=[1-9]%d*,lag=(%d+)') do
        if tonumber(lag) <= {MAX_REPLICA_LAG} then return true end
    end
    return false
end
"""

_DEMOTION_ERRORS = "UNBLOCKED", "replica instances"
"""Substrings of the replies to WAIT from a primary that has become a replica."""


async def execute_replicated_command(redis: Any, key: str, command: tuple[Any, ...]) -> Any:
    """Send `command`, which writes `key` unless it replies 0, and return its reply once one replica has the write.

    Raises:
        StoreError: No replica acknowledged the write within `REPLICATION_TIMEOUT`. The primary has applied it.
    """
    # WAIT covers only the writes of its own connection, so both commands share a pipeline that is never redirected.
    is_cluster = isinstance(redis, RedisCluster)
    routing = {"target_nodes": redis.get_node_from_key(key)} if is_cluster else {}
    pipeline = redis.pipeline(transaction=False)
    pipeline.execute_command(*command, **routing)
    pipeline.execute_command("WAIT", 1, int(REPLICATION_TIMEOUT * 1000), **routing)
    options = {"allow_redirections": False} if is_cluster else {}
    reply, replica_count = await pipeline.execute(raise_on_error=False, **options)
    if isinstance(reply, Exception):
        raise reply
    if isinstance(replica_count, ResponseError) and not any(text in str(replica_count) for text in _DEMOTION_ERRORS):
        _warn_wait_rejected(str(replica_count))
    elif isinstance(replica_count, Exception):
        raise replica_count
    elif reply and not replica_count:
        raise StoreError(f"Redis: no replica acknowledged the write within {REPLICATION_TIMEOUT:g} s")
    return reply


@functools.lru_cache(maxsize=8)
def _warn_wait_rejected(cause: str) -> None:
    """Log each `cause` once."""
    logger.warning("Redis rejects the WAIT command, so a failover can lose the latest records: %s", cause)
