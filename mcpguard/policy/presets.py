"""Presets for identity providers, expressed as default values for the keys of `[[issuers]]`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

TENANT_PLACEHOLDER = "{tenantid}"
"""The placeholder for each of `tenants` in an issuer URL. Entra's metadata uses the same syntax."""


@dataclass(frozen=True)
class Preset:
    """The defaults and the URL and audience formats of one provider. The hints appear in error messages."""

    urls: Mapping[str, Mapping[str, Any]]
    """Maps a regular expression for each `iss` format to the settings specific to that format."""
    url_hint: str
    settings: Mapping[str, Any] = field(default_factory=dict)
    """In any setting, `{audience}` is the first of `audiences`, and other names are groups of the URL pattern."""
    audience: str | None = None
    """The regular expression for the first of `audiences`, if the provider does not put the resource's URL in `aud`."""
    audience_hint: str = ""


_GUID = "[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_ENTRA = "https://login.microsoftonline.com"
_ZITADEL = "urn:zitadel:iam:org"

COMMON_AUDIENCES = {
    r".+/realms/[^/]+": "account",  # Keycloak's account console.
    # Auth0 adds the first to each token with the `openid` scope. The second is in every pod's default token.
    r".+": r"https://[^/]+/userinfo|https://kubernetes\.default\.svc(?:\.[^/]+)?",
}
"""Maps an `iss` pattern to the pattern of an audience that such an issuer adds to tokens for every API."""

PRESETS = {
    "entra": Preset(
        urls={
            rf"https?://[^/]+/{_GUID}/v2\.0": {},
            rf"https://sts\.windows\.net/(?P<tenant>{_GUID})/": {
                "advertise": _ENTRA + "/{tenant}/v2.0",
                "jwks_url": _ENTRA + "/{tenant}/discovery/keys",
            },
            r"https://(?:login\.microsoftonline\.com/\{tenantid}/v2\.0|sts\.windows\.net/\{tenantid}/)": {
                "advertise": _ENTRA + "/organizations/v2.0",
            },
        },
        url_hint=f"{_ENTRA}/TENANT/v2.0 for v2 tokens, or https://sts.windows.net/TENANT/ for v1. TENANT is the "
        f"tenant's id in lower case, not a domain or 'common'; "
        f"for several, write {TENANT_PLACEHOLDER} and list `tenants`",
        audience=_GUID,
        audience_hint="the API's application (client) id, in lower case",
        settings={
            "scope_claims": ["scp"],
            "fallback_scope_claims": ["roles"],
            "role_claims": ["roles"],
            "client_claims": ["azp", "appid"],
            "access_token_marks": ["azp", "appid"],
            "scope_prefix": "api://{audience}/",
            # Any application of the tenant can get a token for any of its APIs, with no roles in it.
            "refuse_scopeless": True,
        },
    ),
    "auth0": Preset(
        urls={r"https?://[^/]+/": {}},
        url_hint="https://DOMAIN/, with the trailing slash",
        settings={
            "scope_claims": ["scope"],
            # These are all of the user's permissions, regardless of the client's grant, so they are not scopes.
            "role_claims": ["permissions"],
            "client_claims": ["client_id", "azp"],
            "tenant_claim": "org_id",
        },
    ),
    "okta": Preset(
        urls={r"https?://[^/]+/oauth2/[^/]+": {}},
        url_hint="https://DOMAIN/oauth2/SERVER. The org server's tokens are for Okta itself, not for APIs",
        settings={
            "scope_claims": ["scp", "scope"],
            "role_claims": ["groups"],
            "client_claims": ["cid", "client_id"],
            "access_token_marks": ["cid"],
            "immutable_id_claim": "uid",  # `sub` is the login, which an administrator can reassign.
        },
    ),
    "keycloak": Preset(
        urls={r"https?://.+/realms/[^/]+": {}},
        url_hint="https://HOST/realms/REALM, with no trailing slash",
        settings={
            "scope_claims": ["scope"],
            "role_claims": ["realm_access.roles"],
            "client_claims": ["azp", "client_id"],
            "access_token_marks": ["typ=Bearer", "typ=DPoP"],
        },
    ),
    "cognito": Preset(
        urls={r"https?://[^/]+/[a-z0-9-]+_\w+": {}},
        url_hint="https://cognito-idp.REGION.amazonaws.com/POOL_ID, not the domain of the login pages",
        settings={
            "scope_claims": ["scope"],
            "role_claims": ["cognito:groups"],
            "client_claims": ["client_id"],
            "access_token_marks": ["token_use=access"],
            "clients_as_audience": True,
        },
    ),
    "kubernetes": Preset(
        urls={r"https?://.+": {}},
        url_hint="the `issuer` in the output of: kubectl get --raw /.well-known/openid-configuration",
        settings={
            # A service account token has no scopes and no client. Every pod can request any audience.
            "access_token_marks": ["kubernetes.io"],
            "tenant_claim": "kubernetes.io.namespace",
        },
    ),
    "workos": Preset(
        urls={r"https?://(?!api\.workos\.com)[^/]+": {}},
        url_hint="the AuthKit domain, such as https://NAME.authkit.app, with no trailing slash",
        settings={"scope_claims": ["scope"], "client_claims": ["client_id"], "tenant_claim": "org_id"},
    ),
    "authentik": Preset(
        urls={r"https?://.+/application/o/[^/]+/": {}},
        url_hint="https://HOST/application/o/SLUG/, with the trailing slash (the issuer mode 'per provider')",
        audience=r"\S+",
        audience_hint="the provider's client id",
        settings={
            "scope_claims": ["scope"],
            "role_claims": ["groups"],
            "client_claims": ["azp"],
            # Its access token is its ID token, including the nonce, with `azp` and `uid` added.
            "access_token_marks": ["azp"],
        },
    ),
    "zitadel": Preset(
        urls={r"https?://[^/]+": {}},
        url_hint="the instance's domain, such as https://NAME.zitadel.cloud, with no trailing slash",
        audience=r"[\w-]+",
        audience_hint="the project's id",
        settings={
            # Its JWTs have no scopes, and any client can request any project's audience. Roles must be granted.
            "scope_claims": [_ZITADEL + ":project:{audience}:roles"],
            "role_claims": [_ZITADEL + ":project:{audience}:roles"],
            "refuse_scopeless": True,
            "client_claims": ["client_id", "azp"],
            "access_token_marks": ["jti"],
            "scope_prefix": _ZITADEL + ":project:role:",
            "extra_scopes": [_ZITADEL + ":project:id:{audience}:aud", _ZITADEL + ":projects:roles"],
        },
    ),
}
