"""What a request that is forwarded to the server, and its response, mean for the cache."""

from collections.abc import Awaitable, Callable

import msgspec

from ..wire.constants import CACHEABLE_METHODS, COMPLETE, LISTEN, NOTIFICATION_PREFIX, SESSION_HEADER, SUBSCRIBE
from ..wire.messages import JSONRPCMessage
from ..wire.requests import LARGE_REQUEST_SIZE, JSONRPCRequest
from .keys import compute_digest
from .result_cache import ResultCache

type WriteCallback = Callable[[JSONRPCMessage | None, bool], Awaitable[None]]
"""Gets the response to a request that may have changed results, if there was one, and whether it is a failure."""

_TRUE = msgspec.Raw(b"true")
_READ_ONLY_METHODS = CACHEABLE_METHODS | {
    *("initialize", "ping", "logging/setLevel", "tasks/list", COMPLETE, LISTEN, SUBSCRIBE, "resources/unsubscribe"),
}


class ForwardedRequest:
    """Apply the effects of one request to `cache`: change notifications, writes and the state of its session.

    Call `start` before sending the request, `record_response_start` and `process_message` before passing each part
    of the response on, and `finish` at the end, however the request ended.

    Args:
        cache: The cache to update.
        server: Distinguishes the servers that share `cache`.
        request: The message, or None for a request without one, such as a GET.
        session_id: The request's `Mcp-Session-Id`.
        on_write: Called once if the request may have changed results.
        sender_id: For `initialize`, a digest of the credentials and headers that the new session may depend on.
    """

    def __init__(
        self,
        cache: ResultCache,
        server: str,
        request: JSONRPCRequest | None,
        session_id: bytes | None,
        on_write: WriteCallback,
        sender_id: bytes | None = None,
    ) -> None:
        self._cache = cache
        self._server = server
        self._request = request
        self._session_id = session_id
        self._on_write = on_write
        self._sender_id = sender_id
        method = request.method if request and request.method else "ping"
        self._changes_state = method not in _READ_ONLY_METHODS and not method.startswith(NOTIFICATION_PREFIX)
        self.is_write = self._changes_state and method != "prompts/get"
        """True until the completion of a request that may change results has been recorded."""
        self._has_failed = False
        self._new_session_id = b""

    @property
    def needs_result(self) -> bool:
        """True if `process_message` must see the response's result, and not only its change notifications."""
        return self.is_write or bool(self._new_session_id)

    def assume_write(self) -> None:
        """Treat a POST whose body was not parsed as a write."""
        self.is_write = self._changes_state = True

    async def start(self, http_method: str) -> None:
        if self._session_id and (self._changes_state or http_method == "DELETE"):
            await self._cache.sessions.mark_diverged(self._server, self._session_id)

    def record_response_start(self, status: int, get_header: Callable[[bytes], bytes]) -> None:
        self._has_failed = status >= 400
        request = self._request
        # The session's fingerprint is a digest of this request, so its size is bounded.
        if request and request.method == "initialize" and status == 200 and len(request.body) <= LARGE_REQUEST_SIZE:
            self._new_session_id = get_header(SESSION_HEADER)
        if self._session_id and (session := self._cache.sessions.get_session(self._server, self._session_id)):
            if status < 300:
                session.confirm()
            elif status in (400, 404) and self._request is not None:
                # The session has ended, so the server may have been replaced by a version with other results.
                session.has_diverged = self.is_write = True

    async def process_message(self, message: JSONRPCMessage) -> None:
        if message.method is not None:
            if await self._cache.handle_notification(message, self._server) and self._session_id:
                await self._cache.sessions.mark_diverged(self._server, self._session_id)
        elif self._new_session_id and self._request and message.result is not None:
            version = bytes(message.result.get_members().get("protocolVersion", b""))
            fingerprint = compute_digest(version, self._request.params.get("capabilities"), self._sender_id)
            await self._cache.sessions.add_session(self._server, self._new_session_id, fingerprint)
        else:
            await self.finish(message)

    async def finish(self, response: JSONRPCMessage | None = None) -> None:
        if self.is_write:
            self.is_write = False
            await self._on_write(response, self._has_failed or (response is not None and _is_failure(response)))


def _is_failure(response: JSONRPCMessage) -> bool:
    """A failed call, such as one for an unknown tool, may have been built from an outdated list."""
    return response.result is None or response.result.get_members().get("isError") == _TRUE
