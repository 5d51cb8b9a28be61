"""The base class of all middleware, and validation of their order."""

from collections.abc import Awaitable, Iterator
from enum import IntEnum, auto
from typing import ClassVar

from starlette.types import ASGIApp, Receive, Scope, Send

from ..asgi.context import CONTEXT_KEY, MiddlewareOrderError, RequestContext, attach_context
from ..asgi.lifespan import forward_lifespan
from ..asgi.request_id import read_request_id
from ..asgi.responses import send_error_response
from ..policy import Policy
from ..resources import GuardResources
from ..wire.errors import RequestError


class Stage(IntEnum):
    """The positions in a middleware stack, outermost first."""

    OBSERVE = auto()
    GUARD = auto()
    ORIGIN = auto()
    METADATA = auto()
    AUTHENTICATE = auto()
    PROTOCOL = auto()
    CONTINUE_TRACE = auto()
    RATE_LIMIT = auto()
    AUTHORIZE = auto()
    BIND = auto()
    CONFIRM = auto()
    CACHE = auto()


class Middleware:
    """Base class for ASGI middleware. A subclass sets `stage` and implements `handle_request`, or `__call__` if it
    needs no request context.

    Raises:
        MiddlewareOrderError: `app` contains a middleware of an earlier stage.
    """

    stage: ClassVar[Stage]
    _resources: GuardResources | None = None
    _owns_resources = False

    def __init__(self, app: ASGIApp) -> None:
        self.app = app
        for inner in iter_middleware(app):
            if inner.stage < self.stage or inner.stage == self.stage != Stage.OBSERVE:
                raise self._build_order_error(type(inner).__name__)
        self._wraps_cache = any(inner.stage is Stage.CACHE for inner in iter_middleware(app))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        context = scope.get(CONTEXT_KEY)
        if context is None:
            if scope["type"] == "lifespan":
                await self.handle_startup()
                await forward_lifespan(self.app, scope, receive, send, on_shutdown=self._close_resources)
                return
            context = RequestContext()
            scope = attach_context(scope, context)
        elif context.is_inside_cache:
            # The constructor cannot see through a wrapper without an `app` attribute.
            raise MiddlewareOrderError(f"Cache must not wrap {type(self).__name__}: a cache hit would skip it.")
        try:
            await self.handle_request(scope, receive, send, context)
        except RequestError as error:
            is_body_unread = self.stage < Stage.PROTOCOL and context.request is None and not context.is_mcp_request
            request_id = await read_request_id(scope, receive) if is_body_unread else None
            await send_error_response(scope, send, error, request_id)

    async def handle_startup(self) -> None:
        """Run before the lifespan of `app` starts."""

    def handle_request(self, scope: Scope, receive: Receive, send: Send, context: RequestContext) -> Awaitable[None]:
        """Process one HTTP or WebSocket request: call `self.app`, send a response, or raise `RequestError`.

        An implementation that awaits nothing else returns that call's awaitable, which saves a coroutine.
        """
        raise NotImplementedError

    def request_uncompressed_response(self, scope: Scope, context: RequestContext) -> Scope:
        """Return `scope` for a response that must be inspected. An inner `Cache` does this itself, except on a hit."""
        return scope if self._wraps_cache else context.remove_accept_encoding(scope)

    def resolve_resources(self, policy: Policy, resources: GuardResources | None) -> GuardResources:
        """Return `resources`, or else those of an inner middleware, or else new ones that this middleware closes."""
        inner_resources = (inner._resources for inner in iter_middleware(self.app) if inner._resources)
        resources = resources or next((found for found in inner_resources if found.is_usable_with(policy)), None)
        self._owns_resources = resources is None
        self._resources = resources or GuardResources(policy)
        return self._resources

    async def _close_resources(self) -> None:
        if self._resources and self._owns_resources:
            await self._resources.aclose()

    def _build_order_error(self, inner_name: str) -> MiddlewareOrderError:
        if self.stage is Stage.CACHE:
            return MiddlewareOrderError(f"Cache must not wrap {inner_name}: a cache hit would skip it.")
        outer_name = type(self).__name__
        order = "Audit, Origin, Metadata, Authenticate, Protocol, RateLimit, Authorize, Bind, Confirm, Cache"
        return MiddlewareOrderError(f"{outer_name} must not wrap {inner_name}. The order, outermost first: {order}.")


def iter_middleware(app: object) -> Iterator[Middleware]:
    """Yield each mcpguard middleware that is reachable from `app` through `app` attributes, outermost first."""
    while app is not None:
        if isinstance(app, Middleware):
            yield app
        app = getattr(app, "app", None)


def get_required_stages(policy: Policy) -> dict[Stage, str]:
    """Return the optional stages that `policy` needs, each with a description of why."""
    required = {}
    if policy.limits:
        required[Stage.RATE_LIMIT] = "`limits` needs RateLimit"
    if key := next((key for key in ("rules", "roles", "validate_arguments") if getattr(policy, key)), None):
        required[Stage.AUTHORIZE] = f"`{key}` needs Authorize"
    if any(rule.confirm for rule in policy.rules):
        required[Stage.CONFIRM] = "`confirm` needs Confirm"
    return required


def validate_policy_enforcement(policy: Policy, app: ASGIApp) -> None:
    """Raise `MiddlewareOrderError` if `app` lacks a middleware that `policy` needs."""
    present = {middleware.stage for middleware in iter_middleware(app)}
    for stage, description in get_required_stages(policy).items():
        if stage not in present:
            raise MiddlewareOrderError(f"The policy would not be enforced: {description} inside Authenticate.")
