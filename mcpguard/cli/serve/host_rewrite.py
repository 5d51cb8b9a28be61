"""Rewriting of the `Host` header for an app that accepts only localhost, as the MCP SDK's app does by default."""

import logging

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...asgi.body import prepend_message
from ...asgi.context import get_context
from ...asgi.scope import replace_headers
from ...oauth.urls import split_url

logger = logging.getLogger("mcpguard")

_MISDIRECTED_REQUEST = 421


class HostRewriter:
    """ASGI middleware between the guard and the app. It changes only requests that were validated as MCP.

    The resource's host is replaced with localhost only after the app has rejected it, because other apps reject
    localhost or route by `Host`. Any other host is forwarded unchanged, so that the app's DNS rebinding protection
    still applies.

    Args:
        app: The MCP server's ASGI app.
        resource: The policy's `resource`, which contains the public host.
        port: The port that the server listens on.
    """

    def __init__(self, app: ASGIApp, resource: str, port: int) -> None:
        self.app = app
        url = split_url(resource.lower())
        hostname = url.netloc.removesuffix(f":{url.port}")
        public_port = url.port or (443 if url.scheme == "https" else 80)
        self._local_host = b"localhost:%d" % port
        self._needs_rewrite: dict[bytes, bool | None] = {
            hostname.encode(): None,
            f"{hostname}:{public_port}".encode(): None,
        }
        """For each form of the public host, whether the app rejects it. None until that is known."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        context = get_context(scope)
        if context is None or not context.is_mcp_request:
            await self.app(scope, receive, send)
            return
        headers = context.get_headers(scope)
        if b"origin" in headers:  # The guard has validated it, and the app's allowlist may lack public origins.
            scope = replace_headers(scope, {b"origin": None})
        host = headers.get(b"host", b"")
        needs_rewrite = self._needs_rewrite.get(host, False)
        if needs_rewrite is None:
            await self._detect_accepted_host(host, scope, receive, send)
        elif needs_rewrite:
            await self._forward_with_local_host(host, scope, receive, send)
        else:
            await self.app(scope, receive, send)

    async def _detect_accepted_host(self, host: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        """Forward the request unchanged, and retry it with localhost if the app responds with 421.

        A 421 means that the request was not processed, so even a POST may be retried (RFC 9110 §15.5.20).
        """
        body_message = await receive()  # `Protocol` provides the complete body in one message.
        status = 0
        is_retry = False

        async def send_and_record_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            # Only a success shows that the host was accepted: an error may precede the app's host validation.
            if status < 300 and self._needs_rewrite[host] is None:
                self._record_detection(host, needs_rewrite=is_retry)
            if is_retry or status != _MISDIRECTED_REQUEST:
                await send(message)

        await self.app(dict(scope), prepend_message(body_message, receive), send_and_record_status)
        if status == _MISDIRECTED_REQUEST:
            is_retry = True
            replay = prepend_message(body_message, receive)
            await self._forward_with_local_host(host, scope, replay, send_and_record_status)

    def _record_detection(self, host: bytes, *, needs_rewrite: bool) -> None:
        self._needs_rewrite[host] = needs_rewrite
        if needs_rewrite:
            logger.info("The app rejects Host %s, so it is rewritten to %s.", host.decode(), self._local_host.decode())

    async def _forward_with_local_host(self, host: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_public_host(message: Message) -> None:
            # A redirect to localhost would make the client send its token to a port on its own machine.
            if 300 <= message.get("status", 0) < 400:
                headers = [(name, value.replace(self._local_host, host)) for name, value in message.get("headers", ())]
                message = {**message, "headers": headers}
            await send(message)

        await self.app(replace_headers(scope, {b"host": self._local_host}), receive, send_with_public_host)
