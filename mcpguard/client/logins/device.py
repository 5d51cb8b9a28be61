"""The device authorization grant (RFC 8628), for machines without a browser."""

import asyncio
import inspect
import sys
from collections.abc import Callable

from ...oauth.errors import IssuerRejected, IssuerUnavailable, OAuthError
from ...oauth.token_endpoint import DeviceAuthorization
from ...oauth.urls import validate_secure_url
from ..authorization_params import AuthorizationParams
from ..session import OAuthSession
from ..session_manager import SessionManager
from .base import LoginMethod

MIN_POLL_INTERVAL = 1
SLOW_DOWN_INCREMENT = 5


def print_user_code(authorization: DeviceAuthorization) -> None:
    """Print the verification URL and the user code to standard error."""
    url = authorization.verification_uri_complete or authorization.verification_uri
    message = f"To log in, open this URL on any device:\n\n  {url}\n\nThe code is {authorization.user_code}\n"
    print(message, file=sys.stderr, flush=True)


class DeviceCode(LoginMethod):
    """Log in through a browser on another device. The issuer must have a `device_authorization_endpoint`.

    The tokens are stored like those of a `Browser` login, so either method uses the other's session.

    Args:
        show: A function that shows the user a `DeviceAuthorization`. It may be asynchronous, and must not block.
            The default prints the URL and the code.
        timeout: Maximum time, in seconds, to wait for the user. The issuer's own limit applies too.
    """

    def __init__(
        self, show: Callable[[DeviceAuthorization], object] = print_user_code, *, timeout: float = 900
    ) -> None:
        self._show = show
        self.timeout = timeout

    async def log_in(self, manager: SessionManager, params: AuthorizationParams) -> OAuthSession:
        if params.metadata.device_authorization_endpoint is None:
            message = (
                f"The issuer {params.metadata.issuer!r} does not support the device grant. Log in with a browser on "
                "any machine instead: use Browser(accept_pasted_url=True), or --no-browser."
            )
            raise OAuthError("device_grant_unsupported", message)
        pending, authorization = await manager.start_device_login(params)
        _validate_authorization(authorization)
        timeout = min(self.timeout, authorization.expires_in or self.timeout)
        try:
            async with asyncio.timeout(timeout):
                if inspect.isawaitable(result := self._show(authorization)):
                    await result
                return await _poll_for_session(manager, pending, authorization)
        except TimeoutError:
            message = f"The login was not completed within the timeout of {timeout:g} seconds."
            raise OAuthError("login_timeout", message) from None


def _validate_authorization(authorization: DeviceAuthorization) -> None:
    """Raise `OAuthError` unless the values that the user sees are safe to print and to open."""
    if not authorization.user_code.isprintable():
        raise IssuerUnavailable("its user_code has characters that are not printable")
    for url in (authorization.verification_uri, authorization.verification_uri_complete):
        try:
            if url is not None:
                validate_secure_url(url.replace("#", "%23"))  # A single-page app may use a fragment.
        except ValueError as error:
            raise OAuthError("unsafe_url", f"The verification URI {url!r:.300} is unusable: {error}.") from None


async def _poll_for_session(
    manager: SessionManager, pending: OAuthSession, authorization: DeviceAuthorization
) -> OAuthSession:
    """Poll the token endpoint as RFC 8628 §3.5 specifies."""
    interval = max(authorization.interval, MIN_POLL_INTERVAL)
    while True:
        await asyncio.sleep(interval)
        try:
            return await manager.complete_device_login(pending, authorization.device_code)
        except IssuerUnavailable:
            interval += SLOW_DOWN_INCREMENT
        except IssuerRejected as rejection:
            if rejection.error == "slow_down":
                interval += SLOW_DOWN_INCREMENT
            elif rejection.error != "authorization_pending":
                raise
