"""A bound on the total size of the large response bodies that this process buffers for inspection."""

import asyncio
import logging
import time
import weakref

from starlette.types import Message, Scope, Send

from .context import get_context

logger = logging.getLogger("mcpguard")

LARGE_BODY_SIZE = 2**20
"""Bytes above which a buffered body counts against `MAX_TOTAL_SIZE`."""
MAX_TOTAL_SIZE = 128 * 2**20
USER_QUOTA_DIVISOR = 4
"""One user's bodies share `MAX_TOTAL_SIZE // USER_QUOTA_DIVISOR` bytes, so that they leave memory for other users."""
SLOW_READER_TIMEOUT = 10
"""Seconds that a client has to read a large body, if another response is waiting for its memory."""

_SLICE_SIZE = 256 * 1024
_POLL_INTERVAL = 0.05

# In order of reservation. The references are weak, because a `send` is not notified if the app abandons its response.
_senders = weakref.WeakKeyDictionary["LargeBodySender", int]()


class LargeBodySender:
    """An ASGI `send` that keeps a large body's memory reserved until the client has read it."""

    def __init__(self, send: Send, user: tuple[str, str] | None) -> None:
        self.user = user
        self._send = send
        self._deadline: asyncio.Timeout | None = None
        self._started_at = 0.0
        self._is_aborted = False

    async def reserve_memory(self, size: int) -> None:
        """Wait until this body may hold `size` bytes, within its user's quota and within the total."""
        while competitors := self._find_competitors(size):
            for sender in competitors:
                sender.abort_if_slow()
            del competitors, sender  # A strong reference would keep an abandoned reservation.
            await asyncio.sleep(_POLL_INTERVAL)
        _senders[self] = size

    def _find_competitors(self, size: int) -> list[LargeBodySender]:
        """Return the senders to wait for. The oldest of a group may exceed its limit, which prevents a deadlock."""
        user_senders = [sender for sender in _senders if sender.user == self.user]
        for senders, max_size in (user_senders, MAX_TOTAL_SIZE // USER_QUOTA_DIVISOR), ([*_senders], MAX_TOTAL_SIZE):
            others = [sender for sender in senders if sender is not self]
            if others and senders[0] is not self and sum(map(_senders.__getitem__, others)) + size > max_size:
                return others
        return []

    async def __call__(self, message: Message) -> None:
        body = message.get("body", b"")
        if self._is_aborted:
            return
        if len(body) <= _SLICE_SIZE:
            await self._send(message)
            return
        self._started_at = time.monotonic()
        try:
            # A server would accept the whole body at once, and hold it for as long as the client stalls.
            async with asyncio.timeout(None) as self._deadline:
                for start in range(0, len(body), _SLICE_SIZE):
                    more_body = start + _SLICE_SIZE < len(body) or message.get("more_body", False)
                    await self._send({**message, "body": body[start : start + _SLICE_SIZE], "more_body": more_body})
        except TimeoutError:
            if not self._is_aborted:
                raise
            subject = self.user and self.user[1]
            logger.warning("Aborted a response of %d bytes to %.200r, who read it too slowly.", len(body), subject)
        finally:
            self._deadline = None
            self.release_memory()

    def release_memory(self) -> None:
        _senders.pop(self, None)

    def abort_if_slow(self) -> None:
        if self._deadline and not self._is_aborted and time.monotonic() > self._started_at + SLOW_READER_TIMEOUT:
            self._is_aborted = True
            self._deadline.reschedule(0)


async def reserve_memory(scope: Scope, send: Send, size: int) -> LargeBodySender:
    """Wait until a body of `size` bytes may be buffered, and return the `send` to use from then on."""
    if not isinstance(send, LargeBodySender):
        principal = context.principal if (context := get_context(scope)) else None
        send = LargeBodySender(send, (principal.issuer, principal.subject) if principal else None)
    await send.reserve_memory(size)
    return send
