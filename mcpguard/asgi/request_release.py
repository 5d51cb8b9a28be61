"""Passing a parsed body on to the app, and releasing a subscription's body while its stream is open."""

from typing import Any

import msgspec
from starlette.types import Message, Receive

from ..wire.requests import META_KEYS, JSONRPCRequest
from .context import RequestContext
from .interceptors import Inspection, ResponseInterceptor, ResponseStart

MAX_RETAINED_BODY = 2048
"""The size, in bytes, up to which a request is kept. A parsed body can take 40 times its size."""

_MAX_MEMBER_COUNT = 8
_MAX_STRING_LENGTH = 300


class BodyReplay(msgspec.Struct):
    """The app's `receive` for a request whose body has been read from `receive`."""

    context: RequestContext
    receive: Receive
    is_body_consumed: bool = False

    async def receive_message(self) -> Message:
        """Return first the body of `context.request`, which an inner middleware may have replaced."""
        if self.is_body_consumed:
            return await self.receive()
        self.is_body_consumed = True
        request = self.context.request
        return {"type": "http.request", "body": request.body if request else b""}


class RequestReleaser(ResponseInterceptor):
    """Empty `request` and its replacement in `replay.context` when the response starts.

    They are emptied in place, because the suspended frames of the inner middleware refer to them. Only a summary of
    `_meta` remains, for the audit record.
    """

    def __init__(self, replay: BodyReplay, request: JSONRPCRequest) -> None:
        self._replay = replay
        self._request = request

    def on_response_start(self, start: ResponseStart) -> Inspection:
        for request in self._request, self._replay.context.request or self._request:
            summary = {key: _summarize_value(request.meta[key], 2) for key in META_KEYS.keys if key in request.meta}
            request.params.clear()
            request.meta.clear()
            request.meta.update(summary)
            if self._replay.is_body_consumed:
                msgspec.structs.force_setattr(request, "body", b"")
        return Inspection.SKIP


def _summarize_value(value: Any, max_depth: int) -> Any:
    """Return a copy of the JSON value `value` that has a bounded size. Arrays are omitted."""
    if type(value) is dict:
        members = zip(value.items(), range(_MAX_MEMBER_COUNT if max_depth else 0), strict=False)
        return {key[:_MAX_STRING_LENGTH]: _summarize_value(member, max_depth - 1) for (key, member), _ in members}
    return value[:_MAX_STRING_LENGTH] if type(value) is str else None
