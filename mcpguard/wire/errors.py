"""Errors that end a request. Each has an HTTP status, a JSON-RPC code and a stable reason code."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, NewType

from .reasons import Reason as Reason
from .redaction import redact_uri

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
HEADER_MISMATCH = -32020
MISSING_CAPABILITY = -32021

OAuthErrorCode = NewType("OAuthErrorCode", str)
"""An `error` value of RFC 6749, which the broker records instead of a `Reason`."""

_MAX_LOGGED_VALUE_LENGTH = 300


class RequestError(Exception):
    """A request that must not reach the app, or a response that must not reach the client.

    Args:
        reason: The stable code for clients, logs and metrics.
        message: The description that the client gets.
        code: The JSON-RPC error code. It defaults to the HTTP status, which is outside the reserved range.
        data: Additional members of the JSON-RPC error's `data`.
        retry_after: The value of `Retry-After`, in seconds.
        log_fields: Details, such as expected and received values, that are logged but never sent to the client.
    """

    status: ClassVar[int]
    default_code: ClassVar[int | None] = None

    def __init__(
        self,
        reason: Reason | OAuthErrorCode,
        message: str,
        *,
        code: int | None = None,
        data: dict[str, Any] | None = None,
        retry_after: int | None = None,
        log_fields: Mapping[str, object] | None = None,
    ) -> None:
        super().__init__(message)
        self.reason = reason
        self.message = message
        self.code = code or self.default_code or self.status
        self.data = data or {}
        self.retry_after = retry_after
        self.log_fields = dict(log_fields or {})

    def __str__(self) -> str:
        return self.format_for_log()

    def format_for_log(self, **extra_fields: object) -> str:
        """Return one line with the reason, the message, `log_fields` and `extra_fields`."""
        # A value may be untrusted text, so it is redacted, escaped and truncated.
        fields = (self.log_fields | extra_fields).items()
        details = "".join(f" {name}={_redact_value(value)!r:.{_MAX_LOGGED_VALUE_LENGTH}}" for name, value in fields)
        return f"{self.reason}: {self.message}{details}"

    def to_jsonrpc_error(self) -> dict[str, Any]:
        """Return the `error` member of the JSON-RPC response."""
        return {"code": self.code, "message": self.message, "data": {"reason": self.reason, **self.data}}


class InBandError(RequestError):
    """A JSON-RPC error in a 200 response, as the app would send it. Legacy clients disconnect on other statuses."""

    status = 200


class ToolError(InBandError):
    """An error that the model can correct. It is sent as a tool result with `isError` ("Tools", "Error Handling")."""

    @property
    def text(self) -> str:
        """The content of the tool result: the message, followed by `data["detail"]` if there is one."""
        return f"{self.message} {self.data.get('detail', '')}".rstrip()


class BadRequest(RequestError):
    status = 400


class Unauthenticated(RequestError):
    """The request has no supported credential, so the challenge has no `error` parameter (RFC 6750 §3.1)."""

    status = 401
    required_scopes: Sequence[str] = ()


class MissingToken(Unauthenticated):
    """An anonymous request for an operation that needs a token with `required_scopes`."""

    def __init__(self, required_scopes: Iterable[str]) -> None:
        super().__init__(Reason.MISSING_TOKEN, "This operation needs an access token.")
        self.required_scopes = sorted(required_scopes)


class InvalidToken(Unauthenticated):
    """The token is malformed, expired, or not issued for this server."""


class TokenRevoked(InvalidToken):
    """The token is authentic but revoked. Its `issuer`, `subject` and `client` are for audit records only."""

    def __init__(self, message: str, issuer: str, subject: str, client: str | None, **log_fields: object) -> None:
        super().__init__(Reason.TOKEN_REVOKED, message, log_fields={"sub": subject, **log_fields})
        self.issuer = issuer
        self.subject = subject
        self.client = client


class Forbidden(RequestError):
    """More scopes would not help, so the response has no challenge."""

    status = 403


class InsufficientScope(RequestError):
    """The token lacks some of `required_scopes`."""

    status = 403

    def __init__(self, required_scopes: Iterable[str], granted_scopes: Iterable[str]) -> None:
        self.required_scopes = sorted(required_scopes)
        message = f"This needs the scopes: {' '.join(self.required_scopes)}."
        log_fields = {"expected": self.required_scopes, "received": sorted(granted_scopes)}
        super().__init__(Reason.INSUFFICIENT_SCOPE, message, log_fields=log_fields)


class NotFound(RequestError):
    status = 404


class MethodNotAllowed(RequestError):
    status = 405


class RequestTimeout(RequestError):
    status = 408


class ContentTooLarge(RequestError):
    status = 413


class UnsupportedMediaType(RequestError):
    status = 415


class TooManyRequests(RequestError):
    status = 429


class BadGateway(RequestError):
    """The app or the upstream server sent an unusable response."""

    status = 502
    default_code = INTERNAL_ERROR


class ServiceUnavailable(RequestError):
    """An issuer or a store is unavailable. There is no challenge, because clients would discard a valid token."""

    status = 503


class GatewayTimeout(RequestError):
    status = 504
    default_code = INTERNAL_ERROR


def _redact_value(value: object) -> object:
    if type(value) is list:
        return [_redact_value(item) for item in value[:_MAX_LOGGED_VALUE_LENGTH]]
    return redact_uri(value) if type(value) is str else value
