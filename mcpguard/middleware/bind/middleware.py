"""The `Bind` middleware."""

from collections.abc import Awaitable

import msgspec
from starlette.types import ASGIApp, Receive, Scope, Send

from ...asgi.context import RequestContext
from ...asgi.interceptors import BodyFormat, Inspection, ResponseInterceptor, ResponseStart
from ...asgi.response_pipeline import add_interceptor
from ...policy import Policy
from ...policy.bind import get_bound_types
from ...resources import GuardResources
from ...wire.constants import CACHEABLE_METHODS, LISTEN, RELATED_TASK_KEY
from ...wire.messages import JSONRPCMessage
from ..base import Middleware, Stage
from .request_state import ROUND_TRIP_METHODS, RequestStateBinder
from .sessions import SessionBinder
from .tasks import SealedTaskIds, TaskBinder, TaskResponseSealer, may_contain_task_ids

_UNBOUND_METHODS = CACHEABLE_METHODS - ROUND_TRIP_METHODS
_TASK_LISTING_METHODS = ("tasks/list", LISTEN)


class Bind(Middleware):
    """Bind session IDs, task IDs and `requestState` to the principal that received them.

    Values are sealed in responses and unsealed in requests, so the app sees only its original values. `Authenticate`
    and `Protocol` must wrap this middleware.

    Args:
        app: The next ASGI app.
        policy: Its `bind` selects whether task IDs and `requestState` are bound. Session IDs always are.
        resources: Provides the secret and the store. By default they come from `policy` and the environment.

    Raises:
        MiddlewareOrderError: `app` contains a middleware that must wrap this one.
    """

    stage = Stage.BIND

    def __init__(self, app: ASGIApp, policy: Policy, resources: GuardResources | None = None) -> None:
        super().__init__(app)
        resources = self.resolve_resources(policy, resources)
        secret, bound_types = resources.sealing_secret, get_bound_types(policy.bind)
        self._session_binder = SessionBinder(secret, policy, is_secret_generated=resources.secret is None)
        self._state_binder = RequestStateBinder(secret, policy.resource) if "request_state" in bound_types else None
        self._task_binder = TaskBinder(secret, policy.resource, resources.store) if "tasks" in bound_types else None

    def handle_request(self, scope: Scope, receive: Receive, send: Send, context: RequestContext) -> Awaitable[None]:
        context.require_authenticated_mcp_request()
        request = context.request
        if request is not None and scope.get("query_string"):
            scope = self._session_binder.unseal_query(scope, context.principal)
        if request is None or not request.is_stateless:
            scope, send = self._session_binder.bind_session(scope, context, send)
        may_have_values = request is None or request.method not in _UNBOUND_METHODS or RELATED_TASK_KEY in request.meta
        if may_have_values and (self._task_binder or self._state_binder):
            scope, send = self._bind_messages(scope, context, send)
        return self.app(scope, receive, send)

    def _bind_messages(self, scope: Scope, context: RequestContext, send: Send) -> tuple[Scope, Send]:
        """Return `scope` for the unsealed request, and a `send` that seals task IDs and `requestState`."""
        request = context.request
        presented_ids: SealedTaskIds = {}
        if request is not None:
            if self._task_binder and may_contain_task_ids(request):
                request, presented_ids = self._task_binder.unseal_request(request, context.principal)
            has_state = request.method in ROUND_TRIP_METHODS and request.params.get("requestState") is not None
            if self._state_binder and has_state:
                request = self._state_binder.unseal_request(request, context.principal)
            if request is not context.request:
                scope = context.replace_request(scope, request)
        interceptor = _MessageSealingInterceptor(self._task_binder, self._state_binder, context, presented_ids)
        return self.request_uncompressed_response(scope, context), add_interceptor(scope, send, interceptor)


class _MessageSealingInterceptor(ResponseInterceptor, msgspec.Struct):
    task_binder: TaskBinder | None
    state_binder: RequestStateBinder | None
    context: RequestContext
    presented_ids: SealedTaskIds

    # If the app encodes a key in another way, its value is sent unsealed, and is rejected when a client presents it.
    trigger_patterns = (b'"taskId', b'"requestState"')

    def on_response_start(self, start: ResponseStart) -> Inspection:
        request = self.context.request
        # Only complete results are cached, and they contain no value to seal.
        if start.is_cached or (request is None and start.body_format is not BodyFormat.SSE):
            return Inspection.SKIP
        may_list_tasks = request is None or request.method in _TASK_LISTING_METHODS
        must_filter = may_list_tasks and self.task_binder is not None and start.status == 200
        return Inspection.INSPECT_OR_BLOCK if must_filter else Inspection.INSPECT

    async def prepare_streaming(self, prefix: bytes) -> bool:
        # In any other result, the value to seal could follow the large member.
        is_invocation = self.context.request is not None and self.context.request.method in ROUND_TRIP_METHODS
        return is_invocation and not any(key in prefix for key in (*self.trigger_patterns, b'"inputRequests"'))

    async def process_message(self, message: JSONRPCMessage) -> JSONRPCMessage | None:
        request, owner = self.context.request, self.context.principal
        if self.state_binder and request is not None and request.method in ROUND_TRIP_METHODS:
            message = self.state_binder.seal_response(message, request, owner)
        if self.task_binder is None:
            return message
        return await TaskResponseSealer(self.task_binder, request, owner, self.presented_ids).seal_message(message)
