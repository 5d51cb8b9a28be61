"""The OAuth errors that Authlib does not define, and the logging of all of the broker's errors.

An error's description is sent to the client, and Authlib accepts only the characters of RFC 6749 §5.2 in it. Values
from a request therefore go in `add_log_detail`, never in the description.
"""

import contextlib
import logging
from collections.abc import Iterator

from authlib.oauth2 import OAuth2Error
from starlette.types import Scope

from ..asgi.context import get_context
from ..oauth.errors import OAuthError
from ..stores import StoreError
from ..wire.errors import BadRequest, OAuthErrorCode, ServiceUnavailable

logger = logging.getLogger("mcpguard")


class InvalidTarget(OAuth2Error):
    """The `resource` parameter names another server (RFC 8707 §2)."""

    error = "invalid_target"


class InvalidRedirectURI(OAuth2Error):
    """A registration request has no acceptable `redirect_uris` (RFC 7591 §3.2.2)."""

    error = "invalid_redirect_uri"


class InvalidClientMetadata(OAuth2Error):
    """A registration request is malformed or has an unsupported value (RFC 7591 §3.2.2)."""

    error = "invalid_client_metadata"


class ServerError(OAuth2Error):
    """The server's configuration is wrong, so neither the user nor the client can resolve the error."""

    error = "server_error"
    status_code = 500


class TemporarilyUnavailable(OAuth2Error):
    """`component` has failed or is overloaded. No grant is revoked, and the same request may succeed later."""

    error = "temporarily_unavailable"
    status_code = 503

    def __init__(self, component: str) -> None:
        super().__init__(f"The {component} is temporarily unavailable. Try again shortly.")

    def get_headers(self) -> list[tuple[str, str]]:
        return [*super().get_headers(), ("Retry-After", "5")]


def add_log_detail(error: OAuth2Error, detail: object) -> OAuth2Error:
    """Attach `detail` to `error` and return `error`. The detail is logged, but never sent to the client."""
    error.add_note(str(detail))
    return error


@contextlib.contextmanager
def translate_outage_errors() -> Iterator[None]:
    """Raise `TemporarilyUnavailable` for a failure of the provider or the store, so the client keeps its tokens."""
    try:
        yield
    except (OAuthError, ServiceUnavailable, TimeoutError) as error:
        raise add_log_detail(TemporarilyUnavailable("provider"), str(error) or "the request timed out") from None
    except StoreError as error:
        raise add_log_detail(TemporarilyUnavailable("store"), error) from None


def log_oauth_error(scope: Scope, error: OAuth2Error) -> None:
    """Log `error` with its details, and record it in the request context for the audit record."""
    if context := get_context(scope):
        error_class = ServiceUnavailable if error.status_code >= 500 else BadRequest
        context.outcome.error = error_class(OAuthErrorCode(error.error or ""), error.description)
    # The description and the details may contain untrusted text, so both are escaped with repr and truncated.
    details = "".join(f" {note!r:.1000}" for note in getattr(error, "__notes__", ()))
    logger.warning("The broker rejected a request. %s: %.300r%s", error.error, error.get_error_description(), details)
