"""Which principals share `public` results: those whose tokens differ only in claims that identify or date them."""

from typing import Any

from ..oauth.principal import Principal
from .keys import compute_digest

_IDENTIFYING_CLAIMS = {
    "User": "sub email family_name given_name login middle_name name nickname oid onprem_sid picture "
    "preferred_username profile puid uid unique_name upn user_id username cognito:username",
    # With dynamic registration, every user has a client ID of their own.
    "Client": "appid azp cid client_id client_name",
    "Token": "aio at_hash c_hash cnf event_id ipaddr jti login_hint nonce origin_jti rh s_hash session_state sid uti "
    "xms_ftd xms_st",
    "Time": "auth_time exp iat nbf updated_at",
    # `Principal.scopes` has these as a set.
    "Scopes": "scope scp",
}
_IGNORED_CLAIMS = frozenset(" ".join(_IDENTIFYING_CLAIMS.values()).split())


def compute_public_partition(principal: Principal) -> bytes:
    """Return a digest of all that an app could use to authorize `principal`, other than who the user is.

    The app's own checks do not run on a hit, so roles, groups, tenants and unknown claims all separate results.
    """
    claims = {name: _sort_strings(value) for name, value in principal.claims.items() if name not in _IGNORED_CLAIMS}
    return compute_digest(principal.issuer, sorted(principal.scopes), claims)


def _sort_strings(value: Any) -> Any:
    """Sort lists of names, because issuers list a user's roles and groups in any order."""
    if isinstance(value, dict):
        return {name: _sort_strings(member) for name, member in value.items()}
    return sorted(value) if isinstance(value, list) and all(isinstance(item, str) for item in value) else value
