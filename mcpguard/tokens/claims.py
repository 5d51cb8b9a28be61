"""Validation of the individual claims of a token whose origin is already verified.

Every function raises `InvalidToken` if a claim that it reads is invalid or has the wrong type.
"""

from collections.abc import Collection, Sequence
from typing import Any

from ..oauth.url_hints import describe_url_difference
from ..oauth.urls import canonicalize_resource
from ..wire.errors import InvalidToken, Reason

type Claims = dict[str, Any]

LEEWAY = 10
"""Maximum clock skew, in seconds, between the issuer and this server."""

_ACCESS_TOKEN_MEDIA_TYPES = ("at+jwt", "application/at+jwt")
_GENERIC_MEDIA_TYPES = ("jwt", "application/jwt", "jose")
_ACCESS_TOKEN_USES = ("access", "access_token", "bearer", "dpop")
_OTHER_TOKEN_USES = ("id", "id_token", "refresh", "refresh_token", "offline", "logout")
_ID_TOKEN_CLAIMS = frozenset({"nonce", "at_hash", "c_hash", "s_hash", "events"})
_USER_LOGIN_CLAIMS = ("sid", "auth_time", "username")
_KEYCLOAK_CNF_MEMBERS = frozenset({"kc-jkt-type"})


def validate_expiry(claims: Claims, now: float) -> float:
    """Return the `exp` claim, which is required and must be less than `LEEWAY` seconds before `now`."""
    expiry = _get_timestamp_claim(claims, "exp")
    if expiry is None:
        raise InvalidToken(Reason.MISSING_CLAIM, "The token has no exp claim.")
    if expiry + LEEWAY <= now:
        log_fields = {"expiry": expiry, "now": int(now)}
        raise InvalidToken(Reason.TOKEN_EXPIRED, "The token has expired.", log_fields=log_fields)
    return expiry


def validate_not_before(claims: Claims, now: float) -> None:
    """Require that `nbf` and `iat`, if present, are at most `LEEWAY` seconds after `now`."""
    not_before = max(_get_timestamp_claim(claims, "nbf") or 0, _get_timestamp_claim(claims, "iat") or 0)
    if not_before - LEEWAY > now:
        message = "The token's nbf or iat claim is in the future."
        raise InvalidToken(Reason.TOKEN_NOT_YET_VALID, message, log_fields={"not_before": not_before, "now": int(now)})


def validate_audience(claims: Claims, audiences: Collection[str]) -> str:
    """Return the first value of `aud` whose canonical form is in `audiences`."""
    received = claims.get("aud")
    for audience in received if isinstance(received, list) else [received]:
        if isinstance(audience, str) and canonicalize_resource(audience) in audiences:
            return audience
    message = "The token's aud claim does not name this server."
    raise build_mismatch_error(Reason.WRONG_AUDIENCE, message, sorted(audiences), received)


def build_mismatch_error(reason: Reason, message: str, expected: Sequence[str], received: object) -> InvalidToken:
    """Return an error that logs `expected` and `received`, with a hint if the URLs differ only slightly."""
    log_fields = {"expected": expected, "received": received}
    if hint := describe_url_difference(expected, received):
        log_fields["hint"] = hint
    return InvalidToken(reason, message, log_fields=log_fields)


def validate_client(client: str | None, allowed_clients: Collection[str]) -> None:
    """Require that `client` is in `allowed_clients`, unless that is empty."""
    if not _is_allowed(client, allowed_clients):
        log_fields = {"expected": allowed_clients, "received": client}
        raise InvalidToken(Reason.UNKNOWN_CLIENT, "The token's client is not allowed.", log_fields=log_fields)


def validate_tenant(tenant: object, allowed_tenants: Collection[str]) -> None:
    """Require that `tenant` is in `allowed_tenants`, unless that is empty."""
    if not _is_allowed(tenant, allowed_tenants):
        log_fields = {"expected": allowed_tenants, "received": tenant}
        raise InvalidToken(Reason.UNKNOWN_TENANT, "The token's tenant is not allowed.", log_fields=log_fields)


def validate_token_type(
    claims: Claims, header_type: object, marker_claims: Sequence[str], *, may_be_id_token: bool
) -> None:
    """Reject ID, refresh and logout tokens.

    Few issuers set `typ` as RFC 9068 requires, so this uses every available indicator, the most reliable first.

    Args:
        claims: The token's claims.
        header_type: The `typ` parameter of the token's header.
        marker_claims: Claims, as `name` or `name=value`, that only the issuer's access tokens have.
        may_be_id_token: True if the token has no scopes and its audience may be the client id.
    """
    media_type = str(header_type or "jwt").lower()
    declared_use = str(claims.get("token_use") or claims.get("typ") or "").lower()
    if media_type not in _ACCESS_TOKEN_MEDIA_TYPES + _GENERIC_MEDIA_TYPES or declared_use in _OTHER_TOKEN_USES:
        raise _build_token_type_error(declared_use or media_type)
    if media_type in _ACCESS_TOKEN_MEDIA_TYPES or any(_has_marker_claim(claims, marker) for marker in marker_claims):
        return
    if marker_claims:
        raise _build_token_type_error(f"none of {', '.join(marker_claims)}")
    if declared_use in _ACCESS_TOKEN_USES:
        return
    if id_token_claims := _ID_TOKEN_CLAIMS & claims.keys():
        raise _build_token_type_error(min(id_token_claims))
    if may_be_id_token:
        raise _build_token_type_error("no scopes, and an audience that may be the client id")


