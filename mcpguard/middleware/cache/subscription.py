"""One `subscriptions/listen` stream that the guard itself opens to the app."""

import asyncio
import contextlib
import contextvars
import logging
import time
from collections.abc import Awaitable, Callable
from enum import Enum, auto
from typing import Any

import msgspec
from starlette.types import ASGIApp, Scope

from ...asgi.context import ANONYMOUS, RequestContext
from ...asgi.interceptors import BodyFormat, Inspection, ResponseInterceptor, ResponseStart
from ...asgi.subrequest import Subrequest
from ...cache import ResultCache
from ...wire.constants import LISTEN, OWN_REQUEST_META, SUBSCRIPTION_ACKNOWLEDGED, UNKNOWN_METHOD_STATUSES
from ...wire.messages import JSONRPCMessage
from ...wire.requests import parse_request

logger = logging.getLogger("mcpguard")

ACK_TIMEOUT = 0.25
"""Maximum time, in seconds, that a request waits for the app to acknowledge a subscription."""
MAX_RETRY_DELAY = 30.0
"""Maximum delay between reconnections, in seconds. It also applies to an app that has never acknowledged."""
_MIN_RETRY_DELAY = 0.1
_MIN_STABLE_DURATION = 1.0


class SubscriptionState(Enum):
    DISCONNECTED = auto()
    """The app may announce changes that do not arrive."""
    ACKNOWLEDGED = auto()
    UNSUPPORTED = auto()
    """The app does not announce these changes on such a stream."""


class Subscription(ResponseInterceptor):
    """Apply the notifications of an anonymous subscription to `cache`, and reconnect when its stream ends.

    Args:
        app: The app to subscribe to.
        build_scope: Returns the ASGI scope for each connection attempt.
        notifications: The filter to request.
        cache: The cache to invalidate.
        on_gap: Called whenever notifications may have been missed.
    """

    def __init__(
        self,
        app: ASGIApp,
        build_scope: Callable[[], Scope],
        notifications: dict[str, Any],
        cache: ResultCache,
        on_gap: Callable[[], Awaitable[None]],
    ) -> None:
        self.state = SubscriptionState.DISCONNECTED
        self._app = app
        self._build_scope = build_scope
        params = {"notifications": notifications, "_meta": OWN_REQUEST_META}
        envelope = {"jsonrpc": "2.0", "id": "mcpguard", "method": LISTEN, "params": params}
        self._request = parse_request(msgspec.json.encode(envelope))
        self._cache = cache
        self._on_gap = on_gap
        self._has_gap = False
        self._was_acknowledged = False
        self._status = 0
        self._has_responded = asyncio.Event()
        # An empty context keeps the app from attributing the subscription to the current principal.
        self._task = asyncio.create_task(self._maintain_stream(), context=contextvars.Context())

    @property
    def is_running(self) -> bool:
        """False after `aclose`, or once the retry delay of a subscription that was never acknowledged has passed."""
        return not self._task.done()

    async def wait_for_acknowledgement(self) -> None:
        """Wait up to `ACK_TIMEOUT` seconds. A later acknowledgement counts as a gap."""
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._has_responded.wait(), ACK_TIMEOUT)
        finally:
            self._has_gap = True

    async def aclose(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])

    def on_response_start(self, start: ResponseStart) -> Inspection:
        self._status = start.status
        return Inspection.INSPECT if start.body_format is BodyFormat.SSE else Inspection.SKIP

    async def process_message(self, message: JSONRPCMessage) -> JSONRPCMessage:
        if message.method == SUBSCRIPTION_ACKNOWLEDGED:
            if (message.params or {}).get("notifications"):
                if self._has_gap:
                    await self._on_gap()
                self.state, self._was_acknowledged = SubscriptionState.ACKNOWLEDGED, True
            else:
                self.state = SubscriptionState.UNSUPPORTED
            self._has_responded.set()
        await self._cache.handle_notification(message)
        return message

    async def _maintain_stream(self) -> None:
        retry_delay = 0.0
        while True:
            started_at = time.monotonic()
            await self._run_stream()
            if not self._was_acknowledged:
                await asyncio.sleep(MAX_RETRY_DELAY)
                return
            was_stable = time.monotonic() > started_at + _MIN_STABLE_DURATION
            retry_delay = 0 if was_stable else min(max(2 * retry_delay, _MIN_RETRY_DELAY), MAX_RETRY_DELAY)
            await asyncio.sleep(retry_delay)

    async def _run_stream(self) -> None:
        self._status = 0
        try:
            subrequest = Subrequest(self._build_scope(), self._request, RequestContext(authentication=ANONYMOUS))
            await subrequest.send_to(self._app, self)
        except Exception as error:
            self._status = 0
            logger.info("The app raised %s on the guard's own %s request.", type(error).__name__, LISTEN)
        was_connected = self.state is SubscriptionState.ACKNOWLEDGED
        is_unsupported = not self._was_acknowledged and self._status in UNKNOWN_METHOD_STATUSES
        self.state = SubscriptionState.UNSUPPORTED if is_unsupported else SubscriptionState.DISCONNECTED
        self._has_gap = True
        self._has_responded.set()
        if was_connected:
            await self._on_gap()  # The app may be restarting as another version.
