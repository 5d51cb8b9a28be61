"""Per-address and per-user quotas, which keep one requester from exhausting a shared resource."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from weakref import WeakValueDictionary

from starlette.requests import Request

from .._utils.window_counter import FixedWindowCounter, Window
from ..oauth.client_address import get_address_key
from ..oauth.ssrf import is_public_address
from .errors import TemporarilyUnavailable, add_log_detail

WINDOW_DURATION = 60
QUEUE_TIMEOUT = 30
"""Maximum time, in seconds, that an attempt waits for one of its key's concurrent attempts to finish."""
_MAX_KEYS = 10_000


def get_public_address_key(request: Request) -> str | None:
    """Return the quota key for the client address of `request`, or None if the address is not public.

    A non-public address may be a proxy's, and then one client could exhaust the quota of all the others.
    """
    if request.client is None:
        return None
    try:
        return get_address_key(request.client) if is_public_address(request.client.host) else None
    except ValueError:
        return None


class QuotaTracker:
    """Allow each key `limit` uses per window in this process. `component` names the resource in error messages."""

    def __init__(self, component: str, limit: int) -> None:
        self._component = component
        self._limit = limit
        self._counter = FixedWindowCounter[str](_MAX_KEYS)
        self._semaphores = WeakValueDictionary[str, asyncio.Semaphore]()

    def consume_quota(self, key: str) -> None:
        """Count one use by `key`, or raise `TemporarilyUnavailable` if its quota is exhausted."""
        self._check_quota(key).count += 1

    @contextlib.asynccontextmanager
    async def limit_failures(self, key: str | None, error_type: type[Exception]) -> AsyncIterator[None]:
        """Run the block, and count it as a use by `key` only if it raises `error_type`. A `key` of None is exempt.

        A failure is known only at the end of the block, so at most `limit` blocks run concurrently for one key.

        Raises:
            TemporarilyUnavailable: The quota is exhausted.
            TimeoutError: The block could not start within `QUEUE_TIMEOUT`.
        """
        if key is None:
            yield
            return
        self._check_quota(key)
        semaphore = self._semaphores.setdefault(key, asyncio.Semaphore(self._limit))
        async with asyncio.timeout(QUEUE_TIMEOUT):
            await semaphore.acquire()
        try:
            window = self._check_quota(key)
            yield
        except error_type:
            window.count += 1
            raise
        finally:
            semaphore.release()

    def _check_quota(self, key: str) -> Window:
        """Return the current window for `key` if it has quota left."""
        window = self._counter.get_window(key, WINDOW_DURATION)
        if window.count >= self._limit:
            detail = f"{key} has reached the limit of {self._limit} attempts in {WINDOW_DURATION} seconds"
            raise add_log_detail(TemporarilyUnavailable(self._component), detail)
        return window
