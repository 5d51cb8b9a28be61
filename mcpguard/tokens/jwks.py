"""Loading and caching of an issuer's signing keys (JWKS, RFC 7517)."""

import asyncio
import logging
import math
import time
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import msgspec
from cachetools import TTLCache
lazy import httpx2
lazy import jwt
lazy from jwt.algorithms import Algorithm

from .._utils.single_flight import SingleFlight
from ..oauth.discovery import DiscoveryError, discover_issuer, fetch_document
from ..oauth.http import FetchError, HTTPClientFactory, create_http_client
from ..wire.errors import Reason, ServiceUnavailable

logger = logging.getLogger("mcpguard")

JWKS_TTL = 5 * 60
"""Seconds after which the JWKS is refreshed, and so the longest time that a removed key stays valid."""
OUTAGE_GRACE_PERIOD = 6 * 3600
"""Seconds after the last successful fetch for which cached keys are used while the issuer is unreachable."""
JWKS_REFRESH_TIMEOUT = 1.0
"""Maximum time, in seconds, that a request waits for a refresh if cached keys are usable."""
REFETCH_INTERVAL = 5
"""Minimum time, in seconds, between fetches that unknown keys or failures cause."""
THROTTLE_DURATION = 60
"""Seconds for which requests from an address that sent an unknown key do not wait for the next refetch."""
MAX_THROTTLED_ADDRESSES = 1000
MAX_KEYS = 100
MIN_RSA_KEY_SIZE = 2048

_RSA_ALGORITHMS = ("RS256", "RS384", "RS512", "PS256", "PS384", "PS512")
_ALGORITHMS_BY_CURVE = frozendict(
    {
        "P-256": ("ES256",),
        "P-384": ("ES384",),
        "P-521": ("ES512",),
        "Ed25519": ("EdDSA", "Ed25519"),
        "Ed448": ("EdDSA",),
    }
)
ALGORITHMS = frozenset(_RSA_ALGORITHMS).union(*_ALGORITHMS_BY_CURVE.values())

# `dataclass` evaluates annotations, which would import PyJWT. The value of a `type` statement stays unevaluated.
type _AlgorithmsByName = Mapping[str, Algorithm]


@dataclass(slots=True)
class Lease:
    """The Unix time until which a cached verification is valid. The lease's owner may extend or shorten it."""

    expires_at: float = 0


@dataclass(frozen=True, slots=True, eq=False)
class SigningKey:
    """A public key for signature verification. The cached tokens that it verified share its `lease`."""

    id: object
    algorithms: _AlgorithmsByName
    """The only algorithms that are allowed with this key, regardless of a token's `alg`."""
    public_key: Any
    lease: Lease


class _JWKSDocument(msgspec.Struct):
    keys: list[Any]


def load_key(jwk: dict[str, Any]) -> SigningKey | None:
    """Return the key in `jwk`, or None if it is malformed, private, too short or not for signatures.

    This does not raise, so that one unusable key does not invalidate its key set.
    """
    try:
        supported_names = _RSA_ALGORITHMS if jwk["kty"] == "RSA" else _ALGORITHMS_BY_CURVE[jwk["crv"]]
        names = [name for name in supported_names if jwk.get("alg") in (None, name)]
        is_for_signatures = jwk.get("use", "sig") == "sig" and "verify" in jwk.get("key_ops", ["verify"])
        if not names or not is_for_signatures or "d" in jwk:
            return None
        public_key = jwt.PyJWK(jwk, supported_names[0]).key
    except jwt.PyJWTError, LookupError, TypeError, ValueError:
        return None
    if jwk["kty"] == "RSA" and public_key.key_size < MIN_RSA_KEY_SIZE:
        return None
    # Ed25519 is the name in RFC 9864 for the algorithm that PyJWT calls EdDSA.
    algorithms = {name: jwt.get_algorithm_by_name("EdDSA" if name == "Ed25519" else name) for name in names}
    return SigningKey(jwk.get("kid"), algorithms, public_key, Lease())


def load_keys(jwks: Iterable[Any]) -> dict[bytes, SigningKey]:
    """Return the usable keys, indexed by their serialized JWK, which identifies a key across fetches."""
    return {msgspec.json.encode(jwk, order="sorted"): key for jwk in jwks if (key := load_key(jwk))}


async def fetch_jwks(http: httpx2.AsyncClient, url: str | None) -> list[Any]:
    """Return the first `MAX_KEYS` JWKs at `url`. Raise `DiscoveryError` if `url` is None, or `FetchError`."""
    if url is None:
        raise DiscoveryError("the issuer's metadata has no jwks_uri; set jwks_url in the policy")
    return (await fetch_document(http, url, _JWKSDocument)).keys[:MAX_KEYS]


