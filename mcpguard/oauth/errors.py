"""Errors in obtaining a token."""


class OAuthError(Exception):
    """A token could not be obtained. The message never contains a token, an authorization code or a secret.

    Args:
        reason: A stable code for the failure.
        message: The description of the failure.

    Attributes:
        reason: The stable code. If it is `issuer_refused`, the attribute `error` has the issuer's OAuth error code.
    """

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class InvalidResponse(OAuthError):
    """The authorization response does not match the pending request, so none of its parameters is trusted."""


class IssuerRejected(OAuthError):
    """The issuer sent an error response. `error` is its code, such as `access_denied` or `invalid_grant`."""

    def __init__(self, issuer: str, error: object, description: object = None) -> None:
        # The issuer's text is untrusted, so it is escaped and truncated.
        detail = f" ({description!r:.300})" if description else ""
        super().__init__("issuer_refused", f"The issuer {issuer!r} rejected the request: {error!r:.100}{detail}.")
        self.error = str(error)
        self.description = str(description)[:300] if description else None


class IssuerUnavailable(OAuthError):
    """The issuer sent no usable response. Existing tokens may still be valid. `status` is its HTTP status, if any."""

    def __init__(self, cause: object, status: int | None = None) -> None:
        super().__init__("issuer_unavailable", f"The issuer sent no usable response: {cause}.")
        self.status = status
