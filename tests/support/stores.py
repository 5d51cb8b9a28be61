"""Helpers for cache entries, and a factory of stores that are closed when the test ends."""

import time

import pytest

from mcpguard.stores import CacheEntry, open_store


async def put_entry(backend, key, value, *, ttl=60, tags=(1,), owner="owner", generation=None, vary=()):
    generation = await backend.get_generation(tags) if generation is None else generation
    return generation is not None and await backend.put(
        key, CacheEntry(value, time.time() + ttl, tags, generation, owner, vary)
    )


async def get_entry_value(backend, key):
    entry = await backend.get(key)
    return entry and entry.value


@pytest.fixture
async def new_store():
    stores = []

    def create_store(url, **options):
        stores.append(open_store(url, **options))
        return stores[-1]

    yield create_store
    for store in stores:
        await store.aclose()
