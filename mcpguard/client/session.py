"""The stored records of a session and of a pending login. This module does no I/O."""

import copy
import hashlib
import secrets
import time

import msgspec

from ..oauth.authorization_code import PendingRequest
from ..oauth.client_auth import OAuthClient
from ..oauth.errors import OAuthError
from ..oauth.token_endpoint import TokenResponse
from .authorization_params import AuthorizationParams
from .identity import UserIdentity, decode_unverified_claims

REFRESH_MARGIN = 60
"""Time, in seconds, before its expiry at which a token is refreshed. Capped at a tenth of the token's lifetime."""
REFRESH_BACKOFF = 30
"""Time, in seconds, after a failed refresh for which a token that the server still accepts is not refreshed."""

_UNSUPPORTED_TOKEN_TYPES = ("dpop", "mac", "n_a", "pop")
"""The types that are not bearer tokens. Any other counts as `Bearer`, such as Slack's `user` and `bot`."""


class OAuthSession(msgspec.Struct, frozen=True, kw_only=True):
    """The tokens of one account for one server. A session is immutable, and has no tokens while its login is pending.

    Attributes:
        issuer: The issuer of the tokens.
        resource: The resource for which the tokens were requested (RFC 8707).
        access_token: The access token.
        scheme: The authorization scheme of `access_token`: `Bearer` or `DPoP`.
        refresh_token: The refresh token, or None if the issuer returned none.
        scopes: The granted scopes.
        expires_at: The Unix time at which `access_token` expires, or None if it is unknown.
        is_expired: Whether `access_token` is known to have expired.
    """

    params: AuthorizationParams = msgspec.field(name="terms")
    client: OAuthClient
    """The client that obtained the tokens. The secrets of a configured client are omitted."""
    dpop_key: str | None = None
    scheme: str = "Bearer"
    access_token: str = ""
    refresh_token: str | None = None
    renew_at: float | None = None
    """The Unix time at which to refresh, or None if the expiry is unknown."""
    refresh_failed_at: float = msgspec.field(default=0, name="unanswered_at")
    """The Unix time at which a refresh last received no valid response, or 0."""
    scopes: tuple[str, ...] = ()
    """The granted scopes, which may be fewer than `params.scopes`."""
    expires_at: float | None = None
    """The Unix time at which the access token expires, or None if it is unknown."""
    login_id: str = ""
    """An opaque value that refreshes preserve. Release 0.2.0 stored none."""
    user: UserIdentity | None = None
    """The user at the time of the login. Release 0.2.0 stored none, so read `identity` instead."""
    server: str | None = None
    account: str | None = None
    """The `server` and `account` of the `OAuth`, for listing sessions. Release 0.2.0 stored neither."""
    has_account_conflict: bool = False
    """Whether a step-up returned another user, as the issuer will do again unless it is told to authenticate."""

    def __repr__(self) -> str:
        return f"OAuthSession(issuer={self.issuer!r}, resource={self.resource!r}, scopes={self.scopes!r})"

    @property
    def issuer(self) -> str:
        """The issuer of the tokens."""
        return self.client.issuer

    @property
    def resource(self) -> str:
        """The resource for which the tokens were requested (RFC 8707)."""
        return self.params.resource

    @property
    def has_dynamic_client(self) -> bool:
        """Whether `client` was registered dynamically. Only such a client is stored with an `auth_method`."""
        return self.client.auth_method is not None

    @property
    def identity(self) -> UserIdentity:
        """The user that the tokens name."""
        return self.user or UserIdentity.from_tokens(self.access_token)

    @property
    def is_expired(self) -> bool:
        """Whether the access token is known to have expired."""
        expires_at = self.expires_at or self.renew_at
        return expires_at is not None and time.time() >= expires_at

    def get_login_id(self) -> str:
        """Return `login_id`, or a substitute that the next refresh stores as `login_id`."""
        return self.login_id or hashlib.sha256(f"login {self.access_token}".encode()).hexdigest()[:32]

    @property
    def is_refresh_due(self) -> bool:
        if self.refresh_token is None or self.renew_at is None:
            return False
        return time.time() >= max(self.renew_at, self.refresh_failed_at + REFRESH_BACKOFF)

    def with_tokens(self, tokens: TokenResponse) -> OAuthSession:
        """Return a copy of this session with `tokens`. Raise `OAuthError` if their `token_type` is unsupported."""
        token_type = tokens.token_type.lower()
        is_dpop = token_type == "dpop" and self.dpop_key is not None
        if token_type in _UNSUPPORTED_TOKEN_TYPES and not is_dpop:
            message = f"The issuer returned the unsupported token_type {tokens.token_type!r:.50}."
            raise OAuthError("unknown_token_type", message)
        lifetime = tokens.expires_in or _get_jwt_lifetime(tokens.access_token)
        now = time.time()
        is_refresh = bool(self.access_token)
        return copy.replace(
            self,
            scheme="DPoP" if is_dpop else "Bearer",
            access_token=tokens.access_token,
            refresh_token=tokens.refresh_token or self.refresh_token,
            renew_at=now + lifetime - min(REFRESH_MARGIN, lifetime / 10) if lifetime else None,
            expires_at=now + lifetime if lifetime else None,
            refresh_failed_at=0,
            scopes=_parse_granted_scopes(tokens.scope, self.params.scopes) or self.scopes or self.params.scopes,
            login_id=self.get_login_id() if is_refresh else self.login_id or secrets.token_hex(16),
            user=self.identity if is_refresh else UserIdentity.from_tokens(tokens.access_token, tokens.id_token),
        )


class PendingLogin(msgspec.Struct, frozen=True):
    """A login that awaits the authorization response."""

    url: str
    """The authorization URL that the user must open."""
    request: PendingRequest
    session: OAuthSession = msgspec.field(name="draft")
    """The session that receives the tokens."""


def _get_jwt_lifetime(token: str) -> float | None:
    """Return the lifetime of `token` in seconds, for an issuer that omits `expires_in`, or None if it is unknown."""
    claims = decode_unverified_claims(token)
    expires_at, issued_at = claims.get("exp"), claims.get("iat", time.time())
    if isinstance(expires_at, int | float) and isinstance(issued_at, int | float) and 0 < issued_at < expires_at < 1e12:
        return expires_at - issued_at
    return None


def _parse_granted_scopes(scope: str | list[str] | None, requested: tuple[str, ...]) -> tuple[str, ...]:
    """Return the scopes in the `scope` of a token response, which GitHub and Slack separate with commas."""
    values = scope.split() if isinstance(scope, str) else scope or ()
    return tuple(part for value in values for part in ([value] if value in requested else value.split(",")) if part)
