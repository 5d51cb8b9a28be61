"""The contract that every store implementation satisfies."""

import asyncio
import time

import pytest

from mcpguard.crypto import Secret
from mcpguard.stores import StoreFull, open_store
from mcpguard.stores.local import LocalStore, StateDirectory
from tests.support.stores import get_entry_value, put_entry


@pytest.fixture(params=["memory", "local", "sqlite", "sealed sqlite", "redis", "unsealed redis"])
async def store(request, tmp_path):
    url = None
    if "sqlite" in request.param:
        url = f"sqlite:///{tmp_path}/store.db"
    elif "redis" in request.param:
        url = request.getfixturevalue("redis_server").url
    store = open_store(url, secret=Secret.generate() if request.param in ("sealed sqlite", "redis") else None)
    if request.param == "local":
        store = LocalStore(StateDirectory("tests"), None)
    yield store
    await store.aclose()


async def test_get_multiple_keys_returns_entry_that_expires_last(store):
    backend = store.create_cache_backend(100_000)
    assert await backend.get(b"a") is None
    assert await put_entry(backend, b"a", b"sooner", ttl=60)
    assert await put_entry(backend, b"b", b"later", ttl=90, vary=(b"x-tenant",))
    assert await get_entry_value(backend, b"a") == b"sooner"
    entry = await backend.get(b"a", b"b", b"c")
    assert (entry.value, entry.vary) == (b"later", (b"x-tenant",))
    assert entry.expires_at > time.time() + 60


async def test_invalidate_removes_only_tagged_entries_and_rejects_older_generation(store):
    backend = store.create_cache_backend(100_000)
    await put_entry(backend, b"a", b"a", tags=(1, 2))
    await put_entry(backend, b"b", b"b", tags=(1, 3))
    generation = await backend.get_generation((1, 2))
    await backend.invalidate([2])
    assert [await get_entry_value(backend, key) for key in (b"a", b"b")] == [None, b"b"]
    assert not await put_entry(backend, b"a", b"late", tags=(1, 2), generation=generation)
    assert await put_entry(backend, b"a", b"new", tags=(1, 2))
    assert await get_entry_value(backend, b"a") == b"new"


async def test_delete_entry_removes_only_that_key(store):
    backend = store.create_cache_backend(100_000)
    for key in b"a", b"b":
        await put_entry(backend, key, key)
    await backend.delete_entry(b"a")
    await backend.delete_entry(b"absent")
    assert [await get_entry_value(backend, key) for key in (b"a", b"b")] == [None, b"b"]
    assert await put_entry(backend, b"a", b"new")
    assert await get_entry_value(backend, b"a") == b"new"


async def test_put_over_max_size_evicts_entries_of_largest_owner(store):
    backend = store.create_cache_backend(100_000)
    await put_entry(backend, b"small", b"small", owner="light user")
    assert not await put_entry(backend, b"huge", bytes(20_000))
    keys = [b"%d" % number for number in range(40)]
    for key in keys:
        assert await put_entry(backend, key, bytes(9_000), owner="heavy user")
    assert await get_entry_value(backend, b"small") == b"small"
    assert 5 <= len([key for key in keys if await backend.get(key)]) <= 11
    assert await backend.get(keys[-1])


async def test_compare_and_swap_unexpected_value_changes_nothing(store):
    records = store.get_record_table("table", 10)
    assert await records.compare_and_swap("key", None, b"", 60)
    assert not await records.compare_and_swap("key", None, b"two", 60)
    assert not await records.compare_and_swap("key", b"other", b"two", 60)
    assert await store.get_record_table("table", 10).get("key") == b""
    assert await store.get_record_table("another", 10).get("key") is None
    assert await records.compare_and_swap("key", b"", b"two", 60)
    assert await records.compare_and_swap("key", b"two", None)
    assert await records.get("key") is None


async def test_compare_and_swap_concurrent_calls_succeed_once(store):
    records = store.get_record_table("table", 10)
    assert sum(await asyncio.gather(*(records.compare_and_swap("key", None, b"used", 60) for _ in range(40)))) == 1
    assert sum(await asyncio.gather(*(records.compare_and_swap("key", b"used", b"%d" % n, 60) for n in range(40)))) == 1


async def test_record_table_at_capacity_rejects_new_keys_until_one_expires(store):
    records = store.get_record_table("table", 2)
    await records.compare_and_swap("a", None, b"a", 60)
    await records.compare_and_swap("b", None, b"b", 60)
    with pytest.raises(StoreFull):
        await records.compare_and_swap("c", None, b"c", 60)
    assert await records.compare_and_swap("b", b"b", b"short-lived", 0.02)
    await asyncio.sleep(0.05)
    assert await records.get("b") is None
    assert await records.compare_and_swap("c", None, b"c", 60)
    assert await records.get("a") == b"a"


async def test_store_after_aclose_reconnects(store):
    backend, records = store.create_cache_backend(100_000), store.get_record_table("table", 2)
    await put_entry(backend, b"a", b"a")
    await records.compare_and_swap("a", None, b"a", 60)
    await store.aclose()
    assert (await get_entry_value(backend, b"a"), await records.get("a")) == (b"a", b"a")


async def test_put_into_cache_full_of_long_lived_entries_succeeds_for_another_owner(store):
    backend = store.create_cache_backend(100_000)
    for number in range(120):
        await put_entry(backend, b"%d" % number, b"", owner="heavy user", ttl=3600)
    for key in b"a", b"b", b"c":
        await put_entry(backend, key, key, owner="light user", ttl=60)
    assert [await get_entry_value(backend, key) for key in (b"a", b"b", b"c")] == [b"a", b"b", b"c"]


async def test_record_table_over_reduced_capacity_allows_updates(store):
    for key in "a", "b":
        await store.get_record_table("table", 2).compare_and_swap(key, None, b"old", 60)
    assert await store.get_record_table("table", 1).compare_and_swap("a", b"old", b"new", 60)


async def test_entry_after_backward_clock_step_keeps_its_remaining_ttl(store, clock):
    backend = store.create_cache_backend(100_000)
    await put_entry(backend, b"a", b"a", ttl=60)
    clock.shift(-3600)
    assert 0 < (await backend.get(b"a")).expires_at - time.time() <= 60.1
