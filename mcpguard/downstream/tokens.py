"""The access checks and the cache for downstream tokens."""

import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field

from cachetools import FIFOCache

from .._utils.single_flight import SingleFlight
from ..oauth.principal import Principal
from ..policy.base import format_suggestion
from ..policy.downstream import Downstream
from ..policy.patterns import Patterns
from ..tokens import VerifiedToken
from ..tokens.revocation import RevocationList
from ..wire.errors import ServiceUnavailable
from ..wire.requests import JSONRPCRequest
from .errors import DownstreamDenied, DownstreamError, DownstreamUnavailable

logger = logging.getLogger("mcpguard")

MAX_CACHE_SIZE = 32 * 2**20
MAX_PENDING_REQUESTS = 500
EXPIRY_MARGIN = 60
"""Seconds before its expiry at which a token is replaced. For a short-lived token, it is half of the lifetime."""

_ENTRY_OVERHEAD = 400


@dataclass(frozen=True, slots=True)
class IssuedToken:
    """A downstream access token, which may be reused until the Unix time `reusable_until`."""

    value: str = field(repr=False)
    reusable_until: float

    @classmethod
    def from_lifetime(cls, value: str, lifetime: float) -> IssuedToken:
        """Return a token that expires in `lifetime` seconds."""
        return cls(value, time.time() + lifetime - min(EXPIRY_MARGIN, lifetime / 2))


type Grant = Callable[[Principal, str], Awaitable[IssuedToken]]
"""Obtains a token for a principal and its incoming access token, or raises `DownstreamError`."""


class DownstreamTokens:
    """Return tokens for the APIs in `settings`, obtained through the grant with the same name in `grants`."""

    def __init__(
        self, settings: Mapping[str, Downstream], grants: Mapping[str, Grant], revocations: RevocationList
    ) -> None:
        self._allowed_tools = {name: api.tools and Patterns(api.tools) for name, api in settings.items()}
        self._grants = grants
        self._revocations = revocations
        self._requests = SingleFlight[tuple[str, bytes], IssuedToken]()
        self._cache = FIFOCache[tuple[str, bytes], IssuedToken](
            MAX_CACHE_SIZE, getsizeof=lambda token: len(token.value) + _ENTRY_OVERHEAD
        )

    async def get_token(
        self, name: str, token: VerifiedToken | None, raw_token: bytes, request: JSONRPCRequest | None
    ) -> str:
        """Return a token for the API `name`, for the principal that sent `request` with `token`.

        Raises:
            LookupError: The policy has no API `name`.
            DownstreamError: No token could be obtained.
        """
        if name not in self._allowed_tools:
            raise LookupError(f"The policy has no [downstream.{name}]. {format_suggestion(name, self._allowed_tools)}")
        try:
            if self._revocations.is_stale:
                await self._synchronize_revocations()
            token = self._authorize_request(name, token, request)
            key = name, token.digest
            try:
                issued = self._cache[key]
            except KeyError:
                pass
            else:
                if time.time() < issued.reusable_until:
                    return issued.value
            if len(self._requests) >= MAX_PENDING_REQUESTS and key not in self._requests:
                raise DownstreamUnavailable(f"Too many token requests for {name!r} are pending. Try again later.")
            principal = token.principal
            return (await self._requests.get_result(key, lambda: self._fetch_token(key, principal, raw_token))).value
        except DownstreamError as error:
            subject = token and token.principal.subject
            logger.warning("No downstream token was obtained. %s", error.format_for_log(subject=subject))
            raise

    def discard_token(self, name: str, token: VerifiedToken) -> None:
        """Remove the token for the API `name` and the incoming `token` from the cache."""
        self._cache.pop((name, token.digest), None)

    async def _synchronize_revocations(self) -> None:
        try:
            await self._revocations.synchronize()
        except ServiceUnavailable as error:
            raise DownstreamUnavailable(error.message) from None

    def _authorize_request(
        self, name: str, token: VerifiedToken | None, request: JSONRPCRequest | None
    ) -> VerifiedToken:
        if token is None:
            raise DownstreamDenied(f"Calling {name!r} requires a logged-in user.")
        if allowed_tools := self._allowed_tools[name]:
            tool = request.name if request and request.method == "tools/call" else None
            if tool is None or not allowed_tools.match(tool):
                message = f"The policy does not allow this request to call {name!r}."
                raise DownstreamDenied(message, f"the tool {tool!r} is not in downstream.{name}.tools")
        if self._revocations.find_error(token.principal):  # A tool can outlast the check of its request.
            raise DownstreamDenied(f"The user's access was revoked, so {name!r} cannot be called.")
        return token

    async def _fetch_token(self, key: tuple[str, bytes], principal: Principal, raw_token: bytes) -> IssuedToken:
        issued = self._cache[key] = await self._grants[key[0]](principal, raw_token.decode("latin-1"))
        return issued
