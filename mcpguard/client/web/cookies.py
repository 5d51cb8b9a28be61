"""The cookie that binds a login to the browser that started it."""

import hashlib

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from ...crypto import SECRET_ENV_VAR, SECRET_GENERATION_HINT, Secret, SecretError, StructSealer
from ...oauth.errors import InvalidResponse
from ...oauth.urls import split_url, validate_secure_url

LOGIN_TTL = 15 * 60


class LoginCookieData(msgspec.Struct, frozen=True, omit_defaults=True):
    """The expected issuer of the authorization response and, for a `WebLogin`, the user, server and return path."""

    issuer: str
    user: str | None = None
    server: str | None = None
    return_to: str | None = None


class LoginCookies:
    """Manage one sealed cookie for each `state`, so that logins in several tabs are independent."""

    def __init__(self, redirect_uri: str, secret: Secret) -> None:
        try:
            validate_secure_url(redirect_uri)
        except ValueError as error:
            raise ValueError(f"redirect_uri {redirect_uri!r} is invalid: {error}.") from None
        self.redirect_uri = redirect_uri
        self._is_secure = split_url(redirect_uri).scheme == "https"
        self._sealer = StructSealer(LoginCookieData, secret, "client login cookie")

    def get_cookie_name(self, state: str) -> str:
        # The __Host- prefix prevents a sibling subdomain from setting this cookie.
        prefix = "__Host-" if self._is_secure else ""
        return f"{prefix}mcpguard-login-{hashlib.sha256(state.encode()).hexdigest()[:12]}"

    def set_cookie(self, response: Response, state: str, data: LoginCookieData) -> None:
        value = self._sealer.seal(data, [state], LOGIN_TTL)
        response.set_cookie(self.get_cookie_name(state), value, LOGIN_TTL, secure=self._is_secure, httponly=True)

    def delete_cookie(self, response: Response, state: str) -> None:
        response.delete_cookie(self.get_cookie_name(state), secure=self._is_secure, httponly=True)

    def read_cookie(self, request: Request, state: str) -> LoginCookieData:
        """Return the cookie for `state`. Raise `InvalidResponse` if it is missing, altered or expired."""
        data = self._sealer.unseal(request.cookies.get(self.get_cookie_name(state), ""), [state])
        if data is None:
            message = "This browser did not start this login, or the login has expired."
            raise InvalidResponse("unknown_login", message)
        return data


def load_shared_secret(secret: str | None) -> Secret:
    """Return `secret`, or else `MCPGUARD_SECRET`. Raise `SecretError` if neither is set.

    A generated secret is no substitute, because other workers could not unseal the values of this one.
    """
    shared_secret = Secret.from_environment() if secret is None else Secret(secret)
    if shared_secret is None:
        raise SecretError(
            f"Web logins require a secret that all replicas share: pass secret= or set {SECRET_ENV_VAR}. "
            f"{SECRET_GENERATION_HINT}"
        )
    return shared_secret
