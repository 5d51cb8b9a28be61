"""The request parameters that depend on the issuer. This module does no I/O."""

from ..oauth.urls import split_url
from .authorization_params import AuthorizationParams, merge_scopes

OFFLINE_ACCESS_SCOPE = "offline_access"

_GOOGLE_HOST = "accounts.google.com"
_ENTRA_HOSTS = (
    "login.microsoftonline.com",
    "login.microsoftonline.us",
    "login.partner.microsoftonline.cn",
    "login.chinacloudapi.cn",
)


def get_login_scopes(params: AuthorizationParams) -> tuple[str, ...]:
    """Return the scopes of a login, including the one that requests a refresh token if the issuer lists it."""
    if _get_host(params) == _GOOGLE_HOST:
        return tuple(scope for scope in params.scopes if scope != OFFLINE_ACCESS_SCOPE)  # Google rejects it.
    # As the only requested scope, offline_access would replace the issuer's default scopes.
    is_offline = bool(params.scopes) and OFFLINE_ACCESS_SCOPE in params.metadata.scopes_supported
    return merge_scopes(params.scopes, [OFFLINE_ACCESS_SCOPE] if is_offline else [])


def get_authorization_parameters(
    params: AuthorizationParams, prompt: str | None, login_hint: str | None
) -> dict[str, str | None]:
    """Return the optional parameters of an authorization request. A value of None is omitted."""
    is_google = _get_host(params) == _GOOGLE_HOST
    is_offline = bool(params.scopes) and OFFLINE_ACCESS_SCOPE in params.metadata.scopes_supported
    prompts = prompt.split() if prompt else []
    # OpenID Connect Core §11 requires consent for a refresh token. At Entra, it would block every user who may not
    # consent, even after an administrator has.
    if (is_google or (is_offline and not _is_entra(params))) and "none" not in prompts:
        prompts.append("consent")
    return {
        "prompt": " ".join(dict.fromkeys(prompts)) or None,
        "login_hint": (params.expected_user and params.expected_user.login_name) or login_hint,
        "access_type": "offline" if is_google else None,
    }


def get_refresh_scope(params: AuthorizationParams) -> str | None:
    """Return the `scope` of a refresh request. Only Entra needs one: it selects the token's audience."""
    return " ".join(params.scopes) or None if _is_entra(params) else None


def _is_entra(params: AuthorizationParams) -> bool:
    host = _get_host(params)
    return host in _ENTRA_HOSTS or host.endswith(".ciamlogin.com")


def _get_host(params: AuthorizationParams) -> str:
    return split_url(params.metadata.issuer).hostname or ""
