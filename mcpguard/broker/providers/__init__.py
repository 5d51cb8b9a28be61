"""The identity providers at which users log in: OpenID Connect providers, GitHub and the development issuer."""

from ...oauth.http import HTTPClientFactory
from ...policy.broker import ENTRA_CLOUDS, GITHUB, GOOGLE, BrokerSettings
from .base import (
    ACCOUNT_PROMPTS,
    USER_SPECIFIC_ERRORS,
    AccountPrompt,
    IdentityProvider,
    LoginOptions,
    OAuthProvider,
    OfflineAccessDenied,
    UpstreamSession,
    UpstreamSessionEnded,
)
from .development import DevelopmentProvider
from .github import GitHubProvider
from .openid import EntraProvider, GoogleProvider, OpenIDProvider

__all__ = [
    "ACCOUNT_PROMPTS",
    "USER_SPECIFIC_ERRORS",
    "AccountPrompt",
    "IdentityProvider",
    "LoginOptions",
    "OfflineAccessDenied",
    "UpstreamSession",
    "UpstreamSessionEnded",
    "create_provider",
]


def create_provider(
    settings: BrokerSettings, base_url: str, http_client_factory: HTTPClientFactory
) -> IdentityProvider:
    """Return the provider that `settings.upstream` names. `base_url` is the URL prefix of the broker's endpoints."""
    if settings.is_development:
        return DevelopmentProvider(base_url)
    return _get_provider_class(settings.upstream)(settings, f"{base_url}/callback", http_client_factory)


def _get_provider_class(upstream: str) -> type[OAuthProvider]:
    if upstream == GITHUB:
        return GitHubProvider
    if upstream == GOOGLE:
        return GoogleProvider
    if upstream.startswith(ENTRA_CLOUDS):
        return EntraProvider
    return OpenIDProvider
