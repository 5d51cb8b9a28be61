"""Closing an open stream when its token expires or its authorization ends."""

import asyncio
import logging
import time

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...asgi.context import RequestContext
from ...asgi.interceptors import Inspection, ResponseInterceptor, ResponseStart
from ...asgi.open_streams import OpenStream, StreamRegistry
from ...asgi.response_pipeline import ResponsePipeline
from ...wire.errors import InvalidToken, Reason, RequestError
from ...wire.messages import JSONRPCMessage
from ...wire.requests import JSONRPCRequest
from ...wire.sse import build_message_event, is_event_stream
from .stream_authorizer import StreamAuthorizer

logger = logging.getLogger("mcpguard")


class StreamSupervisor(ResponseInterceptor):
    """Run one request that may open a stream, and close the stream when its authorization ends.

    Args:
        context: The context of the authenticated request.
        authorizer: Re-authorizes the stream until a reload replaces it.
        registry: Holds the stream while it is open.
        generation: `registry.generation` from before the request was authenticated.
    """

    trigger_patterns = ()

    def __init__(
        self, context: RequestContext, authorizer: StreamAuthorizer, registry: StreamRegistry, generation: int
    ) -> None:
        self._context = context
        self._authorizer = authorizer
        self._registry = registry
        self._generation = generation
        self._expiry = context.principal.expiry if context.principal else None
        self._deadline = asyncio.timeout(None)
        self._stream: OpenStream | None = None
        self._error: RequestError | None = None

    async def run_app(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        """Call `app`, and cancel it if it responds with an SSE stream that must be closed."""
        if self._expiry is not None and self._expiry <= time.time():
            # No clock leeway applies: the stream would close at once, and the client would retry with the same token.
            raise self._build_expiry_error()
        # This pipeline holds back incomplete events. It is wrapped, so that it is not merged with inner pipelines.
        pipeline = ResponsePipeline(scope, send, (self,))
        is_complete = False

        async def send_to_pipeline(message: Message) -> None:
            nonlocal is_complete
            await pipeline(message)
            is_complete = message["type"] == "http.response.body" and not message.get("more_body")

        try:
            async with self._deadline:
                await app(scope, receive, send_to_pipeline)
        except TimeoutError:
            if not self._deadline.expired():
                raise
        finally:
            if self._stream is not None:
                self._registry.remove_stream(self._stream)
                self._stream = None
        if self._deadline.expired() and not is_complete:
            await self._send_final_event(send)

    def on_response_start(self, start: ResponseStart) -> Inspection:
        if not is_event_stream(start.get_header(b"content-type")):
            return Inspection.SKIP  # Any other response, such as a download, ends by itself.
        if self._expiry is not None:
            self._deadline.reschedule(asyncio.get_running_loop().time() + self._expiry - time.time())
        context, authorizer = self._context, self._authorizer
        has_subscriptions = _has_resource_subscriptions(context.request)
        self._stream = OpenStream(context, authorizer.policy, authorizer, self._close_stream, has_subscriptions)
        self._registry.add_stream(self._stream, self._generation)
        return Inspection.INSPECT

    def _close_stream(self, error: RequestError) -> None:
        if self._stream is not None and self._error is None and not self._deadline.expired():
            self._error = error
            self._deadline.reschedule(0)

    async def _send_final_event(self, send: Send) -> None:
        """End a subscription with an error. A result would tell clients that they need not subscribe again."""
        error = self._error or self._build_expiry_error()
        request, principal = self._context.request, self._context.principal
        level = logging.INFO if error.reason is Reason.TOKEN_EXPIRED else logging.WARNING
        logger.log(level, "Closed a stream. %s", error.format_for_log(subject=principal and principal.subject))
        body = b""
        if request is not None:
            body = build_message_event(JSONRPCMessage(request.id, error=error.to_jsonrpc_error()).encode()).encode()
        await send({"type": "http.response.body", "body": body})

    def _build_expiry_error(self) -> InvalidToken:
        return InvalidToken(Reason.TOKEN_EXPIRED, "The token has expired.", log_fields={"expiry": self._expiry})


def _has_resource_subscriptions(request: JSONRPCRequest | None) -> bool:
    if request is None:
        return False
    if not request.params:
        return True  # `RequestReleaser` has emptied a large request, so assume that it had some.
    notifications = request.params.get("notifications")
    if type(notifications) is not dict:
        return False
    # An app may accept a variant of the key `resourceSubscriptions`, so any non-empty array counts.
    return any(type(value) is list and value for value in notifications.values())
