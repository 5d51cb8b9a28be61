"""Metric labels of bounded cardinality, following OpenTelemetry's semantic conventions for MCP."""

from collections.abc import Iterable

import msgspec

from ...asgi.interceptors import Inspection, ResponseStart
from ...wire.constants import CANCELLED, INITIALIZED, KNOWN_METHODS, LEGACY_VERSIONS, STATELESS_VERSION
from ...wire.messages import JSONRPCMessage
from .base import Observation

DURATION_METRIC_NAME = "mcp.server.operation.duration"
DURATION_DESCRIPTION = "The time from an MCP request's arrival to the end of its response."
DURATION_BUCKETS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 120, 300)
LABEL_NAMES = (
    *("mcp.method.name", "mcp.protocol.version", "gen_ai.operation.name", "gen_ai.tool.name", "gen_ai.prompt.name"),
    *("error.type", "rpc.status_code", "rpc.response.status_code"),
    *("mcpguard.decision", "mcpguard.reason", "mcpguard.cache"),
)
OTHER = "_OTHER"

_NAME_LABELS = {"tools/call": "gen_ai.tool.name", "prompts/get": "gen_ai.prompt.name"}
_KNOWN_METHODS = KNOWN_METHODS | {
    INITIALIZED,
    CANCELLED,
    "notifications/progress",
    "notifications/roots/list_changed",
}
_KNOWN_VERSIONS = {*LEGACY_VERSIONS, STATELESS_VERSION}
_MAX_VALUE_LENGTH = 128
# The conventions attribute these JSON-RPC errors to the caller, so they are not errors of the server.
_CALLER_ERROR_CODES = frozenset({"-32700", "-32600", "-32601", "-32602", "-32002"})
_TRUE, _TASK = msgspec.Raw(b"true"), msgspec.Raw(b'"task"')
_PENDING_TYPES = ("input_required", msgspec.Raw(b'"input_required"')), ("task", _TASK)


class OperationObservation(Observation):
    """An observation that also inspects the response body, to determine whether the operation succeeded."""

    trigger_patterns = (b'"result"', b'"error"')
    succeeded = False
    error_code: str | None = None
    is_tool_error = False
    pending_result_type: str | None = None
    """`input_required` or `task`, if the result of a tool call is not final."""

    def on_response_start(self, start: ResponseStart) -> Inspection:
        super().on_response_start(start)
        return Inspection.SKIP if self.context.request is None else Inspection.INSPECT

    async def process_message(self, message: JSONRPCMessage) -> JSONRPCMessage:
        if message.error is not None:
            code = message.error.get("code") if type(message.error) is dict else None
            self.error_code = str(code) if type(code) is int else OTHER
        elif message.result is not None:
            if self.is_tool_call:
                members = message.result.get_members()
                self.is_tool_error = members.get("isError") == _TRUE
                result_type = _TASK if "task" in members else members.get("resultType")  # The first is the legacy form.
                self.pending_result_type = next((name for name, raw in _PENDING_TYPES if raw == result_type), None)
            self.succeeded = not self.is_tool_error and not self.context.outcome.confirmation_requested
        return message

    @property
    def is_tool_call(self) -> bool:
        return self.context.request is not None and self.context.request.method == "tools/call"

    @property
    def is_operation(self) -> bool:
        """False for metadata requests, preflights and the app's other routes, unless the guard rejected them."""
        return self.context.request is not None or self.context.outcome.error is not None


class CardinalityLimiter:
    """Limit a label to `known_values` and the first `max_new_values` verified values."""

    def __init__(self, max_new_values: int, known_values: Iterable[str] = ()) -> None:
        self._values = set(known_values)
        self._max_values = max_new_values + len(self._values)

    def get_label_value(self, value: str, *, is_verified: bool) -> str:
        """Return `value` if it is within the limit, or else `OTHER`. Only a verified value is added to the set."""
        if is_verified and len(self._values) < self._max_values and len(value) <= _MAX_VALUE_LENGTH:
            self._values.add(value)
        return value if value in self._values else OTHER


class MetricLabels:
    """Build labels in which a name is verified once the app has served it, so invalid names use no capacity."""

    def __init__(self) -> None:
        self._methods = CardinalityLimiter(20, _KNOWN_METHODS)
        self._versions = CardinalityLimiter(5, _KNOWN_VERSIONS)
        self._names = {method: CardinalityLimiter(500) for method in _NAME_LABELS}
        self._codes = CardinalityLimiter(30, _CALLER_ERROR_CODES)

    def build_labels(self, observation: OperationObservation) -> dict[str, str]:
        """Return the labels that apply to `observation`. Their names are a subset of `LABEL_NAMES`."""
        context, is_verified = observation.context, observation.succeeded
        request = context.request
        method = request.method if request and request.method else OTHER
        labels = {
            "mcp.method.name": self._methods.get_label_value(method, is_verified=is_verified),
            "mcpguard.decision": observation.decision,
        }
        if (version := observation.protocol_version) is not None:
            # `initialize` succeeds whichever version it proposes, so it does not verify one.
            is_negotiated = (
                is_verified and request is not None and method != "initialize" and request.version == version
            )
            labels["mcp.protocol.version"] = self._versions.get_label_value(version, is_verified=is_negotiated)
        if method == "tools/call":
            labels["gen_ai.operation.name"] = "execute_tool"
        if request and request.name is not None and method in _NAME_LABELS:
            labels[_NAME_LABELS[method]] = self._names[method].get_label_value(request.name, is_verified=is_verified)
        if context.outcome.cache_status is not None:
            labels["mcpguard.cache"] = context.outcome.cache_status
        return labels | self._build_error_labels(observation)

    def _build_error_labels(self, observation: OperationObservation) -> dict[str, str]:
        if (error := observation.context.outcome.error) is not None:
            labels = {"error.type": OTHER} if observation.is_tool_error else _classify_error_code(str(error.code))
            return labels | {"mcpguard.reason": error.reason}
        if observation.exception is not None:
            return {"error.type": type(observation.exception).__qualname__}
        if observation.error_code is not None:
            return _classify_error_code(self._codes.get_label_value(observation.error_code, is_verified=True))
        if observation.is_tool_error:
            return {"error.type": OTHER}
        if observation.status is not None and observation.status >= 400:
            return {"error.type": str(observation.status)}
        return {}


def _classify_error_code(code: str) -> dict[str, str]:
    # `rpc.response.status_code` is the attribute's former name, which existing queries use.
    labels = {"rpc.status_code": code, "rpc.response.status_code": code}
    return labels if code in _CALLER_ERROR_CODES else labels | {"error.type": code}
