"""The user that a token response names. This module does no I/O."""

from typing import Any

import msgspec
lazy import jwt

from ..oauth.errors import OAuthError

MAX_NAME_LENGTH = 200
_LOGIN_NAME_CLAIMS = ("email", "preferred_username", "upn")


class UserIdentity(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The user of a session, as far as its tokens are JWTs.

    The claims come from the issuer's token endpoint, and their signatures are not verified. They serve only to name
    the account in messages and to detect a change of account, never to grant access.
    """

    access_token_subject: str | None = None
    id_token_subject: str | None = None
    """Separate from `access_token_subject`, because Okta and Entra use a different `sub` in each token."""
    login_name: str | None = None

    @classmethod
    def from_tokens(cls, access_token: str, id_token: str | None = None) -> UserIdentity:
        access_claims, id_claims = decode_unverified_claims(access_token), decode_unverified_claims(id_token or "")
        names = (_get_text(claims, name) for name in _LOGIN_NAME_CLAIMS for claims in (id_claims, access_claims))
        return cls(
            access_token_subject=_get_text(access_claims, "sub"),
            id_token_subject=_get_text(id_claims, "sub"),
            login_name=next(filter(None, names), None),
        )

    @property
    def display_name(self) -> str | None:
        """The name to show to the user, or None if the tokens contain none."""
        name = self.login_name or self.id_token_subject or self.access_token_subject
        return name and name[:MAX_NAME_LENGTH]

    def differs_from(self, other: UserIdentity) -> bool:
        """Return True if `other`, which must have the same issuer, is known to be another user."""
        # The subject of an ID token is preferred, because it never changes (OpenID Connect Core §2).
        if self.id_token_subject and other.id_token_subject:
            return self.id_token_subject != other.id_token_subject
        subjects = {self.access_token_subject, other.access_token_subject}
        return None not in subjects and len(subjects) == 2


class AccountChanged(OAuthError):
    """A login that was to continue the session of the `expected` user returned the tokens of the `actual` user.

    The tokens are rejected even if the user chose that account at the issuer, because the pending request was made
    for `expected`. `login_command` is the shell command that switches accounts.
    """

    def __init__(self, expected: UserIdentity, actual: UserIdentity, login_command: str) -> None:
        message = (
            f"The login returned the account {actual.display_name!r}, but this session belongs to "
            f"{expected.display_name!r}, so it is unchanged. To switch accounts, call OAuth.login(), or run: "
            f"{login_command}"
        )
        super().__init__("account_changed", message)
        self.expected = expected
        self.actual = actual
        self.login_command = login_command


def decode_unverified_claims(token: str) -> dict[str, Any]:
    """Return the claims of `token` without verifying them, or an empty dict if it is not a signed JWT."""
    try:
        return jwt.decode(token, options={"verify_signature": False})
    except jwt.PyJWTError, ValueError, RecursionError:
        return {}


def _get_text(claims: dict[str, Any], name: str) -> str | None:
    value = claims.get(name)
    return str(value) if type(value) in (str, int) and value != "" else None