class KeySet:
    """The cached signing keys of `issuer`, from `jwks_url` or else from the discovered URL.

    Concurrent requests share one fetch. During an outage, cached keys are used for `OUTAGE_GRACE_PERIOD`.
    """

    def __init__(self, issuer: str, jwks_url: str | None, http_client_factory: HTTPClientFactory) -> None:
        self._issuer = issuer
        self._configured_url = self._url = jwks_url
        self._http_client_factory = http_client_factory
        self._keys: dict[bytes, SigningKey] = {}
        self._fetched_at = self._next_refresh_at = self._next_refetch_at = 0.0
        self._last_error: str | None = None
        self._fetches = SingleFlight[str, None]()
        self._throttled_addresses = TTLCache[str, bool](MAX_THROTTLED_ADDRESSES, THROTTLE_DURATION, time.time)

    @classmethod
    def from_local_keys(cls, issuer: str, jwks: Iterable[Any]) -> Self:
        """Return a key set for an issuer in this process. It never expires and is never fetched."""
        key_set = cls(issuer, None, create_http_client)
        key_set._keys = load_keys(jwks)
        key_set._fetched_at = key_set._next_refresh_at = key_set._next_refetch_at = math.inf
        key_set._extend_leases()
        return key_set

    @property
    def is_failing(self) -> bool:
        """True if the last fetch failed."""
        return self._last_error is not None

    async def get_keys(self) -> list[SigningKey]:
        """Return the keys, after a refresh if one is due. Raise `ServiceUnavailable` if no usable keys are cached."""
        if time.time() >= self._next_refresh_at:
            await asyncio.wait([self._start_fetch()], timeout=self._get_refresh_timeout())
        if not self._has_usable_keys():
            raise self.build_unavailable_error()
        return list(self._keys.values())

    async def refetch_keys(self, address_key: str | None = None) -> list[SigningKey]:
        """Return the keys after a rate-limited refetch, for a token that no cached key verifies.

        A flood of invalid tokens uses up every refetch. So that this cannot cause the rejection of tokens with a
        newly rotated key, a request waits for the next refetch unless `address_key` is None or throttled.
        """
        due_at = self._next_refetch_at
        if time.time() >= due_at:
            self._start_refetch()
        elif self._should_wait_for_refetch(address_key):
            await asyncio.sleep(min(due_at - time.time(), REFETCH_INTERVAL))
            if self._next_refetch_at == due_at:  # Otherwise another request has started the refetch.
                self._start_refetch()
        if self._is_fetching():
            await asyncio.wait([self._start_fetch()])
        return list(self._keys.values())

    def throttle_address(self, address_key: str) -> None:
        """Record that `address_key` sent a token that no key verifies."""
        self._throttled_addresses[address_key] = True

    def build_unavailable_error(self) -> ServiceUnavailable:
        """Return the error for a request that needs keys that cannot be fetched."""
        message = "The token cannot be verified, because its issuer's keys cannot be fetched."
        return ServiceUnavailable(
            Reason.ISSUER_UNREACHABLE, message, retry_after=REFETCH_INTERVAL, log_fields={"error": self._last_error}
        )

    def _has_usable_keys(self) -> bool:
        return time.time() < self._fetched_at + OUTAGE_GRACE_PERIOD

    def _get_refresh_timeout(self) -> float | None:
        """Return how many seconds a request waits for a refresh, or None for no limit."""
        if not self._has_usable_keys():
            return None
        if self.is_failing:
            return 0  # Use the cached keys immediately.
        return JWKS_REFRESH_TIMEOUT

    def _should_wait_for_refetch(self, address_key: str | None) -> bool:
        if address_key is None or address_key in self._throttled_addresses:
            return False
        return self._next_refetch_at < math.inf and not self.is_failing and not self._is_fetching()

    def _start_refetch(self) -> None:
        self._next_refetch_at = time.time() + REFETCH_INTERVAL
        self._start_fetch()

    def _is_fetching(self) -> bool:
        return self._issuer in self._fetches

    def _start_fetch(self) -> asyncio.Task[None]:
        return self._fetches.start_task(self._issuer, self._update_keys)

    async def _update_keys(self) -> None:
        try:
            # The first `load_keys` imports PyJWT, which is slow enough to stall other requests.
            self._replace_keys(await asyncio.to_thread(load_keys, await self._download_jwks()))
        except (DiscoveryError, FetchError) as error:
            logger.error("Cannot get the keys of issuer %r: %s", self._issuer, error)
            self._last_error = str(error)
            self._url = self._configured_url  # Discover the URL again, in case it has changed.
            self._next_refresh_at = max(self._next_refresh_at, time.time() + REFETCH_INTERVAL)
        else:
            self._last_error = None
            self._fetched_at = time.time()
            self._next_refresh_at = self._fetched_at + JWKS_TTL
        self._extend_leases()

    def _extend_leases(self) -> None:
        for key in self._keys.values():
            key.lease.expires_at = min(self._next_refresh_at, self._fetched_at + OUTAGE_GRACE_PERIOD)

    async def _download_jwks(self) -> list[Any]:
        async with await self._http_client_factory() as http:
            self._url = self._url or (await discover_issuer(http, self._issuer)).jwks_uri
            return await fetch_jwks(http, self._url)

    def _replace_keys(self, published_keys: dict[bytes, SigningKey]) -> None:
        for removed_jwk in self._keys.keys() - published_keys.keys():
            self._keys[removed_jwk].lease.expires_at = 0
        # An unchanged key keeps its object, because cached tokens refer to its lease.
        self._keys = {jwk: self._keys.get(jwk, key) for jwk, key in published_keys.items()}


class KeySetCache:
    """The key sets of all issuers. A policy reload keeps it, so that a reload works while an issuer is down."""

    def __init__(self, http_client_factory: HTTPClientFactory) -> None:
        self._http_client_factory = http_client_factory
        # An entry lives only while a verifier uses it.
        self._key_sets = weakref.WeakValueDictionary[tuple[str, str | None], KeySet]()

    def get_key_set(self, issuer: str, jwks_url: str | None) -> KeySet:
        """Return the key set of `issuer` at `jwks_url`, or at the discovered URL if that is None."""
        return self._key_sets.setdefault((issuer, jwks_url), KeySet(issuer, jwks_url, self._http_client_factory))
