"""The check of a policy's SQLite or Redis store."""

import contextlib
import secrets
import tempfile
from pathlib import Path

from ...policy import Policy, PolicyError
from ...policy.store import MEMORY_STORE, SQLITE_PREFIX
from ...stores import Store, StoreError, open_store
from ..report import DiagnosticReport
lazy from ...stores.redis import RedisStore

_DEFAULT_FIX = "Check `store`, its password and its permissions."
_FIXES_BY_CAUSE = {
    "maxmemory": "Raise maxmemory, or delete other data from Redis.",
    "read only replica": "Set `store` to the primary, or use a redis+sentinel:// URL.",
    "connecting to": "Start Redis, or correct the host and the port in `store`.",
}
"""By a substring of the error from Redis or redis-py."""


async def check_store(policy: Policy, report: DiagnosticReport) -> None:
    """Write and delete a record in the `store` of `policy`, and report the eviction policy of a Redis store."""
    try:
        url = policy.store_url
    except PolicyError:
        return  # The environment check reports a missing password.
    if url is None or url == MEMORY_STORE:
        return
    try:
        if url.startswith(SQLITE_PREFIX):
            await _check_sqlite(Path(url.removeprefix(SQLITE_PREFIX)).expanduser().absolute(), policy.resource, report)
        else:
            async with contextlib.aclosing(RedisStore(url, policy.resource, None)) as store:
                await _check_records(store, report)
                _report_eviction_policy(await store.read_info("memory"), report)
                if policy.broker is not None:
                    _report_durability(
                        await store.read_info("persistence") | await store.read_info("replication"), report
                    )
    except (StoreError, OSError) as error:
        fix = next((fix for cause, fix in _FIXES_BY_CAUSE.items() if cause in str(error)), _DEFAULT_FIX)
        report.add_error("store_unavailable", f"The store cannot be used: {error}", fix)


async def _check_sqlite(path: Path, namespace: str, report: DiagnosticReport) -> None:
    with contextlib.ExitStack() as stack:
        if not path.exists():
            # A database that this user creates could be inaccessible to the server's user, so test a temporary one.
            directory = next(parent for parent in path.parents if parent.exists())
            path = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=directory)), path.name)
        async with contextlib.aclosing(open_store(f"{SQLITE_PREFIX}{path}", namespace=namespace)) as store:
            await _check_records(store, report)


async def _check_records(store: Store, report: DiagnosticReport) -> None:
    table, key = store.get_record_table("check-v1", 1000), secrets.token_hex()
    if not (await table.compare_and_swap(key, None, b"1", 60) and await table.compare_and_swap(key, b"1", None)):
        raise StoreError("it did not return the record that was written")
    report.add_ok("store", "A record was written to the store, read and deleted.")


def _report_eviction_policy(memory_info: dict[str, str], report: DiagnosticReport) -> None:
    if "maxmemory_policy" not in memory_info:
        message = "Redis does not give scripts its `INFO`, so its eviction policy and a failover are undetectable."
        report.add_warning("store_info_unavailable", message, "Grant the user `+info`, if the service permits it.")
        return
    policy, limit = memory_info["maxmemory_policy"], int(memory_info.get("maxmemory", 0))
    message = f"Redis has maxmemory-policy {policy} and {f'maxmemory {limit}' if limit else 'no maxmemory'}."
    if limit and policy.startswith("allkeys"):
        fix = "Set maxmemory-policy to noeviction or a volatile-* policy."
        report.add_warning("store_evicts_records", f"{message} It can evict logins and single-use records.", fix)
    else:
        report.add_ok("store_eviction", f"{message} It evicts no records.")


def _report_durability(info: dict[str, str], report: DiagnosticReport) -> None:
    if (info.get("aof_enabled"), info.get("connected_slaves")) == ("0", "0"):
        message = "Redis has no append-only file and no replica, so a crash ends each login since its last snapshot."
        report.add_warning("store_not_durable", message, "Set appendonly to yes, or add a replica.")
