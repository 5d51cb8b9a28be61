"""Verification of opaque tokens by introspection (RFC 7662), throttled so that invalid ones cannot flood the issuer."""

import asyncio
import logging
import re
import time

from cachetools import TTLCache

from .._utils.circuit_breaker import CircuitBreaker
from .._utils.single_flight import SingleFlight
from .._utils.window_counter import FixedWindowCounter, Window
from ..oauth.client_address import get_address_key
from ..oauth.discovery import DiscoveryError
from ..oauth.http import FetchError, HTTPClientFactory
from ..policy.issuers import Introspection
from ..wire.errors import InvalidToken, Reason, RequestError, ServiceUnavailable
from .claims import Claims, build_mismatch_error
from .introspection_client import IdleClosingClient, IntrospectionClient
from .jwks import Lease
from .validator import ClaimsValidator, VerifiedToken

logger = logging.getLogger("mcpguard")

MAX_CONCURRENT_REQUESTS = 16
MAX_PENDING_REQUESTS = 1000
MAX_FAILURES_PER_SECOND = 100
"""Number of failed introspections per second after which tokens that were not verified before get 503."""
MAX_FAILURES_PER_ADDRESS = 20
"""The same limit for one client address."""
MAX_TRACKED_ADDRESSES = 1000
MAX_CACHED_REJECTIONS = 10_000
OUTAGE_COOLDOWN = 2
"""Seconds for which no request is sent to an issuer that did not respond."""

_FAILURE_WINDOW_DURATION = 1
_TOKEN_PATTERN = re.compile(r"[\x21-\x7e]+")
_ACCESS_TOKEN_TYPES = ("bearer", "dpop", "access_token")


class _FailureCounter:
    """Count failed introspections per second, in total and per client address."""

    def __init__(self) -> None:
        self._counter = FixedWindowCounter[str | None](MAX_TRACKED_ADDRESSES)

    def record_failure(self, address_key: str) -> None:
        self._get_total_window().count += 1
        self._get_address_window(address_key).count += 1

    def is_throttled(self, address_key: str) -> bool:
        return (
            self._get_total_window().count >= MAX_FAILURES_PER_SECOND
            or self._get_address_window(address_key).count >= MAX_FAILURES_PER_ADDRESS
        )

    def _get_total_window(self) -> Window:
        return self._counter.get_window(None, _FAILURE_WINDOW_DURATION)

    def _get_address_window(self, address_key: str) -> Window:
        return self._counter.get_window(address_key, _FAILURE_WINDOW_DURATION)


