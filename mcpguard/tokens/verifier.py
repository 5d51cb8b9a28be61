"""Routing of each token to the one issuer or verifier that can verify it, and the cache of verified tokens."""

import copy
import hashlib
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any

from cachetools import FIFOCache

from ..oauth.http import HTTPClientFactory
from ..oauth.principal import Principal
from ..policy import Issuer, Policy, PolicyError
from ..policy.issuers import JWT_PREFIX, expand_issuers
from ..wire.errors import InvalidToken, Reason
from .claims import build_mismatch_error
from .custom import CustomVerifierAdapter, Verifier
from .introspection import Introspector
from .jwks import KeySet, KeySetCache, Lease
from .jws import UnverifiedJWT
from .revocation import RevocationList
from .validator import ClaimsValidator, VerifiedToken

MAX_TOKEN_SIZE = 16 * 1024

# Estimated memory, in bytes, of a cache entry without its claims, and of each of its scopes.
_ENTRY_OVERHEAD = 1000
_SCOPE_OVERHEAD = 150

type _OpaqueTokenVerifier = Introspector | CustomVerifierAdapter


class TokenVerifier:
    """Verify access tokens for one policy, and cache the results by token digest.

    Args:
        policy: The trusted issuers, the resource, and the cache size (`token_memory`).
        key_sets: The source of the issuers' key sets.
        http_client_factory: Creates the clients for introspection requests.
        revocations: The revoked subjects. Without it, no token counts as revoked.
        verifiers: Verifiers of custom tokens.
        local_keys: The public JWKs of issuers in this process, by issuer URL.
        get_local_lease: Returns the lease for a token of one of those issuers, or raises `InvalidToken`.
        load_local_claims: Returns the claims of such a token, with those that its issuer stores instead of sending.

    Raises:
        PolicyError: Two verifiers or issuers have the same token prefix, or an introspection secret is not set.
        TypeError: An item of `verifiers` does not implement `Verifier`.
    """

    def __init__(
        self,
        policy: Policy,
        key_sets: KeySetCache,
        http_client_factory: HTTPClientFactory,
        revocations: RevocationList | None = None,
        *,
        verifiers: Sequence[Verifier] = (),
        local_keys: Mapping[str, Iterable[Any]] | None = None,
        get_local_lease: Callable[[Principal], Awaitable[Lease]] | None = None,
        load_local_claims: Callable[[dict[str, Any]], Awaitable[dict[str, Any]]] | None = None,
    ) -> None:
        self._validators: dict[str, ClaimsValidator] = {}
        self._key_sets: dict[str, KeySet] = {}
        self._verifiers_by_prefix: dict[str, _OpaqueTokenVerifier] = {}
        self._revocations = revocations
        self._local_keys = local_keys or {}
        self._get_local_lease = get_local_lease
        self._load_local_claims = load_local_claims
        for issuer in expand_issuers(policy.issuers):
            validator = self._validators[issuer.url] = ClaimsValidator(issuer, policy)
            self._key_sets[issuer.url] = key_sets.get_key_set(issuer.url, issuer.jwks_url)
            if settings := issuer.introspection:
                introspector = Introspector(validator, settings, http_client_factory)
                self._register_prefix(settings.token_prefix or "", introspector)
        for url, jwks in self._local_keys.items():
            self._validators[url] = ClaimsValidator(Issuer(url=url), policy)
            self._key_sets[url] = KeySet.from_local_keys(url, jwks)
        for verifier in verifiers:
            adapter = CustomVerifierAdapter(verifier, policy)  # This validates `verifier.prefix`.
            self._register_prefix(verifier.prefix, adapter)
        self._prefixes = sorted(filter(None, self._verifiers_by_prefix), key=len, reverse=True)
        self._issuer_urls = [*self._local_keys, *(issuer.url for issuer in policy.issuers)]
        # Tokens expire in about the order of their first use, so the oldest entry is evicted first.
        self._cache = FIFOCache[bytes, VerifiedToken](policy.token_memory, getsizeof=_estimate_entry_size)

    async def verify_token(self, token: bytes, client: Sequence[Any] | None = None) -> VerifiedToken:
        """Verify `token`, or return the cached result.

        Args:
            token: The access token.
            client: The `client` of the ASGI scope. Invalid tokens are throttled per client address.

        Raises:
            InvalidToken: The token is invalid or revoked.
            Forbidden: The token has no scopes, and its issuer's settings require one.
            ServiceUnavailable: The issuer or the custom verifier is unavailable.
        """
        if len(token) > MAX_TOKEN_SIZE:
            message = f"The token must be at most {MAX_TOKEN_SIZE} bytes, got {len(token)}."
            raise InvalidToken(Reason.TOKEN_TOO_LARGE, message)
        digest = hashlib.sha256(token).digest()
        verified: VerifiedToken | None = None
        try:
            verified = self._cache[digest]
        except KeyError:
            client_address = client[0] if client else ""
        else:
            client_address = None  # A token that was verified before is exempt from throttling.
            now, expiry = time.time(), verified.principal.expiry
            if now >= verified.lease.expires_at or (expiry is not None and now >= expiry):
                verified = None
        if verified is None:
            verified = await self._verify_and_cache_token(token, digest, client_address)
        if self._revocations is None:
            return verified
        if self._revocations.is_stale:
            await self._revocations.synchronize()
        if error := self._revocations.find_error(verified.principal):
            raise error
        return verified

    async def _verify_and_cache_token(self, token: bytes, digest: bytes, client_address: str | None) -> VerifiedToken:
        try:
            verified = await self._verify_uncached_token(token.decode("latin-1"), digest, client_address)
        except InvalidToken:
            self._cache.pop(digest, None)
            raise
        if verified.lease.expires_at and _estimate_entry_size(verified) <= self._cache.maxsize:
            self._cache[digest] = verified
        return verified

    async def _verify_uncached_token(self, token: str, digest: bytes, client_address: str | None) -> VerifiedToken:
        if verifier := self._find_opaque_token_verifier(token):
            return await verifier.verify_token(token, digest, client_address)
        jwt = UnverifiedJWT.parse(token)
        validator = self._get_claims_validator(jwt.claims.get("iss"))
        key = await jwt.verify_signature(self._key_sets[validator.issuer.url], client_address)
        claims = jwt.claims
        if self._load_local_claims and validator.issuer.url in self._local_keys:
            claims = await self._load_local_claims(claims)
        verified = validator.validate_claims(claims, jwt.header.get("typ"), digest, key.lease)
        if self._get_local_lease and validator.issuer.url in self._local_keys:
            return copy.replace(verified, lease=await self._get_local_lease(verified.principal))
        return verified

    def _find_opaque_token_verifier(self, token: str) -> _OpaqueTokenVerifier | None:
        for prefix in self._prefixes:
            if token.startswith(prefix):
                return self._verifiers_by_prefix[prefix]
        # Even a malformed JWT may be another issuer's credential, so the default verifier never receives one.
        if token.startswith(JWT_PREFIX) and token.count(".") == 2:
            return None
        return self._verifiers_by_prefix.get("")

    def _get_claims_validator(self, issuer: object) -> ClaimsValidator:
        if not isinstance(issuer, str) or issuer not in self._validators:
            message = "The token's iss claim is not an issuer that this server trusts."
            raise build_mismatch_error(Reason.UNKNOWN_ISSUER, message, self._issuer_urls, issuer)
        return self._validators[issuer]

    def _register_prefix(self, prefix: str, verifier: _OpaqueTokenVerifier) -> None:
        if prefix in self._verifiers_by_prefix:
            raise PolicyError(f"two verifiers or issuers have the same token prefix, {prefix!r}")
        self._verifiers_by_prefix[prefix] = verifier


def _estimate_entry_size(verified: VerifiedToken) -> int:
    principal = verified.principal
    # The claims count twice, because the issuer, subject, client and scopes are copies of some of them.
    return _ENTRY_OVERHEAD + 2 * len(principal.claims_json) + _SCOPE_OVERHEAD * len(principal.scopes)