def get_bound_key(claims: Claims) -> str | None:
    """Return the thumbprint of the token's DPoP key (RFC 9449 §6), or None for a bearer token."""
    match claims.get("cnf"):
        case None:
            return None
        case {"jkt": str(thumbprint), **other_members} if thumbprint and other_members.keys() <= _KEYCLOAK_CNF_MEMBERS:
            return thumbprint
    raise InvalidToken(Reason.SENDER_BOUND_TOKEN, "The token's cnf claim has an unsupported confirmation method.")


def get_claim(claims: Claims, path: str) -> Any:
    """Return the claim named `path`, or else the nested value at that dotted path, such as `realm_access.roles`."""
    if path in claims or "." not in path:
        return claims.get(path)
    # The name of an object may itself contain dots, as `kubernetes.io` does.
    for index, character in enumerate(path):
        if character == "." and isinstance(parent := claims.get(path[:index]), dict):
            return get_claim(parent, path[index + 1 :])
    return None


def get_string_list_claim(claims: Claims, paths: Sequence[str], *, space_delimited: bool = True) -> list[str]:
    """Return the scopes or roles at all of `paths`.

    A claim may be an array of strings, an object of objects (its keys are used), or a string, which is split if
    `space_delimited` is true.
    """
    names: list[str] = []
    for path in paths:
        value = get_claim(claims, path) or []
        if isinstance(value, str):
            names += filter(None, value.split(" ")) if space_delimited else [value]
        elif isinstance(value, list) and all(isinstance(name, str) for name in value):
            names += value
        elif isinstance(value, dict) and all(isinstance(grant, dict) for grant in value.values()):
            names += list(value)
        else:
            raise _build_malformed_claim_error(path, "a string or an array of strings")
    return names


def get_subject(claims: Claims, paths: Sequence[str], client: str | None) -> str:
    """Return the first claim at one of `paths`, or `client` for a token without a user (RFC 9068 §2.2)."""
    for path in paths:
        # Some issuers send a numeric user id in a claim other than `sub`.
        if path != "sub" and type(user_id := get_claim(claims, path)) is int:
            return str(user_id)
        if subject := get_first_string_claim(claims, (path,)):
            return subject
    # If a user logged in, the client id would merge all of the client's users into one principal.
    has_user = claims.get("sub") not in (None, "", client) or not claims.keys().isdisjoint(_USER_LOGIN_CLAIMS)
    if client is not None and not has_user:
        return client
    log_fields = {"received": sorted(claims), "hint": "set the issuer's subject_claims to a claim that names the user"}
    raise InvalidToken(Reason.MISSING_CLAIM, f"The token has no {' or '.join(paths)} claim.", log_fields=log_fields)


def get_first_string_claim(claims: Claims, paths: Sequence[str]) -> str | None:
    """Return the first non-empty string at one of `paths`, or None."""
    for path in paths:
        value = get_claim(claims, path)
        if isinstance(value, str) and value:
            return value
        if value not in (None, ""):
            raise _build_malformed_claim_error(path, "a string")
    return None


def _is_allowed(value: object, allowlist: Collection[str]) -> bool:
    return not allowlist or (isinstance(value, str) and value in allowlist)


def _has_marker_claim(claims: Claims, marker: str) -> bool:
    name, separator, value = marker.partition("=")
    return claims.get(name) == value if separator else bool(claims.get(name))


def _get_timestamp_claim(claims: Claims, name: str) -> float | None:
    value: float | None = claims.get(name)
    if value is not None and not (type(value) in (int, float) and abs(value) < 2**53):
        raise _build_malformed_claim_error(name, "a number of seconds")
    return value


def _build_token_type_error(indicator: str) -> InvalidToken:
    message = "The token is not an access token; it may be an ID token or a refresh token."
    return InvalidToken(Reason.NOT_AN_ACCESS_TOKEN, message, log_fields={"indicator": indicator})


def _build_malformed_claim_error(name: str, expected_type: str) -> InvalidToken:
    return InvalidToken(Reason.MALFORMED_TOKEN, f"The token's {name} claim must be {expected_type}.")
