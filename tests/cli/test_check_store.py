"""The store check of `mcpguard check`."""

import pytest
import redis

from tests.support.findings import collect_findings
from tests.support.issuer import RESOURCE
from tests.support.ports import reserve_port


@pytest.fixture
def check_store(tmp_path, issuer):
    async def collect_store_codes(url, *options):
        path = tmp_path / "policy.toml"
        path.write_text(f'resource = "{RESOURCE}"\nstore = "{url}"\n[[issuers]]\nurl = "{issuer.url}"')
        findings = await collect_findings("check", *options, path)
        return [finding["code"] for finding in findings.all if finding["code"].startswith("store")]

    return collect_store_codes


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("CONFIG SET maxmemory 30mb maxmemory-policy volatile-lru", ["store", "store_eviction"]),
        ("CONFIG SET maxmemory 30mb maxmemory-policy allkeys-lru", ["store", "store_evicts_records"]),
        ("ACL SETUSER default -info", ["store", "store_info_unavailable"]),
        ("ACL SETUSER default -eval", ["store_unavailable"]),
        ("CONFIG SET maxmemory 1", ["store_unavailable"]),
    ],
)
async def test_check_redis_store_reports_its_configuration(check_store, redis_server, command, expected):
    with redis.Redis("127.0.0.1", redis_server.port) as database:
        database.execute_command(*command.split())
    assert await check_store(redis_server.url) == expected


async def test_check_unreachable_store_fails_unless_offline(check_store):
    url = f"redis://127.0.0.1:{reserve_port()}"
    assert (await check_store(url), await check_store(url, "--offline")) == (["store_unavailable"], [])


async def test_check_new_sqlite_store_leaves_no_file(check_store, tmp_path):
    assert await check_store(f"sqlite:///{tmp_path}/new/store.db") == ["store"]
    assert await check_store(f"sqlite:///{tmp_path}/policy.toml/store.db") == ["store_unavailable"]
    assert [path.name for path in tmp_path.iterdir()] == ["policy.toml"]


@pytest.mark.parametrize(
    ("command", "expected_fix"),
    [
        ("CONFIG SET maxmemory 1", "Raise maxmemory"),
        ("REPLICAOF 127.0.0.1 {port}", "to the primary"),
        ("", "Start Redis"),
    ],
)
async def test_check_unusable_redis_gives_fix_for_cause(policy_file, redis_server, command, expected_fix):
    if command:
        with redis.Redis("127.0.0.1", redis_server.port) as database:
            database.execute_command(*command.format(port=reserve_port()).split())
    else:
        redis_server.stop()
    findings = await collect_findings("check", policy_file(f'store = "{redis_server.url}"'))
    [fix] = [finding["fix"] for finding in findings.all if finding["code"] == "store_unavailable"]
    assert expected_fix in fix


@pytest.mark.parametrize("appendonly", ["yes", "no"])
async def test_check_broker_warns_unless_redis_is_durable(tmp_path, redis_server, appendonly):
    with redis.Redis("127.0.0.1", redis_server.port) as database:
        database.config_set("appendonly", appendonly)
    path = tmp_path / "policy.toml"
    path.write_text(
        f'resource = "http://127.0.0.1:8000/mcp"\nstore = "{redis_server.url}"\n[broker]\nupstream = "development"'
    )
    codes = [finding["code"] for finding in (await collect_findings("check", path)).all]
    assert ("store" in codes, "store_not_durable" in codes) == (True, appendonly == "no")
