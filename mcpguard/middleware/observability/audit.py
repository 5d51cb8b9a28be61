"""The `Audit` middleware."""

import functools
import itertools
import json
import logging
import sys
import time
from typing import Any, TextIO

import msgspec
from starlette.types import ASGIApp

from ...asgi.interceptors import Inspection, ResponseStart
from ...policy import Policy
from ...policy.patterns import match_pattern
from ...tokens.claims import get_claim
from ...wire.constants import CLIENT_INFO_KEY
from ...wire.errors import TokenRevoked
from ...wire.redaction import redact_uri
from ...wire.requests import JSONRPCRequest
from .base import MAX_TEXT_LENGTH, Observation, Observer
from .deprecated_features import find_deprecated_features
from .log_handler import NonBlockingHandler
from .metric_labels import OperationObservation

logger = logging.getLogger("mcpguard.audit")

FORMAT_VERSION = 1

_MAX_ITEM_COUNT = 20
_encode_json = msgspec.json.Encoder().encode
_DEFAULT_LAST_RESORT = logging.lastResort


class _AuditObservation(OperationObservation):
    def on_response_start(self, start: ResponseStart) -> Inspection:
        inspection = super().on_response_start(start)
        return inspection if self.is_tool_call else Inspection.SKIP

    @property
    def tool_outcome(self) -> str | None:
        """The outcome of a tool call, or None if its result is not in this response."""
        if not self.is_tool_call or self.decision != "allowed":
            return None
        if self.is_tool_error:
            return "tool_error"
        if self.error_code is not None or (self.status or 0) >= 400:
            return "protocol_error"
        return (self.pending_result_type or "success") if self.succeeded else None


class Audit(Observer[_AuditObservation]):
    """Log one INFO record per request on the `mcpguard.audit` logger, or to stderr if no handler is configured.

    The record's message is one line of JSON, and its `audit` attribute has the same fields as a dict.

    Args:
        app: The next ASGI app.
        policy: Supplies `audit_claims` and `audit_arguments`.
    """

    observation_class = _AuditObservation

    def __init__(self, app: ASGIApp, policy: Policy | None = None) -> None:
        super().__init__(app)
        self._claim_paths = policy.audit_claims if policy else ()
        self._argument_names = policy.audit_arguments if policy else {}
        if logger.level == logging.NOTSET:
            logger.setLevel(logging.INFO)

    def report_observation(self, observation: _AuditObservation) -> None:
        if not logger.isEnabledFor(logging.INFO):
            return
        fields, context = _build_fields(observation), observation.context
        if self._claim_paths:
            claims = context.principal.claims if context.principal else {}
            fields["claims"] = {path: _format_value(get_claim(claims, path)) for path in self._claim_paths}
        if self._argument_names:
            fields["arguments"] = self._select_arguments(context.request) if observation.is_tool_call else {}
        line = _encode_json(fields).decode()
        if not line.isascii():
            # JSON allows non-ASCII characters that some log consumers treat as line breaks or terminal commands.
            line = json.dumps(fields, ensure_ascii=True, separators=(",", ":"))
        # `logger.info` would also inspect the call stack, to find a source location that is always the same.
        record = logger.makeRecord(logger.name, logging.INFO, __file__, 0, line, (), None, extra={"audit": fields})
        if logger.hasHandlers():
            logger.handle(record)
        elif sys.stderr is not None:
            _get_fallback_handler(sys.stderr).handle(record)

    def _select_arguments(self, request: JSONRPCRequest | None) -> dict[str, Any]:
        if request is None or type(arguments := request.params.get("arguments")) is not dict:
            return {}
        return {
            name: _format_value(arguments[name])
            for pattern, names in self._argument_names.items()
            if match_pattern(pattern, request.name or "")
            for name in names
            if name in arguments
        }


@functools.lru_cache(maxsize=1)
def _get_fallback_handler(stream: TextIO) -> logging.Handler:
    """Return the handler for a process that has not configured logging. Its level does not apply to audit records."""
    handler = NonBlockingHandler(stream, logging.WARNING)
    if logging.lastResort is _DEFAULT_LAST_RESORT and stream is sys.__stderr__:
        logging.lastResort = handler  # Otherwise a warning would block once audit records have filled the pipe.
    return handler


def _format_value(value: Any, max_depth: int = 1) -> Any:
    """Return the JSON value `value` redacted and truncated. An array or an object inside another one is elided."""
    if type(value) is str:
        return redact_uri(value)[:MAX_TEXT_LENGTH]
    if type(value) not in (list, dict):
        return value
    if max_depth == 0:
        return "..."
    if type(value) is list:
        return [_format_value(item, max_depth - 1) for item in value[:_MAX_ITEM_COUNT]]
    members = itertools.islice(value.items(), _MAX_ITEM_COUNT)
    return {_format_value(key): _format_value(member, max_depth - 1) for key, member in members}


def _get_client_name(observation: Observation) -> str | None:
    principal = observation.context.principal
    if principal is None or b'"client_name"' not in principal.claims_json:
        return None
    name = principal.claims.get("client_name")
    return name[:MAX_TEXT_LENGTH] if type(name) is str else None


def _build_fields(observation: _AuditObservation) -> dict[str, Any]:
    scope, context = observation.scope, observation.context
    request, client, error = context.request, scope.get("client"), context.outcome.error
    identity = error if isinstance(error, TokenRevoked) else context.principal
    return {
        "v": FORMAT_VERSION,
        "time": time.time(),
        "issuer": identity and identity.issuer,
        "subject": identity and identity.subject,
        "client": identity and identity.client,
        "client_name": _get_client_name(observation),
        "agent": _get_agent(observation),
        "address": client[0] if client else None,
        "http_method": scope.get("method"),
        "path": scope["path"][:MAX_TEXT_LENGTH],
        "method": request and request.method and request.method[:MAX_TEXT_LENGTH],
        "name": observation.target_name,
        "protocol_version": observation.protocol_version,
        "deprecated": find_deprecated_features(scope, context),
        "decision": observation.decision,
        "reason": observation.reason,
        "outcome": observation.tool_outcome,
        "trials": list(context.outcome.dry_run_denials),
        "status": observation.status,
        "cache": context.outcome.cache_status,
        "duration_ms": int(observation.duration * 1e6) / 1000,
    }


def _get_agent(observation: Observation) -> str | None:
    """Return the client's self-reported name and version, or else its `User-Agent`."""
    request = observation.context.request
    client_info = request and request.meta.get(CLIENT_INFO_KEY)
    if request is not None and request.method == "initialize":  # A legacy client identifies itself only here.
        client_info = request.params.get("clientInfo")
    match client_info:
        case {"name": str(name), "version": str(version)}:
            return f"{name[:MAX_TEXT_LENGTH]}/{version[:MAX_TEXT_LENGTH]}"
    user_agent = observation.context.get_headers(observation.scope).get(b"user-agent", b"")
    return user_agent[:MAX_TEXT_LENGTH].decode("latin-1") or None
