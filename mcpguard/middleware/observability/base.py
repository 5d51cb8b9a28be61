"""Base classes for middleware that observes requests without changing them."""

import time
from typing import Literal

from starlette.types import Receive, Scope, Send

from ...asgi.context import RequestContext
from ...asgi.interceptors import Inspection, ResponseInterceptor, ResponseStart
from ...asgi.response_pipeline import add_interceptor
from ...wire.redaction import redact_uri
from ..base import Middleware, Stage

MAX_TEXT_LENGTH = 300
"""The length at which client-controlled text is truncated in an audit record or a span."""

Decision = Literal["allowed", "asked", "refused", "failed", "abandoned"]


class Observation(ResponseInterceptor):
    """What is known about one request, from its arrival to the end of its response."""

    status: int | None = None
    """None if no response was started."""
    exception: Exception | None = None
    duration = 0.0
    """The duration of the request."""

    def __init__(self, scope: Scope, context: RequestContext) -> None:
        self.scope = scope
        self.context = context

    def on_response_start(self, start: ResponseStart) -> Inspection:
        self.status = start.status
        return Inspection.SKIP

    @property
    def decision(self) -> Decision:
        """The guard's decision. The app may still have rejected an allowed request."""
        context = self.context
        if context.outcome.error is not None:
            return "failed" if context.outcome.error.status >= 500 else "refused"
        if context.outcome.confirmation_requested:
            return "asked"
        if self.exception is not None:
            return "failed"
        return "abandoned" if context.outcome.is_abandoned else "allowed"

    @property
    def reason(self) -> str | None:
        """The reason code of the guard's error, `"exception"` if one was raised, or else None."""
        if self.context.outcome.error is not None:
            return self.context.outcome.error.reason
        return None if self.exception is None else "exception"

    @property
    def target_name(self) -> str | None:
        """The request's tool, prompt, resource or task, without the credentials that a URI may contain."""
        request = self.context.request
        return redact_uri(request.name)[:MAX_TEXT_LENGTH] if request and request.name is not None else None

    @property
    def protocol_version(self) -> str | None:
        """The protocol version that the client uses or proposes."""
        request = self.context.request
        if request is not None:
            version = request.params.get("protocolVersion") if request.method == "initialize" else request.version
            if type(version) is str:
                return version[:MAX_TEXT_LENGTH]
        header = self.context.get_headers(self.scope).get(b"mcp-protocol-version")
        return None if header is None else header[:MAX_TEXT_LENGTH].decode("latin-1")


class Observer[ObservationT: Observation](Middleware):
    """Base class for middleware that reports each request. It goes outermost, to observe every error response."""

    stage = Stage.OBSERVE
    observation_class: type[ObservationT]
    """The class to instantiate for each request."""

    def report_observation(self, observation: ObservationT) -> None:
        """Export `observation`. This is called once per request, even if the request raised or was cancelled."""
        raise NotImplementedError

    async def handle_request(self, scope: Scope, receive: Receive, send: Send, context: RequestContext) -> None:
        start_time = time.perf_counter()
        observation = self.observation_class(scope, context)
        try:
            await self.app(observation.scope, receive, add_interceptor(scope, send, observation))
        except Exception as exception:
            observation.exception = exception
            raise
        finally:
            observation.duration = time.perf_counter() - start_time
            self.report_observation(observation)
