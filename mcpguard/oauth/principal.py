"""The authenticated identity of a request."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import msgspec


@dataclass(frozen=True, slots=True, init=False)
class Principal:
    """An immutable, authenticated identity. Use `copy.replace` to derive a modified one.

    It does not contain the token, which must never be forwarded to another service.

    Args:
        issuer: The issuer of the credential.
        subject: The user or machine. It is unique only within `issuer`.
        client: The OAuth client id, if it is known.
        scopes: The granted scopes, as an iterable or a space-delimited string. They are stored as a `frozenset`.
        claims: The token's claims.
        expiry: The Unix time at which the credential expires, or None if it does not expire.
        immutable_id: An id that is never reassigned to another user, if the `sub` claim can be.

    Raises:
        TypeError: `claims` cannot be serialized as JSON.
    """

    issuer: str
    subject: str
    client: str | None
    scopes: frozenset[str]
    expiry: float | None
    immutable_id: str | None
    claims_json: bytes = field(repr=False)

    def __init__(
        self,
        *,
        issuer: str,
        subject: str,
        client: str | None = None,
        scopes: Iterable[str] = (),
        claims: Mapping[str, Any] | None = None,
        expiry: float | None = None,
        immutable_id: str | None = None,
    ) -> None:
        set_field = object.__setattr__
        set_field(self, "issuer", issuer)
        set_field(self, "subject", subject)
        set_field(self, "client", client)
        set_field(self, "scopes", frozenset(scopes.split() if isinstance(scopes, str) else scopes))
        set_field(self, "expiry", expiry)
        set_field(self, "immutable_id", immutable_id)
        set_field(self, "claims_json", msgspec.json.encode(dict(claims or {})))

    def __hash__(self) -> int:
        return hash((self.subject, self.claims_json))

    def __sizeof__(self) -> int:
        """Count the claims, which the other fields mostly repeat, so that a cache of principals can bound its size."""
        return object.__sizeof__(self) + 2 * len(self.claims_json)

    def __replace__(self, /, **changes: Any) -> Self:
        """Support `copy.replace`, with the constructor's arguments as `changes`."""
        arguments: dict[str, Any] = {
            "issuer": self.issuer,
            "subject": self.subject,
            "client": self.client,
            "scopes": self.scopes,
            "expiry": self.expiry,
            "immutable_id": self.immutable_id,
        }
        if "claims" not in changes:
            changes["claims"] = self.claims
        return type(self)(**arguments | changes)

    @property
    def claims(self) -> dict[str, Any]:
        """A new copy of the claims. Requests share one principal, so a mutation must not affect later requests."""
        claims: dict[str, Any] = msgspec.json.decode(self.claims_json)
        return claims

    @property
    def identity(self) -> tuple[str, str, str | None]:
        """The issuer, subject and client, which do not change when the token is refreshed."""
        return self.issuer, self.subject, self.client

    @property
    def binding_identities(self) -> tuple[tuple[str, str, str | None], ...]:
        """The identities whose sealed values this principal may open. New values are bound to the first.

        With an `immutable_id`, the second identity opens the values that were bound to the `sub` claim earlier.
        """
        if self.immutable_id is None:
            return (self.identity,)
        # The suffix keeps a `sub` that equals another user's immutable id from matching it.
        immutable_identity = f"{self.issuer} immutable-id", self.immutable_id, self.client
        return immutable_identity, (self.issuer, self.claims.get("sub") or self.subject, self.client)
