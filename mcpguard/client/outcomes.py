"""What to tell the user about the outcome of a login, in the browser and in the terminal."""

from collections.abc import Sequence
from typing import NamedTuple

from ..oauth.errors import IssuerRejected, OAuthError
from ..pages import Link, render_message_page
from .identity import AccountChanged
from .session import OAuthSession


class Failure(NamedTuple):
    """The description of a failed login."""

    title: str
    next_step: str
    status: int = 400


_DENIED = Failure("Access was not granted", "To connect, log in again and allow access with an account that has it.")
_UNAVAILABLE = Failure("The login service is unavailable", "Try again in a few minutes.", 503)
_MISCONFIGURED = Failure(
    "The login is not configured correctly",
    "This is not a problem with your account. Report this message to the operator of the server.",
)
_INVALID = Failure("The login could not be verified", "Start the login again.")
_INTERACTION_REQUIRED = Failure("You must log in at the issuer", "Start the login again, without prompt=none.")
_EXPIRED = Failure("The login has expired", "Start the login again.")

_FAILURES_BY_ISSUER_ERROR = frozendict(
    access_denied=_DENIED,
    temporarily_unavailable=_UNAVAILABLE,
    invalid_grant=_EXPIRED,
    expired_token=_EXPIRED,
    login_required=_INTERACTION_REQUIRED,
    consent_required=_INTERACTION_REQUIRED,
    interaction_required=_INTERACTION_REQUIRED,
    account_selection_required=_INTERACTION_REQUIRED,
)
_FAILURES_BY_REASON = frozendict(
    account_changed=Failure(
        "You logged in with another account", "To keep the original account, try again and log in with it."
    ),
    user_changed=Failure("Another user started this login", "Start the login again as the current user."),
    issuer_unavailable=_UNAVAILABLE,
    tokens_unavailable=Failure("The login could not be saved", "Try again when the storage is available.", 503),
    unknown_token_type=_MISCONFIGURED,
    unknown_login=_EXPIRED,
    login_timeout=_EXPIRED,
    state_mismatch=_INVALID,
    iss_missing=_INVALID,
    iss_mismatch=_INVALID,
    malformed_response=_INVALID,
)


def describe_failure(error: OAuthError) -> Failure | None:
    """Return the description of `error`, or None if it is not the outcome of a login."""
    if isinstance(error, IssuerRejected):
        return _FAILURES_BY_ISSUER_ERROR.get(error.error, _MISCONFIGURED)
    return _FAILURES_BY_REASON.get(error.reason)


def render_success_page(session: OAuthSession) -> str:
    """Return the loopback page for a completed login."""
    details = {
        "Account": session.identity.display_name,
        "Server": session.resource,
        "Scopes": " ".join(session.scopes) or None,
    }
    return render_message_page(
        "You are logged in",
        "The program on this computer can now use the server with your account.",
        outcome="success",
        next_step="Close this tab and return to the program.",
        details=details,
    )


def render_failure_page(
    error: OAuthError, server: str | None = None, actions: Sequence[Link] = (), *, is_local: bool = False
) -> tuple[int, str]:
    """Return the HTTP status and the page for a login to `server` that failed with `error`.

    `is_local` means that the program runs on the user's computer, so the page may suggest a command.
    """
    failure = describe_failure(error) or _INVALID
    message, error_code = str(error), error.reason
    details = {"Server": server}
    if isinstance(error, IssuerRejected):
        message, error_code = error.description or "The issuer gave no further explanation.", error.error[:100]
    elif isinstance(error, AccountChanged):
        message = "The program cannot switch accounts during a request, so it still uses the original account."
        details = {"Original account": error.expected.display_name, "This account": error.actual.display_name} | details
        if is_local:
            details["To switch, run"] = error.login_command
        else:
            message += " To switch accounts, log out first."
    elif failure.status == 503:  # The error's message may contain internal hostnames.
        message = "The login cannot be completed at the moment."
    page = render_message_page(
        failure.title,
        message,
        outcome="notice" if failure is _DENIED else "error",
        next_step=failure.next_step,
        details=details,
        actions=actions,
        error_code=error_code,
    )
    return failure.status, page
