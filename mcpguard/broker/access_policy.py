"""Decide which users may log in, which scopes they are granted and which claims their tokens carry. No I/O."""

from collections.abc import Iterable
from typing import Any

import msgspec

from ..policy import Policy
from ..policy.broker import BrokerSettings, UserCondition

MAX_CLAIMS_SIZE = 32 * 1024
"""Maximum size, in bytes, of the provider's claims that `claims` selects for one user."""


class UserNotAllowed(Exception):
    """The access policy denies the user. The message is for the log, and quotes no claim value except `sub`."""


class AuthorizedUser(msgspec.Struct, frozen=True):
    """The subject, granted scopes and provider claims for a user's access tokens. The field names are stored."""

    subject: str
    scopes: tuple[str, ...]
    claims: dict[str, Any]


class AccessPolicy:
    """Evaluate the `allow`, `scopes` and `claims` keys of the policy's `[broker]` section."""

    def __init__(self, policy: Policy, settings: BrokerSettings) -> None:
        self._policy = policy
        self._machine_subjects = {client.subject for client in settings.clients if client.is_machine}
        self._claim_names = settings.claims
        # Only a policy for the development issuer can omit `allow`. It also grants each scope without a condition.
        self._allow_condition = True if settings.allow is None else settings.allow
        default_conditions = dict.fromkeys(policy.unassigned_scopes, settings.is_development)
        self._scope_conditions = default_conditions | dict(settings.scopes)
        machine_scopes = (scope for client in settings.clients for scope in client.scopes)
        self._known_scopes = policy.expand_scopes((*self._scope_conditions, *machine_scopes))

    def filter_known_scopes(self, scope: str | None) -> list[str]:
        """Return the scopes in the `scope` parameter that the policy defines.

        Other scopes are not an error, because clients routinely add some, such as `openid`. The token response
        states which scopes were granted.
        """
        return sorted(self._known_scopes.intersection((scope or "").split(" ")))

    def get_requested_scopes(self, scope: str | None) -> tuple[str, ...]:
        """Return the server-wide scopes, which every token needs, followed by the known scopes in `scope`."""
        return tuple(dict.fromkeys((*self._policy.scopes, *self.filter_known_scopes(scope))))

    def get_allowed_scopes(self, claims: dict[str, Any]) -> frozenset[str]:
        """Return the scopes that the policy grants to the user whom the provider's `claims` describe."""
        return self._policy.expand_scopes(
            scope for scope, condition in self._scope_conditions.items() if not _get_failure_reason(condition, claims)
        )

    def get_machine_scopes(self, assigned_scopes: Iterable[str], scope: str | None) -> tuple[str, ...] | None:
        """Return the scopes of a `client_credentials` token, or None if `scope` has a known scope that is not assigned.

        Without a known scope in `scope`, the token has all of `assigned_scopes`.
        """
        assigned_scopes = (*self._policy.scopes, *assigned_scopes)
        requested_scopes = self.filter_known_scopes(scope) or assigned_scopes
        if not self._policy.expand_scopes(assigned_scopes).issuperset(requested_scopes):
            return None
        return tuple(dict.fromkeys((*self._policy.scopes, *requested_scopes)))

    def authorize_user(self, claims: dict[str, Any], requested_scopes: Iterable[str]) -> AuthorizedUser:
        """Return the user whom `claims` describes, with those of `requested_scopes` that the policy grants.

        Raises:
            UserNotAllowed: `allow` is not satisfied, a server-wide scope is not granted, or the selected claims
                exceed `MAX_CLAIMS_SIZE`.
        """
        subject = claims["sub"]
        if subject in self._machine_subjects:
            raise UserNotAllowed(f"sub {subject!r} is the subject of a listed client's client_credentials tokens")
        if reason := _get_failure_reason(self._allow_condition, claims):
            raise UserNotAllowed(f"for sub {subject!r}, `allow` {reason}. The claims were: {', '.join(sorted(claims))}")
        allowed_scopes = self.get_allowed_scopes(claims)
        if missing_scopes := set(self._policy.scopes) - allowed_scopes:
            raise UserNotAllowed(f"sub {subject!r} is not granted the server-wide scope {min(missing_scopes)!r}")
        token_claims = {name: claims[name] for name in self._claim_names if name in claims}
        if (size := len(msgspec.json.encode(token_claims))) > MAX_CLAIMS_SIZE:
            raise UserNotAllowed(f"for sub {subject!r}, `claims` selects {size} bytes; the limit is {MAX_CLAIMS_SIZE}")
        granted_scopes = tuple(scope for scope in requested_scopes if scope in allowed_scopes)
        return AuthorizedUser(subject, granted_scopes, token_claims)


def _get_failure_reason(condition: UserCondition, claims: dict[str, Any]) -> str | None:
    if isinstance(condition, bool):
        return None if condition else "is false"
    return condition.get_failure_reason({"claims": claims})
