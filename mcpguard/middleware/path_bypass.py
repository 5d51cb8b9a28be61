"""Routing for the policy's `public_paths` and `token_paths`."""

from collections.abc import Sequence

from starlette.types import ASGIApp, Receive, Scope, Send

from ..asgi.scope import get_route_path
from ..policy import Policy
from ..policy.patterns import Patterns


class PathBypass:
    """ASGI middleware that sends requests which match `patterns` to `bypass_app`, and all others to `app`."""

    def __init__(self, app: ASGIApp, policy: Policy, patterns: Sequence[str], bypass_app: ASGIApp) -> None:
        self.app = app
        self._policy = policy
        self._patterns = Patterns(patterns)
        self._bypass_app = bypass_app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_request = scope["type"] in ("http", "websocket")
        if is_request and self._patterns.match_unambiguous_path(get_route_path(scope)) and not self._may_be_mcp(scope):
            await self._bypass_app(scope, receive, send)
        else:
            await self.app(scope, receive, send)

    def _may_be_mcp(self, scope: Scope) -> bool:
        """Detect the endpoint in the forms that policy validation cannot: under a mount, or with a trailing slash."""
        is_resource_path = scope["path"].removesuffix("/") == self._policy.resource_path
        return is_resource_path or self._policy.may_be_endpoint(get_route_path(scope))
