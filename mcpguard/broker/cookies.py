"""Login and consent state in sealed cookies, so that a login needs no storage and can continue on any replica."""

import copy
import re
import secrets
import time

import msgspec
from authlib.oauth2.rfc6749 import InvalidRequestError
from starlette.requests import Request
from starlette.responses import Response

from ..oauth.authorization_code import PendingRequest
from .keys import BrokerKeys, compute_digest
from .request_validation import Account, AuthorizationRequest

CONSENT_FORM_TTL = 3600
LOGIN_TTL = 600
CONSENT_TTL = 30 * 86400
MAX_CONSENTS = 24
MAX_LOGIN_COOKIES_SIZE = 3900
"""Maximum total size, in bytes, of one browser's login cookies. Browsers limit one cookie to little more."""
MAX_RESULT_COOKIE_SIZE = 1400
MAX_HISTORY_COOKIE_SIZE = 900
"""One response sets both of these cookies, and its headers must fit in the 4 KiB buffer of a default nginx."""
MAX_CSRF_TOKENS = 8
"""Maximum number of CSRF cookies that are read from a request. Each one costs an attempt to unseal the form."""

_CSRF_TOKEN_PATTERN = re.compile("[0-9a-f]{32}")


class UpstreamLogin(msgspec.Struct, frozen=True, array_like=True):
    """An approved request whose user is logging in at the provider. The field order is a stored format."""

    authorization: AuthorizationRequest
    provider_request: PendingRequest


class LoginResult(msgspec.Struct, frozen=True, array_like=True):
    """The response that the client was sent in this browser's last login. The field order is a stored format."""

    authorization: AuthorizationRequest
    provider_state: str | None = None
    failure: str | None = None
    """The description of the error, if the login failed."""
    account: Account | None = None
    grant_id: str = ""
    code: str = ""


class ClientHistory(msgspec.Struct, frozen=True, array_like=True):
    """The account and scopes of one client's last login in this browser. The field order is a stored format."""

    client_digest: str
    account: Account
    scopes: tuple[str, ...]

    def get_new_scopes(self, scopes: tuple[str, ...]) -> list[str]:
        """Return those of `scopes` that the last login did not request. If there are any, the login is a step-up."""
        return [scope for scope in scopes if scope not in self.scopes]


