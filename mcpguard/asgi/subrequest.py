"""In-process requests that mcpguard sends to the app itself."""

import asyncio
import copy

from starlette.types import ASGIApp, Message, Scope

from ..wire.constants import SESSION_HEADER
from ..wire.requests import JSONRPCRequest
from .body import prepend_message
from .context import Outcome, RequestContext, attach_context
from .interceptors import ResponseInterceptor
from .response_pipeline import add_interceptor
from .scope import replace_headers


class Subrequest:
    """One POST of `request` to an ASGI app.

    Args:
        scope: Supplies the path and headers. Headers that describe the body are replaced.
        request: The message to send.
        parent: Supplies the identity that the app sees.
    """

    def __init__(self, scope: Scope, request: JSONRPCRequest, parent: RequestContext) -> None:
        self.context = copy.replace(parent, is_mcp_request=True, confirmations=(), outcome=Outcome())
        changes: dict[bytes, bytes | None] = {name: None for name, _ in scope["headers"] if is_call_header(name)}
        changes[b"accept-encoding"] = None
        if request.is_stateless:
            changes[b"mcp-method"] = str(request.method).encode()
            changes[b"mcp-protocol-version"] = str(request.version).encode()
            changes[SESSION_HEADER] = None
        scope = self.context.replace_request(replace_headers(scope, changes), request)
        self._scope = attach_context(scope, self.context)
        self._body = request.body
        self._is_disconnected = asyncio.Event()

    async def send_to(self, app: ASGIApp, interceptor: ResponseInterceptor) -> None:
        """Call `app`, and pass its response to `interceptor`. Returns when the app does."""
        receive = prepend_message({"type": "http.request", "body": self._body}, self._wait_for_disconnect)
        try:
            await app(self._scope, receive, add_interceptor(self._scope, self._consume_message, interceptor))
        finally:
            self.disconnect()

    def disconnect(self) -> None:
        """Tell the app that the client has disconnected, so that it closes an open stream."""
        self._is_disconnected.set()

    async def _wait_for_disconnect(self) -> Message:
        await self._is_disconnected.wait()
        return {"type": "http.disconnect"}

    async def _consume_message(self, message: Message) -> None:
        if message["type"] == "http.response.body" and not message.get("more_body"):
            self.disconnect()


def is_call_header(name: bytes) -> bool:
    """Return True if the header describes one particular message, and not its sender."""
    return name.startswith(b"mcp-param-") or name in (b"mcp-name", b"content-length", b"transfer-encoding")
