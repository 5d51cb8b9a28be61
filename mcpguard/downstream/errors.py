"""The errors of `get_downstream_token`. None produces a challenge, so the MCP client keeps its own token."""

from ..wire.errors import Reason, RequestError


class DownstreamError(RequestError):
    """No token could be obtained for a downstream API. The base class of the other `Downstream*` errors.

    Args:
        message: The description for the MCP client. It contains no token or secret.
        detail: The cause, which is only logged.

    Attributes:
        reason: The stable code of the error.
    """

    default_reason: Reason

    def __init__(self, message: str, detail: str | None = None) -> None:
        retry_after = 5 if self.status == DownstreamUnavailable.status else None
        log_fields = {"detail": detail} if detail else None
        super().__init__(self.default_reason, message, retry_after=retry_after, log_fields=log_fields)

    def __str__(self) -> str:
        return self.message  # Servers send this text to the client.


class DownstreamDenied(DownstreamError):
    """The policy or the issuer does not allow the token. A retry will not succeed."""

    status = 403
    default_reason = Reason.DOWNSTREAM_DENIED


class DownstreamConsentRequired(DownstreamError):
    """The user or an administrator must first give consent, or log in again, at the issuer."""

    status = 403
    default_reason = Reason.DOWNSTREAM_CONSENT_REQUIRED


class DownstreamUnavailable(DownstreamError):
    """The issuer or the store gave no usable response. A retry may succeed."""

    status = 503
    default_reason = Reason.DOWNSTREAM_UNAVAILABLE
