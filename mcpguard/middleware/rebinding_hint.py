"""A log hint for an app whose own DNS rebinding protection rejects requests that the policy allows."""

import logging
from collections.abc import Awaitable

from starlette.types import ASGIApp, Receive, Scope, Send

from ..asgi.interceptors import BodyFormat, Inspection, ResponseInterceptor, ResponseStart
from ..asgi.response_pipeline import add_interceptor
from ..oauth.urls import get_origin, split_url
from ..policy import Policy

logger = logging.getLogger("mcpguard")


class LogRebindingHint(ResponseInterceptor):
    """ASGI middleware that logs the fix once if `app` appears to reject a request's `Host` or `Origin`."""

    def __init__(self, app: ASGIApp, policy: Policy) -> None:
        self.app = app
        self._hosts = [split_url(policy.resource).netloc]
        self._origins = [get_origin(policy.resource), *policy.origins]
        self._unlogged_statuses = {403, 421}

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        return self.app(scope, receive, add_interceptor(scope, send, self) if scope["type"] == "http" else send)

    def on_response_start(self, start: ResponseStart) -> Inspection:
        # The SDK and FastMCP send these two errors as plain text.
        if start.status in self._unlogged_statuses and start.body_format is BodyFormat.OTHER:
            self._unlogged_statuses.remove(start.status)
            logger.error(
                "The app responded with %d. If it rejects the request's %s: with the MCP SDK, pass "
                "transport_security=TransportSecuritySettings(allowed_hosts=%s, allowed_origins=%s); "
                "with FastMCP, pass those two lists to http_app(). A proxy must forward the Host header.",
                *(start.status, "Host" if start.status == 421 else "Origin", self._hosts, self._origins),
            )
        return Inspection.SKIP
