"""A SQLite database that is shared, corrupt, locked or owned by another program."""

import asyncio
import contextlib
import random
import sqlite3
import sys
import time

import pytest

from mcpguard.crypto import Secret
from mcpguard.stores import StoreError
from tests.support.programs import ROOT
from tests.support.stores import get_entry_value, put_entry

WRITER_SCRIPT = """
import asyncio, itertools, sys
from mcpguard.stores import open_store
from tests.support.stores import put_entry

async def main(url):
    store = open_store(url)
    backend, records = store.create_cache_backend(200_000), store.get_record_table("table", 9)
    for _ in range(20):
        while True:
            count = await records.get("count")
            if await records.compare_and_swap("count", count, b"%d" % (int(count or 0) + 1), 60):
                break
    for number in itertools.count():
        key = b"%d" % (number % 50)
        await put_entry(backend, key, key * 3000)
        if number == 50:
            print(flush=True)

asyncio.run(main(sys.argv[1]))
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "new directory" / "cache.db"


@pytest.fixture
def store(new_store, path):
    return new_store(f"sqlite:///{path}")


@pytest.fixture
def new_backend(new_store, path):
    return lambda **options: new_store(f"sqlite:///{path}", **options).create_cache_backend(200_000)


async def test_database_and_journals_are_accessible_only_to_owner(store, path):
    backend = store.create_cache_backend(200_000)
    for _ in range(2):
        await put_entry(backend, b"a", b"a")
        assert [file.stat().st_mode & 0o777 for file in path.parent.iterdir()] == [0o600] * 4
        await store.aclose()
        path.chmod(0o644)


async def test_new_database_is_created_with_private_mode(store, path, monkeypatch):
    """A process that opened the file before a later `chmod` would keep its read access."""
    monkeypatch.setattr(type(path), "chmod", lambda *_: None)
    await put_entry(store.create_cache_backend(200_000), b"a", b"a")
    assert [file.stat().st_mode & 0o777 for file in (path.parent, path)] == [0o700, 0o600]


async def test_entries_and_invalidations_are_shared_within_namespace_and_secret(new_backend):
    first, other = new_backend(), new_backend()
    await put_entry(first, b"a", b"a")
    for isolated_backend in new_backend(namespace="other"), new_backend(secret=Secret.generate()):
        assert await isolated_backend.get(b"a") is None
    assert await get_entry_value(other, b"a") == b"a"
    await other.invalidate([1])
    assert await first.get(b"a") is None


@pytest.mark.parametrize("secret", [None, Secret.generate()])
async def test_get_after_replacement_or_deletion_does_not_return_decoded_copy(new_backend, path, secret):
    reader, writer = new_backend(secret=secret), new_backend(secret=secret)
    for value in b"x" * 999 + b"1", b"x" * 999 + b"2":
        await put_entry(writer, b"a", value)
        assert [await get_entry_value(reader, b"a") for _ in range(2)] == [value] * 2
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.execute("DELETE FROM entries")
    assert await reader.get(b"a") is None


async def test_get_entry_larger_than_readers_max_size_returns_it(new_backend, store):
    await put_entry(new_backend(), b"a", bytes(10_000))
    assert await get_entry_value(store.create_cache_backend(5000), b"a") == bytes(10_000)


async def test_concurrent_killed_writers_lose_and_corrupt_nothing(store, path):
    command = sys.executable, "-c", WRITER_SCRIPT, f"sqlite:///{path}"
    writers = [await asyncio.create_subprocess_exec(*command, cwd=ROOT, stdout=-1) for _ in range(4)]
    try:
        assert [await writer.stdout.readline() for writer in writers] == [b"\n"] * 4
    finally:
        for writer in writers:
            writer.kill()
            await writer.wait()
    assert await store.get_record_table("table", 9).get("count") == b"80"
    backend = store.create_cache_backend(200_000)
    stored_values = {
        key: value for key in (b"%d" % n for n in range(50)) if (value := await get_entry_value(backend, key))
    }
    assert len(stored_values) > 20
    assert all(value == key * 3000 for key, value in stored_values.items())


async def test_file_size_stays_near_max_size(store, path):
    backend = store.create_cache_backend(1_000_000)
    for number in range(2000):
        await put_entry(backend, b"%d" % number, bytes(3000), owner=str(number))
    await store.aclose()
    assert 500_000 < path.stat().st_size < 1_500_000


@pytest.mark.parametrize("corrupt_bytes", [lambda data: b"garbage" * 999, lambda data: data[: len(data) // 2]])
async def test_corrupt_database_is_miss_and_is_quarantined(store, path, corrupt_bytes):
    backend = store.create_cache_backend(200_000)
    await put_entry(backend, b"a", b"a")
    await store.aclose()
    path.write_bytes(corrupted := corrupt_bytes(path.read_bytes()))
    assert await backend.get(b"a") is None
    assert await put_entry(backend, b"a", b"new")
    assert await get_entry_value(backend, b"a") == b"new"
    assert path.with_name("cache.db.damaged").read_bytes() == corrupted


async def test_get_with_any_corrupt_byte_returns_correct_value_or_miss(store, path):
    backend, rng = store.create_cache_backend(200_000), random.Random(1)
    await put_entry(backend, b"a", b"right" * 100)
    await store.aclose()
    original = path.read_bytes()
    for index in rng.sample([index for index, byte in enumerate(original) if byte], 200):
        path.write_bytes(original[:index] + bytes([original[index] ^ rng.randrange(1, 256)]) + original[index + 1 :])
        assert await get_entry_value(backend, b"a") in (None, b"right" * 100)
        await put_entry(backend, b"b", b"b")
        await store.aclose()


async def test_get_value_modified_on_disk_is_miss(store, path):
    backend = store.create_cache_backend(200_000)
    await put_entry(backend, b"a", b"right")
    await store.aclose()
    path.write_bytes(path.read_bytes().replace(b"right", b"wrong"))
    assert await backend.get(b"a") is None


async def test_get_value_copied_to_another_key_is_miss(store, path):
    backend = store.create_cache_backend(200_000)
    for key in b"a", b"b":
        await put_entry(backend, key, key)
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.execute("UPDATE entries SET packed = (SELECT packed FROM entries ORDER BY rowid LIMIT 1)")
    assert [await get_entry_value(backend, key) for key in (b"a", b"b")] == [b"a", None]


async def test_record_capacity_is_per_namespace(new_store, path):
    for namespace in "one", "other":
        assert (
            await new_store(f"sqlite:///{path}", namespace=namespace)
            .get_record_table("table", 1)
            .compare_and_swap("k", None, b"", 60)
        )


async def test_database_of_another_program_is_not_modified(store, path):
    path.parent.mkdir()
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.execute("CREATE TABLE entries (user_data)")
    before = path.read_bytes()
    assert not await put_entry(store.create_cache_backend(200_000), b"a", b"a")
    with pytest.raises(StoreError, match="another program"):
        await store.get_record_table("table", 9).get("nonce")
    assert path.read_bytes() == before


async def test_deleted_database_invalidates_entries_and_generations(new_backend, path):
    backend = new_backend()
    await put_entry(backend, b"a", b"a")
    generation = await backend.get_generation((1,))
    for file in path.parent.iterdir():
        file.unlink()
    assert await backend.get(b"a") is None
    assert not await put_entry(backend, b"a", b"late", generation=generation)
    assert await put_entry(backend, b"a", b"new")


async def test_invalidation_while_database_is_locked_is_applied_later(new_backend, path, monkeypatch):
    monkeypatch.setattr("mcpguard.stores.sqlite.database.BUSY_TIMEOUT", 0.05)
    backend = new_backend()
    await put_entry(backend, b"a", b"a")
    with contextlib.closing(sqlite3.connect(path)) as other:
        other.execute("BEGIN IMMEDIATE")
        await backend.invalidate([1])
        assert await backend.get(b"a") is None
    assert await backend.get(b"a") is None
    assert await new_backend().get(b"a") is None


async def test_put_waiting_for_lock_does_not_block_event_loop(new_backend, path):
    backend = new_backend()
    await put_entry(backend, b"a", b"a")
    with contextlib.closing(sqlite3.connect(path)) as other:
        other.execute("BEGIN IMMEDIATE")
        write_task = asyncio.create_task(put_entry(backend, b"b", b"b"))
        await asyncio.sleep(0.05)
        assert not write_task.done()
    assert await write_task


@pytest.mark.parametrize("loss", ["corruption", "deletion"])
async def test_last_data_loss_time_advances_after_database_is_replaced(new_store, store, path, loss):
    def open_new_table():
        return new_store(f"sqlite:///{path}").get_record_table("table", 9)

    records = store.get_record_table("table", 9)
    await records.compare_and_swap("nonce", None, b"used", 60)
    await store.aclose()
    assert await records.get_last_data_loss_time() == 0
    await store.aclose()
    used_at = time.time()
    if loss == "corruption":
        path.write_bytes(b"garbage" * 999)
        with pytest.raises(StoreError):
            await open_new_table().get("nonce")
    else:
        path.unlink()
        assert await records.get("nonce") is None
    assert used_at <= await open_new_table().get_last_data_loss_time() <= time.time()


async def test_persistent_lock_is_waited_for_only_once(new_backend, path, monkeypatch):
    monkeypatch.setattr("mcpguard.stores.sqlite.database.BUSY_TIMEOUT", 0.5)
    backend = new_backend()
    await put_entry(backend, b"a", b"a")
    with contextlib.closing(sqlite3.connect(path)) as other:
        other.execute("BEGIN IMMEDIATE")
        async with asyncio.timeout(20):
            assert not any(await asyncio.gather(*(put_entry(backend, b"b", b"b") for _ in range(100))))
        assert await get_entry_value(backend, b"a") == b"a"
    assert await put_entry(backend, b"b", b"b")


async def test_initialization_of_locked_database_waits_until_busy_timeout(new_store, path, monkeypatch):
    path.parent.mkdir()
    short_timeout_table, long_timeout_table = (
        new_store(f"sqlite:///{path}").get_record_table("table", 9) for _ in range(2)
    )
    with contextlib.closing(sqlite3.connect(path)) as other:
        other.execute("BEGIN IMMEDIATE")
        monkeypatch.setattr("mcpguard.stores.sqlite.database.BUSY_TIMEOUT", 0.05)
        with pytest.raises(StoreError, match="locked"):
            await asyncio.wait_for(short_timeout_table.get("nonce"), 10)
        monkeypatch.setattr("mcpguard.stores.sqlite.database.BUSY_TIMEOUT", 60)
        write_task = asyncio.create_task(long_timeout_table.compare_and_swap("nonce", None, b"used", 60))
        await asyncio.sleep(0.1)
    assert await write_task


async def test_records_in_shared_file_are_isolated_by_namespace(new_store, tmp_path):
    first, second = (
        new_store(f"sqlite:///{tmp_path}/db", namespace=name).get_record_table("nonces", 10) for name in "ab"
    )
    assert await first.compare_and_swap("key", None, b"value", 60)
    assert await second.get("key") is None


async def test_invalidation_that_cannot_be_written_reaches_other_process(new_backend, path, monkeypatch):
    monkeypatch.setattr("mcpguard.stores.sqlite.database.BUSY_TIMEOUT", 0.05)
    writer, reader = new_backend(), new_backend()
    await put_entry(writer, b"a", b"old")
    assert await get_entry_value(reader, b"a") == b"old"
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        await writer.invalidate([1])
        assert await reader.get(b"a") is None
    assert await new_backend().get(b"a") is None
    assert await put_entry(reader, b"a", b"new")
