"""Validation of a token's claims against its issuer's settings in the policy. This module does no I/O."""

import time

import msgspec

from ..oauth.principal import Principal
from ..oauth.urls import canonicalize_resource
from ..policy import Issuer, Policy
from ..wire.errors import Forbidden, InvalidToken, Reason
from .claims import (
    Claims,
    get_bound_key,
    get_claim,
    get_first_string_claim,
    get_string_list_claim,
    get_subject,
    validate_audience,
    validate_client,
    validate_expiry,
    validate_not_before,
    validate_tenant,
    validate_token_type,
)
from .jwks import Lease


class VerifiedToken(msgspec.Struct, frozen=True, gc=False):
    """The result of a successful verification. It does not contain the token."""

    principal: Principal
    digest: bytes
    """The SHA-256 digest of the token."""
    lease: Lease
    """How long this result may be served from the cache."""
    bound_key: str | None = None
    """The thumbprint of the key that must sign a DPoP proof for each request, or None for a bearer token."""


class ClaimsValidator:
    """Validate the claims of the tokens of one issuer."""

    def __init__(self, issuer: Issuer, policy: Policy) -> None:
        self.issuer = issuer
        self.audiences = frozenset(map(canonicalize_resource, (policy.resource, *issuer.audiences)))
        self._policy = policy

    def validate_claims(
        self, claims: Claims, header_type: object, digest: bytes, lease: Lease, *, is_opaque: bool = False
    ) -> VerifiedToken:
        """Validate `claims` and return the verified token.

        Args:
            claims: The claims of a JWT whose signature is verified, or an introspection response.
            header_type: The JWT's `typ` header parameter, or its equivalent for an opaque token.
            digest: The SHA-256 digest of the token.
            lease: How long the result may be cached.
            is_opaque: True if `claims` is an introspection response.

        Raises:
            InvalidToken: A claim is missing or invalid.
            Forbidden: The token has no scopes, and the issuer sets `refuse_scopeless`.
        """
        issuer, now = self.issuer, time.time()
        # An opaque token needs no `exp`, because introspection reports when it is no longer active.
        expiry = None if is_opaque and claims.get("exp") is None else validate_expiry(claims, now)
        validate_not_before(claims, now)
        client = get_first_string_claim(claims, issuer.client_claims)
        if issuer.clients_as_audience and not is_opaque and "aud" not in claims:
            audience = client or ""
        else:
            audience = validate_audience(claims, self.audiences)
        scopes = self._get_scopes(claims)
        may_be_id_token = not scopes and ":" not in audience and client in (None, audience)
        validate_token_type(claims, header_type, issuer.access_token_marks, may_be_id_token=may_be_id_token)
        validate_client(client, issuer.clients)
        if issuer.tenant_claim:
            validate_tenant(get_claim(claims, issuer.tenant_claim), issuer.tenants)
        bound_key = get_bound_key(claims)
        if bound_key is None and issuer.dpop == "required":
            raise InvalidToken(Reason.DPOP_REQUIRED, "This server accepts only tokens that are bound to a DPoP key.")
        if issuer.refuse_scopeless and not scopes:
            message = "The token grants no scope or role of this server."
            log_fields = {"expected": issuer.scope_claims + issuer.fallback_scope_claims}
            raise Forbidden(Reason.NOTHING_GRANTED, message, log_fields=log_fields)
        return VerifiedToken(self._build_principal(claims, client, scopes, expiry), digest, lease, bound_key)

    def build_unverified_principal(self, claims: Claims) -> Principal:
        """Return the principal that a valid token with `claims` would have, without validating them."""
        client = get_first_string_claim(claims, self.issuer.client_claims)
        return self._build_principal(claims, client, self._get_scopes(claims), claims.get("exp"))

    def _build_principal(
        self, claims: Claims, client: str | None, scopes: list[str], expiry: float | None
    ) -> Principal:
        if self.issuer.role_claims:
            claims = {**claims, "roles": get_string_list_claim(claims, self.issuer.role_claims, space_delimited=False)}
        id_claim = self.issuer.immutable_id_claim
        return Principal(
            issuer=self.issuer.url,
            subject=get_subject(claims, self.issuer.subject_claims, client),
            client=client,
            scopes=self._policy.expand_scopes(scopes),
            claims=claims,
            expiry=expiry,
            immutable_id=get_first_string_claim(claims, (id_claim,)) if id_claim else None,
        )

    def _get_scopes(self, claims: Claims) -> list[str]:
        issuer = self.issuer
        scopes = get_string_list_claim(claims, issuer.scope_claims)
        if not scopes and all(get_claim(claims, path) is None for path in issuer.scope_claims):
            scopes = get_string_list_claim(claims, issuer.fallback_scope_claims)
        return [scope.removeprefix(issuer.scope_prefix) for scope in scopes] if issuer.scope_prefix else scopes
