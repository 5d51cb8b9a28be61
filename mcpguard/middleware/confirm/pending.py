"""The confirmations that legacy calls are waiting for.

The worker that holds a call is not always the one that receives the client's response, so both use the store.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable
from enum import StrEnum

import msgspec

from ...oauth.principal import Principal
from ...stores import Store
from ...stores.user_records import QuotaExceeded, UserRecords
from .limits import MAX_PENDING_PER_USER, MAX_USERS, RECORD_TTL


class Status(StrEnum):
    """The state of a pending confirmation. The values are a stored format."""

    WAITING = "waiting"
    ACCEPTED = "accepted"
    DECLINED = "declined"
    UNSUPPORTED = "unsupported"
    """The client responded to the elicitation request with an error."""
    CANCELLED = "cancelled"
    """The client cancelled the call."""


class _Entry(msgspec.Struct, array_like=True):
    """One pending confirmation. The order of the fields is a stored format."""

    session_key: str
    call_key: str
    expires_at: float
    status: Status = Status.WAITING


type _Entries = dict[str, _Entry]

_decode_json = msgspec.json.Decoder(dict[str, _Entry]).decode


class PendingConfirmations:
    """Each user's pending confirmations, by the ID of their elicitation request. Methods may raise `StoreError`."""

    def __init__(self, store: Store) -> None:
        self._records = UserRecords(store.get_record_table("pending-confirmations-v1", MAX_USERS), RECORD_TTL)
        self._local_events: dict[str, asyncio.Event] = {}

    async def add_confirmation(self, user: Principal, prompt_id: str, session_key: str, call_key: str) -> None:
        """Add a confirmation with the status `WAITING`, or raise `QuotaExceeded` if `user` has too many."""

        def add_entry(entries: _Entries) -> None:
            if len(entries) >= MAX_PENDING_PER_USER:
                raise QuotaExceeded(f"the user is at the limit of {MAX_PENDING_PER_USER} pending confirmations")
            entries[prompt_id] = _Entry(session_key, call_key, time.time() + RECORD_TTL)

        await self._update_entries(user, add_entry)

    async def record_response(self, user: Principal, prompt_id: str, session_key: str, status: Status) -> bool:
        """Set `status`. Return False unless `prompt_id` was sent in this session and has had no response yet."""

        def is_match(entry_id: str, entry: _Entry) -> bool:
            return (entry_id, entry.session_key, entry.status) == (prompt_id, session_key, Status.WAITING)

        return await self._set_status(user, is_match, status)

    async def cancel_call(self, user: Principal, call_key: str) -> None:
        """Cancel the confirmation of a call, even if it has been accepted, unless the call has been forwarded."""
        await self._set_status(user, lambda _, entry: entry.call_key == call_key, Status.CANCELLED)

    async def poll_status(self, user: Principal, prompt_id: str, interval: float) -> Status | None:
        """Return the status after `interval` seconds, or as soon as this process sets it. None means no entry."""
        event = self._local_events.setdefault(prompt_id, asyncio.Event())
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(interval):
                await event.wait()
        event.clear()
        entry = _decode_entries(await self._records.read(user)).get(prompt_id)
        return entry.status if entry else None

    async def remove_confirmation(self, user: Principal, prompt_id: str) -> Status | None:
        """Remove a confirmation and return its final status, or None if it has no entry."""
        self._local_events.pop(prompt_id, None)
        entry = await self._update_entries(user, lambda entries: entries.pop(prompt_id, None))
        return entry.status if entry else None

    async def _set_status(self, user: Principal, is_match: Callable[[str, _Entry], bool], status: Status) -> bool:
        def update_matches(entries: _Entries) -> list[str]:
            prompt_ids = [prompt_id for prompt_id, entry in entries.items() if is_match(prompt_id, entry)]
            for prompt_id in prompt_ids:
                entries[prompt_id].status = status
            return prompt_ids

        # Most cancellations concern other calls, and must not cause a write.
        if not update_matches(_decode_entries(await self._records.read(user))):
            return False
        prompt_ids = await self._update_entries(user, update_matches)
        for prompt_id in self._local_events.keys() & prompt_ids:
            self._local_events[prompt_id].set()
        return bool(prompt_ids)

    async def _update_entries[T](self, user: Principal, modify: Callable[[_Entries], T]) -> T:
        """Atomically apply `modify` to the entries of `user`, and return its result."""
        results: list[T] = []

        def transform_record(record: bytes) -> bytes:
            entries = _decode_entries(record)
            results.append(modify(entries))
            return msgspec.json.encode(entries)

        await self._records.update(user, transform_record)
        return results[-1]


def _decode_entries(record: bytes) -> _Entries:
    """Return the unexpired entries. An entry expires only if its worker stopped before removing it."""
    now = time.time()
    return {prompt_id: entry for prompt_id, entry in _decode_json(record or b"{}").items() if entry.expires_at > now}
