"""Results that a release cached. The `label` of a result tells whether the release's app or the current one made it."""

import asyncio

import httpx2
import pytest

from mcpguard.client import CachingTransport
from tests.compatibility import deployment

TOOLS_REQUEST = "tools/list", None, None
PROMPTS_REQUEST = "prompts/list", None, None
READ_REQUEST = "resources/read", deployment.READ_PARAMS, {"accept-language": "en"}

# Without a secret, Redis holds no results.
pytestmark = pytest.mark.parametrize(
    ("store_backend", "has_secret"), [("sqlite", True), ("sqlite", False), ("redis", True)]
)


class CacheReader:
    """Sends requests with the access token that the release cached results for."""

    def __init__(self, http, token):
        self._http = http
        self._token = token

    async def fetch_label(self, request):
        method, params, headers = request
        return (await deployment.fetch_result(self._http, method, params, token=self._token, headers=headers))["label"]

    async def poll_label(self, request):
        """Retry a miss, which a slow Redis causes too. The current app's results have no TTL, so none is stored."""
        for _ in range(10):
            if (label := await self.fetch_label(request)) == "release":
                break
            await asyncio.sleep(0.5)
        return label


@pytest.fixture
def guard(restored_store_url, has_secret):
    return deployment.create_guard(restored_store_url, has_secret=has_secret)


@pytest.fixture
async def server_reader(guard, release_values):
    async with deployment.connect_guard(guard) as http:
        yield CacheReader(http, release_values["access_token"])


@pytest.fixture
def client_cache(restored_store_url):
    return CachingTransport(httpx2.ASGITransport(deployment.create_mcp_app()), store=restored_store_url)


@pytest.fixture
async def client_reader(client_cache, release_values):
    async with httpx2.AsyncClient(transport=client_cache, base_url=deployment.REMOTE_RESOURCE) as http:
        yield CacheReader(http, release_values["access_token"])


async def test_server_cache_entry_from_release_is_not_served(server_reader):
    # Its key does not cover the request's headers and claims, so it may be another tenant's result.
    assert await server_reader.fetch_label(TOOLS_REQUEST) == "current"
    assert await server_reader.fetch_label(READ_REQUEST) == "current"


async def test_client_cache_entry_from_release_is_hit_until_expiry(client_reader, release_clock, store_backend):
    if store_backend == "redis":  # The release's entry keys have no hash tag, so they are not read.
        assert await client_reader.fetch_label(TOOLS_REQUEST) == "current"
        return
    assert await client_reader.poll_label(TOOLS_REQUEST) == "release"
    assert await client_reader.poll_label(READ_REQUEST) == "release"
    release_clock.shift(600)
    assert await client_reader.fetch_label(TOOLS_REQUEST) == "current"


async def test_client_cache_entry_invalidated_by_either_version_is_miss(client_reader, client_cache):
    assert await client_reader.fetch_label(PROMPTS_REQUEST) == "current"
    await client_cache.invalidate(deployment.REMOTE_RESOURCE, "tools/list")
    await client_cache.invalidate(deployment.REMOTE_RESOURCE, uri=deployment.READ_PARAMS["uri"])
    assert await client_reader.fetch_label(TOOLS_REQUEST) == "current"
    assert await client_reader.fetch_label(READ_REQUEST) == "current"
