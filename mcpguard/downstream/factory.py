"""Creating the grants that a policy's `[downstream]` tables describe."""

from ..oauth.http import HTTPClientFactory
from ..policy import Policy, PolicyError
from ..policy.base import locate_errors
from ..tokens.revocation import RevocationList
from .provider import GetProviderToken, ProviderGrant
from .tokens import DownstreamTokens, Grant
lazy from .exchange import ExchangeGrant  # It imports Authlib, which is slow to import.


def create_downstream_tokens(
    policy: Policy,
    http_client_factory: HTTPClientFactory,
    revocations: RevocationList,
    get_provider_token: GetProviderToken | None = None,
) -> DownstreamTokens | None:
    """Return the token source for `policy`, or None if it has no downstream API.

    Raises:
        PolicyError: A client secret is not set, or a grant needs `get_provider_token` and it is None.
    """
    grants: dict[str, Grant] = {}
    for name, settings in policy.downstream.items():
        with locate_errors(f"downstream.{name}"):
            if settings.grant != "provider":
                grants[name] = ExchangeGrant(name, settings, policy.issuers, http_client_factory)
            elif get_provider_token is None:
                raise PolicyError("'provider' needs the broker, which only Guard runs", "grant")
            else:
                grants[name] = ProviderGrant(name, get_provider_token)
    return DownstreamTokens(policy.downstream, grants, revocations) if grants else None
