"""Data loss detection for record tables in Redis."""

import asyncio
import time

import pytest

from mcpguard.stores import StoreFull


@pytest.fixture
def new_records(new_store, redis_server):
    return lambda: new_store(redis_server.url).get_record_table("table", 2)


async def test_record_table_without_data_loss_keeps_loss_time_and_full_capacity(new_records, database):
    records = new_records()
    loss_time = await records.get_last_data_loss_time()
    assert await records.compare_and_swap("short-lived", None, b"", 0.01)
    await asyncio.sleep(0.02)
    for expected, new in (None, b""), (b"", None), (None, b""):
        assert await records.compare_and_swap("short-lived", expected, new, 60)
    assert await records.compare_and_swap("second", None, b"", 60)
    with pytest.raises(StoreFull):
        await records.compare_and_swap("third", None, b"", 60)
    assert await new_records().get_last_data_loss_time() == loss_time <= time.time()


async def test_compare_and_swap_deletes_expired_records(new_records, database):
    records = new_records()
    await records.compare_and_swap("short-lived", None, b"", 0.01)
    await asyncio.sleep(0.02)
    await records.compare_and_swap("other", None, b"", 60)
    assert database.hlen(*database.keys("*:values-v2")) == 1


async def test_last_data_loss_time_of_empty_redis_is_its_start_time(new_records):
    started_at = time.time()
    await asyncio.sleep(1.1)
    assert await new_records().get_last_data_loss_time() <= started_at + 1


@pytest.mark.parametrize("loss", ["restart", "snapshot", "flush", "one record", "eviction", "failover", "no INFO"])
async def test_last_data_loss_time_advances_after_any_loss(new_records, redis_server, database, loss):
    await new_records().get_last_data_loss_time()
    if loss == "snapshot":
        database.save()
    # Without the delay, the server's start time would satisfy the final assertion.
    await asyncio.sleep(0 if loss in ("restart", "snapshot") else 1.1)
    assert await new_records().compare_and_swap("nonce", None, b"used", 60)
    used_at = time.time()
    await asyncio.sleep(0.002)
    match loss:
        case "restart" | "snapshot":
            redis_server.stop(), redis_server.start()
        case "flush":
            database.flushdb()
        case "one record":
            database.delete(*database.keys("*:values-v2"))
        case "eviction":
            database.config_set("maxmemory-policy", "allkeys-lru", "maxmemory", 1)
            database.ping()
            database.config_set("maxmemory", 0)
        case "failover":
            database.delete(*database.keys("*"))
            database.pipeline().replicaof("127.0.0.1", redis_server.port).replicaof("no", "one").execute()
        case "no INFO":
            database.delete(*database.keys("*"))
            database.execute_command("ACL SETUSER default -info")
    records = new_records()
    assert await records.compare_and_swap("nonce", None, b"used", 60)
    assert used_at < await records.get_last_data_loss_time() <= time.time()
