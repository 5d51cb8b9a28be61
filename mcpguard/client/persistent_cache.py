"""The default location of the client's cache, which all programs of a user share, and its erasure at logout."""

from collections.abc import Iterable
from contextlib import aclosing
from pathlib import Path

import platformdirs

from ..oauth.errors import OAuthError
from ..stores import StoreError
from .caching import CachingTransport


def get_default_cache_path() -> Path:
    """Return the path of the SQLite database. The file may not exist."""
    return platformdirs.user_cache_path("mcpguard") / "results.db"


def get_default_cache_url() -> str:
    """Return the store URL of the database."""
    return f"sqlite:///{get_default_cache_path()}"


async def erase_cached_results(server: str, other_store_urls: Iterable[str]) -> None:
    """Erase the results of `server` from the default cache and from `other_store_urls`, or raise `OAuthError`."""
    store_urls = {*other_store_urls, *([get_default_cache_url()] if get_default_cache_path().exists() else [])}
    errors = []
    for store_url in store_urls:
        try:
            async with aclosing(CachingTransport(store=store_url)) as cache:
                await cache.clear(server)
        except (StoreError, OSError, ValueError) as error:
            errors.append(str(error).removesuffix("."))
    if errors:
        raise OAuthError("cache_not_cleared", f"The cached results could not be erased: {'; '.join(errors)}.")
