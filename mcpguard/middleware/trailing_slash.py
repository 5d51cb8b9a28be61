"""Serving the MCP endpoint with and without a trailing slash, where the app's router would redirect."""

from collections.abc import Awaitable
from urllib.parse import unquote, urlsplit

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..asgi.body import prepend_message
from ..asgi.context import RequestContext, get_context

MAX_KNOWN_PATHS = 16

_REDIRECT_STATUSES = 301, 302, 307, 308


class FollowSlashRedirect:
    """ASGI middleware that follows, in process, the app's redirect of an MCP request to the other form of its path.

    Many clients do not follow redirects, and behind a TLS proxy the app's `Location` begins with `http://`.
    """

    def __init__(self, app: ASGIApp) -> None:
        self.app = app
        self._direct_paths: set[str] = set()
        """The paths at which the app has succeeded, so that their responses need not be watched."""

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if scope.get("path") in self._direct_paths or not (context := get_context(scope)) or not context.is_mcp_request:
            return self.app(scope, receive, send)
        return self._follow_redirect(scope, receive, send, context)

    async def _follow_redirect(self, scope: Scope, receive: Receive, send: Send, context: RequestContext) -> None:
        path, is_redirected, is_body_read = scope["path"], False, False
        other_path = _toggle_slash(path)

        async def send_unless_redirected(message: Message) -> None:
            nonlocal is_redirected
            if message["type"] == "http.response.start":
                is_redirected = message["status"] in _REDIRECT_STATUSES and _get_location_path(message) == other_path
                if message["status"] == 200 and len(self._direct_paths) < MAX_KNOWN_PATHS:
                    self._direct_paths.add(path)
            if not is_redirected:
                await send(message)

        async def receive_and_record() -> Message:
            nonlocal is_body_read
            is_body_read = True  # `Protocol` provides the complete body in the first message.
            return await receive()

        # A router modifies the scope that it gets.
        await self.app(dict(scope), receive_and_record, send_unless_redirected)
        if is_redirected:
            scope = {**scope, "path": other_path}
            if raw_path := scope.get("raw_path"):
                scope["raw_path"] = _toggle_slash(raw_path.decode("latin-1")).encode("latin-1")
            if is_body_read:
                body = context.request.body if context.request else b""
                receive = prepend_message({"type": "http.request", "body": body}, receive)
            await self.app(scope, receive, send)


def _toggle_slash(path: str) -> str:
    return path[:-1] if path.endswith("/") else f"{path}/"


def _get_location_path(response_start: Message) -> str | None:
    location = next((value for name, value in response_start.get("headers", ()) if name.lower() == b"location"), b"")
    try:
        return unquote(urlsplit(location.decode("latin-1")).path)
    except ValueError:
        return None
