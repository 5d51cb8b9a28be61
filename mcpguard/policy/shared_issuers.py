"""Issuers that serve every customer of a public service under one `iss` value."""

from .base import PolicyError

# Anyone can register with these services, and most let the customer choose a token's `aud`.
_TENANT_CLAIM_BY_URL: dict[str, str | None] = {
    "https://accounts.google.com": "sub",
    "https://token.actions.githubusercontent.com": "repository_owner_id",
    "https://gitlab.com": "namespace_id",
    "https://app.terraform.io": "terraform_organization_id",
    "https://oidc.codefresh.io": "account_id",
    "https://agent.buildkite.com": None,
    "https://api.pulumi.com": None,
    "https://api.pulumi.com/oidc": None,
    "https://issuer.enforce.dev": None,
    "https://oidc-configuration.audit-log.githubusercontent.com": None,
    "https://oidc.circleci.com": None,
    "https://oidc.vercel.com": None,
    "https://proidc.upbound.io": None,
    "https://sandboxes.cloud": None,
    "https://scalr.io": None,
    "https://studio.datachain.ai/api": None,
    "https://tokens.cloud.shisho.dev": None,
    "https://vstoken.actions.githubusercontent.com": None,
}
_URLS_WITH_RECLAIMABLE_NAMES = ("https://token.actions.githubusercontent.com", "https://gitlab.com")
_NON_IDENTIFYING_CLAIMS = ("iss", "aud")


def validate_shared_issuer(url: str, tenant_claim: str | None, *, restricts_clients: bool) -> None:
    """Raise PolicyError if `url` is a shared issuer and nothing limits its tokens to particular customers."""
    url = url.lower().removesuffix("/")
    if url not in _TENANT_CLAIM_BY_URL or restricts_clients:
        return
    suggested_claim = _TENANT_CLAIM_BY_URL[url]
    claim_hint = f'tenant_claim = "{suggested_claim}"' if suggested_claim else "tenant_claim to the account id's claim"
    fix = f"Set {claim_hint}, and list the accepted values in `tenants`"
    if tenant_claim is None or tenant_claim in _NON_IDENTIFYING_CLAIMS:
        raise PolicyError(f"anyone with an account at {url} could obtain a token for this server. {fix}", "tenants")
    if url in _URLS_WITH_RECLAIMABLE_NAMES and not tenant_claim.endswith("_id"):
        message = f"{tenant_claim!r} is not an immutable id, so another account could obtain the same value. {fix}"
        raise PolicyError(message, "tenant_claim")