class Introspector:
    """Verify the opaque tokens of one issuer. Concurrent requests with one token share one introspection request."""

    def __init__(
        self, validator: ClaimsValidator, settings: Introspection, http_client_factory: HTTPClientFactory
    ) -> None:
        self._validator = validator
        self._cache_ttl = settings.remember
        self._client = IntrospectionClient(validator.issuer.url, settings)
        self._http = IdleClosingClient(http_client_factory)
        self._pending_requests = SingleFlight[bytes, VerifiedToken | RequestError]()
        self._semaphore = asyncio.Semaphore(MAX_CONCURRENT_REQUESTS)
        self._rejections = TTLCache[bytes, RequestError](MAX_CACHED_REJECTIONS, self._cache_ttl, time.time)
        self._failures = _FailureCounter()
        self._circuit_breaker = CircuitBreaker(OUTAGE_COOLDOWN, time.time)
        self._last_error: str | None = None

    async def verify_token(self, token: str, digest: bytes, client_address: str | None) -> VerifiedToken:
        """Introspect `token` and validate the response.

        Args:
            token: The opaque token.
            digest: The SHA-256 digest of `token`.
            client_address: The sender's address, or None to exempt a previously verified token from throttling.

        Raises:
            InvalidToken: The token is malformed or inactive, or its claims are invalid.
            Forbidden: The token has no scopes, and the issuer's settings require one.
            ServiceUnavailable: The issuer is unreachable, or the request is throttled.
        """
        if not _TOKEN_PATTERN.fullmatch(token):
            raise InvalidToken(Reason.MALFORMED_TOKEN, "The token must consist of visible ASCII characters.")
        if rejection := self._rejections.get(digest):
            raise _copy_error(rejection)
        address_key = None if client_address is None else get_address_key([client_address])
        if digest not in self._pending_requests and self._is_overloaded(address_key):
            raise _build_throttled_error()
        result = await self._pending_requests.get_result(
            digest, lambda: self._introspect_token(token, digest, address_key)
        )
        if isinstance(result, RequestError):
            raise _copy_error(result)
        return result

    def _is_overloaded(self, address_key: str | None) -> bool:
        if address_key is None:
            return False
        return len(self._pending_requests) >= MAX_PENDING_REQUESTS or self._failures.is_throttled(address_key)

    async def _introspect_token(
        self, token: str, digest: bytes, address_key: str | None
    ) -> VerifiedToken | RequestError:
        """Return the verified token or the error. An error is not raised, because all waiters would share it."""
        async with self._semaphore:
            if self._circuit_breaker.is_open:
                return self._build_unavailable_error()
            if address_key is not None and self._failures.is_throttled(address_key):
                return _build_throttled_error()
            lease = Lease(time.time() + self._cache_ttl)
            try:
                response = await self._client.introspect_token(await self._http.get_client(), token)
                return self._validate_response(response, digest, lease)
            except (DiscoveryError, FetchError) as error:
                self._record_issuer_error(error)
                result: RequestError = self._build_unavailable_error()
            except RequestError as error:
                result = self._rejections[digest] = _copy_error(error)
            self._failures.record_failure(address_key or "")
            return result

    def _record_issuer_error(self, error: DiscoveryError | FetchError) -> None:
        logger.error("Cannot introspect at issuer %r: %s", self._validator.issuer.url, error)
        self._last_error = str(error)
        # An error status may be specific to one token, so it must not block the introspection of others.
        if not isinstance(error, FetchError) or error.status is None:
            self._circuit_breaker.record_failure()

    def _validate_response(self, response: Claims, digest: bytes, lease: Lease) -> VerifiedToken:
        issuer = self._validator.issuer.url
        if not response.pop("active"):
            raise InvalidToken(Reason.INACTIVE_TOKEN, "The issuer reports that the token is not active.")
        if response.setdefault("iss", issuer) != issuer:
            message = "The iss member of the introspection response names a different issuer."
            raise build_mismatch_error(Reason.UNKNOWN_ISSUER, message, [issuer], response["iss"])
        token_type = response.get("token_type")
        if str(token_type).lower() == "dpop" and response.get("cnf") is None:
            message = "The token's type is DPoP, but the introspection response has no cnf member."
            raise InvalidToken(Reason.SENDER_BOUND_TOKEN, message)
        header_type = "at+jwt" if str(token_type).lower() in _ACCESS_TOKEN_TYPES else token_type
        return self._validator.validate_claims(response, header_type, digest, lease, is_opaque=True)

    def _build_unavailable_error(self) -> ServiceUnavailable:
        message = "The token cannot be verified, because its issuer is unreachable."
        return ServiceUnavailable(
            Reason.ISSUER_UNREACHABLE, message, retry_after=OUTAGE_COOLDOWN, log_fields={"error": self._last_error}
        )


def _build_throttled_error() -> ServiceUnavailable:
    message = "The token cannot be verified, because the server is receiving too many unknown tokens."
    return ServiceUnavailable(Reason.INTROSPECTION_BUSY, message, retry_after=1)


def _copy_error(error: RequestError) -> RequestError:
    """Return a new instance. A shared one would retain the frames, and so the tokens, of all requests that raise it."""
    return type(error)(error.reason, error.message, retry_after=error.retry_after, log_fields=error.log_fields)
