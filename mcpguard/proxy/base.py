"""What `Proxy` and `StdioProxy` share: the lifespan, and the handling of errors."""

import contextlib
import logging
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator

from starlette.types import Receive, Scope, Send
lazy from starlette.applications import Starlette

from ..asgi.body import ClientDisconnected
from ..asgi.context import RequestContext, get_context
from ..asgi.responses import send_error_response
from ..wire.errors import Forbidden, GatewayTimeout, Reason, RequestError

logger = logging.getLogger("mcpguard")

DEFAULT_READ_TIMEOUT = 300


class BaseProxy(ABC):
    """An ASGI app that forwards HTTP requests to another server."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await Starlette(lifespan=lambda _: self._run_lifespan())(scope, receive, send)
            return
        try:
            if scope["type"] != "http":
                message = "Only HTTP requests are forwarded."
                raise Forbidden(Reason.NOT_HTTP, message, log_fields={"received": scope["type"]})
            await self._forward_request(scope, receive, send, get_context(scope) or RequestContext())
        except ClientDisconnected:
            pass
        except RequestError as error:
            await send_error_response(scope, send, error)

    @abstractmethod
    async def is_reachable(self) -> bool:
        """Return True if the upstream server can be expected to accept a request."""

    @abstractmethod
    async def aclose(self) -> None:
        """Release the proxy's connections or processes. ASGI lifespan shutdown does this too."""

    @abstractmethod
    async def _forward_request(self, scope: Scope, receive: Receive, send: Send, context: RequestContext) -> None:
        """Forward one request. Raise `RequestError` only before the response has started."""

    @contextlib.asynccontextmanager
    async def _run_lifespan(self) -> AsyncIterator[None]:
        async with contextlib.aclosing(self):
            yield


def validate_seconds(name: str, value: object) -> None:
    """Raise `ValueError` unless `value`, the argument for the parameter `name`, is a positive number."""
    if not isinstance(value, int | float) or not value > 0:
        raise ValueError(f"{name} must be a number of seconds above 0, got {value!r}")


def build_timeout_error(timeout: float) -> GatewayTimeout:
    message = "The upstream server timed out. It may still have processed the request."
    return GatewayTimeout(Reason.UPSTREAM_TIMEOUT, message, log_fields={"seconds": timeout})
