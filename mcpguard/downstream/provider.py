"""Using the token that the broker holds for the user at its identity provider."""

import time
from collections.abc import Awaitable, Callable
from typing import Protocol

from ..oauth.errors import OAuthError
from ..oauth.principal import Principal
from .errors import DownstreamConsentRequired, DownstreamDenied, DownstreamUnavailable
from .tokens import EXPIRY_MARGIN, IssuedToken

MAX_REUSE_DURATION = 60
"""Seconds for which a token is reused. A refresh by another process may replace it before it expires."""


class ProviderToken(Protocol):
    """The provider's access token, and the Unix time at which it expires."""

    @property
    def access_token(self) -> str: ...

    @property
    def expires_at(self) -> float | None: ...


type GetProviderToken = Callable[[Principal], Awaitable[ProviderToken]]


class ProviderGrant:
    """The grant for the API `name`. `get_provider_token` is the broker's method, which refreshes the token when due."""

    def __init__(self, name: str, get_provider_token: GetProviderToken) -> None:
        self._name = name
        self._get_provider_token = get_provider_token

    async def __call__(self, principal: Principal, incoming_token: str) -> IssuedToken:
        try:
            token = await self._get_provider_token(principal)
        except OAuthError as error:
            if error.reason == "login_required":
                message = f"The login for {self._name!r} has ended at the identity provider. Log in again."
                raise DownstreamConsentRequired(message, str(error)) from None
            if error.reason == "no_provider_token":
                message = f"This kind of login cannot be used to call {self._name!r}."
                raise DownstreamDenied(message, str(error)) from None
            message = f"The token for {self._name!r} cannot be obtained at present. Try again later."
            raise DownstreamUnavailable(message, str(error)) from None
        reusable_until = time.time() + MAX_REUSE_DURATION
        if token.expires_at is not None:
            reusable_until = min(reusable_until, token.expires_at - EXPIRY_MARGIN)
        return IssuedToken(token.access_token, reusable_until)