class BrokerCookies:
    """Read and write one broker's cookies: `page-*` (CSRF tokens), `consents`, `login-*`, `result` and `history`."""

    def __init__(self, keys: BrokerKeys, issuer: str) -> None:
        self._is_secure = issuer.startswith("https://")
        # No other host can set a __Host- cookie. Its path must be /, so the name distinguishes brokers on one host.
        self._name_prefix = f"{'__Host-' if self._is_secure else ''}mcpguard-{compute_digest(issuer)[:8]}-"
        self._form_sealer = keys.create_sealer(AuthorizationRequest, "form")
        self._consent_sealer = keys.create_sealer(list[tuple[str, int]], "consents")
        self._login_sealer = keys.create_sealer(UpstreamLogin, "login")
        self._result_sealer = keys.create_sealer(LoginResult, "result")
        self._history_sealer = keys.create_sealer(list[ClientHistory], "history")

    def get_or_create_csrf_token(self, request: Request) -> str:
        """Return the browser's first CSRF token, or a new one. Pass it to `seal_form` and `set_csrf_token`."""
        csrf_tokens = self._get_csrf_tokens(request)
        return csrf_tokens[0] if csrf_tokens else secrets.token_hex(16)

    def set_csrf_token(self, response: Response, csrf_token: str) -> None:
        """Set a cookie named after `csrf_token`, so that pages that load concurrently keep their own tokens."""
        self._set_cookie(response, f"page-{compute_digest(csrf_token)[:8]}", csrf_token, CONSENT_FORM_TTL)

    def seal_form(self, authorization: AuthorizationRequest, csrf_token: str) -> str:
        """Return `authorization` as a form value that is valid only in a browser that has `csrf_token`."""
        return self._form_sealer.seal(authorization, [csrf_token], CONSENT_FORM_TTL)

    def unseal_form(self, request: Request, sealed_form: str) -> AuthorizationRequest | None:
        """Return the request in `sealed_form`, or None if it is invalid, expired or from another browser."""
        for csrf_token in self._get_csrf_tokens(request):
            if authorization := self._form_sealer.unseal(sealed_form, [csrf_token]):
                return authorization
        return None

    def has_consent(
        self, request: Request, client_digest: str, redirect_uri: str, scopes: tuple[str, ...] = ()
    ) -> bool:
        """Return True if the user has approved the client for `redirect_uri` and all of `scopes` in this browser."""
        return self._get_consents(request).keys() >= set(_compute_consent_keys(client_digest, redirect_uri, scopes))

    def set_consent(
        self, request: Request, response: Response, authorization: AuthorizationRequest, *, is_approved: bool
    ) -> None:
        """Record the user's approval of `authorization`, or remove an earlier one if `is_approved` is False."""
        keys = _compute_consent_keys(authorization.client_digest, authorization.redirect_uri, authorization.scopes)
        consents = [(key, expiry) for key, expiry in self._get_consents(request).items() if key not in keys]
        if is_approved:
            consents += [(key, int(time.time() + CONSENT_TTL)) for key in keys]
        self._set_cookie(response, "consents", self._consent_sealer.seal(consents[-MAX_CONSENTS:]), CONSENT_TTL)

    def set_login(self, request: Request, response: Response, login: UpstreamLogin) -> None:
        """Store `login` in a cookie, and delete the oldest login cookies that no longer fit.

        Raises:
            InvalidRequestError: `login` alone exceeds `MAX_LOGIN_COOKIES_SIZE`.
        """
        state = login.provider_request.state
        sealed_login = self._login_sealer.seal(login, [state], LOGIN_TTL)
        total_size = len(sealed_login)
        if total_size > MAX_LOGIN_COOKIES_SIZE:
            raise InvalidRequestError(
                f"state, redirect_uri and scope are too long: they need a cookie of {total_size} bytes, "
                f"and the limit is {MAX_LOGIN_COOKIES_SIZE}."
            )
        # Browsers send the oldest cookie first. Abandoned logins must not grow the header until a proxy rejects it.
        for name, value in reversed(self._find_cookies(request, "login").items()):
            total_size += len(value)
            if total_size > MAX_LOGIN_COOKIES_SIZE:
                self._delete_cookie(response, name)
        self._set_cookie(response, _build_login_cookie_name(state), sealed_login, LOGIN_TTL)

    def get_login(self, request: Request, state: str) -> UpstreamLogin | None:
        """Return the unexpired login that this browser started with `state`, or None."""
        return self._login_sealer.unseal(self._get_cookie(request, _build_login_cookie_name(state)), [state])

    def delete_login(self, response: Response, state: str) -> None:
        """Delete the cookie of the login that has `state`."""
        self._delete_cookie(response, _build_login_cookie_name(state))

    def get_result(self, request: Request) -> LoginResult | None:
        """Return the result of this browser's last login, if it is recent."""
        return self._result_sealer.unseal(self._get_cookie(request, "result"))

    def set_result(self, response: Response, result: LoginResult) -> None:
        """Store `result`, unless it exceeds `MAX_RESULT_COOKIE_SIZE`."""
        authorization = copy.replace(result.authorization, prompt=None, login_hint=None, expected_account=None)
        sealed = self._result_sealer.seal(copy.replace(result, authorization=authorization), ttl=CONSENT_FORM_TTL)
        if len(sealed) <= MAX_RESULT_COOKIE_SIZE:
            self._set_cookie(response, "result", sealed, CONSENT_FORM_TTL)

    def get_history(self, request: Request, client_digest: str) -> ClientHistory | None:
        """Return the last login of the client in this browser, or None."""
        return next((entry for entry in self._get_histories(request) if entry.client_digest == client_digest), None)

    def set_history(self, request: Request, response: Response, history: ClientHistory) -> None:
        """Store `history`, and drop the entries of the least recently used clients that no longer fit."""
        others = [entry for entry in self._get_histories(request) if entry.client_digest != history.client_digest]
        entries = [history, *others]
        while len(sealed := self._history_sealer.seal(entries, ttl=CONSENT_TTL)) > MAX_HISTORY_COOKIE_SIZE:
            entries.pop()
        self._set_cookie(response, "history", sealed, CONSENT_TTL)

    def _get_histories(self, request: Request) -> list[ClientHistory]:
        return self._history_sealer.unseal(self._get_cookie(request, "history")) or []

    def _get_consents(self, request: Request) -> dict[str, int]:
        """Return the expiry time of each unexpired consent key."""
        consents = self._consent_sealer.unseal(self._get_cookie(request, "consents")) or []
        return {key: expiry for key, expiry in consents if time.time() < expiry}

    def _get_csrf_tokens(self, request: Request) -> list[str]:
        values = self._find_cookies(request, "page").values()
        return [value for value in values if _CSRF_TOKEN_PATTERN.fullmatch(value)][:MAX_CSRF_TOKENS]

    def _find_cookies(self, request: Request, cookie_type: str) -> dict[str, str]:
        """Return this broker's cookies of `cookie_type`, by name without the broker's prefix."""
        pattern = re.compile(rf"{self._name_prefix}({cookie_type}-[A-Za-z0-9_-]{{8}})")
        return {match[1]: value for name, value in request.cookies.items() if (match := pattern.fullmatch(name))}

    def _get_cookie(self, request: Request, name: str) -> str:
        return request.cookies.get(self._name_prefix + name, "")

    def _set_cookie(self, response: Response, name: str, value: str, ttl: int) -> None:
        response.set_cookie(self._name_prefix + name, value, ttl, secure=self._is_secure, httponly=True, samesite="lax")

    def _delete_cookie(self, response: Response, name: str) -> None:
        self._set_cookie(response, name, "", ttl=0)


def _build_login_cookie_name(state: str) -> str:
    return f"login-{compute_digest(state)[:8]}"


def _compute_consent_keys(client_digest: str, redirect_uri: str, scopes: tuple[str, ...]) -> list[str]:
    """Return one key for each scope, and one for the client and redirect URI alone."""
    # The port is significant even on loopback, because any local program can use a public client's ID.
    return [compute_digest(client_digest, redirect_uri, scope)[:16] for scope in (*scopes, "")]
