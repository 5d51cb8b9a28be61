"""Derive the issuer, scopes and token type to request from a server's challenge. This module does no I/O."""

from collections.abc import Iterable, Mapping, Sequence

import msgspec

from ..oauth.discovery import IssuerMetadata
from ..oauth.dpop_signer import ALGORITHM as DPOP_ALGORITHM
from ..oauth.errors import OAuthError
from ..oauth.resource_metadata import ResourceMetadata
from ..oauth.urls import canonicalize_resource
from ..oauth.www_authenticate import ParsedChallenges, parse_challenges
from .identity import UserIdentity

MAX_SCOPES = 200


class AuthChallenge(msgspec.Struct, frozen=True):
    """The combined parameters of the `Bearer` and `DPoP` challenges in a `WWW-Authenticate` header."""

    errors: frozenset[str] = frozenset()
    scopes: tuple[str, ...] = ()
    metadata_url: str | None = None
    accepts_dpop: bool = False

    @classmethod
    def from_headers(cls, headers: Mapping[str, str]) -> AuthChallenge:
        challenges = parse_challenges(headers.get("www-authenticate", ""))
        dpop = challenges.get("dpop")
        return cls(
            errors=frozenset(_get_parameter_values(challenges, "error")),
            scopes=merge_scopes(*map(str.split, _get_parameter_values(challenges, "scope"))),
            metadata_url=next(iter(_get_parameter_values(challenges, "resource_metadata")), None),
            accepts_dpop=dpop is not None and DPOP_ALGORITHM in dpop.get("algs", DPOP_ALGORITHM).split(),
        )


class AuthorizationParams(msgspec.Struct, frozen=True, kw_only=True):
    """The issuer, resource, scopes and token type of an authorization or token request."""

    metadata: IssuerMetadata
    resource: str
    scopes: tuple[str, ...]
    dpop: bool
    allow_private: bool = msgspec.field(name="private")
    """Whether the issuer's endpoints may have loopback or private addresses."""
    expected_user: UserIdentity | None = None
    """The user who must log in, if the login continues a session. None accepts any user."""
    is_explicit: bool = False
    """Whether `OAuth.login` started the login, which it does even if a session is stored."""

    def includes(self, other: AuthorizationParams) -> bool:
        """Return whether a request with `other` would obtain nothing beyond a request with these parameters."""
        return (
            self.metadata.issuer == other.metadata.issuer
            and self.resource == other.resource
            and set(other.scopes) <= set(self.scopes)
            and (self.dpop or not other.dpop)
        )


def is_same_issuer(first: str, second: str) -> bool:
    """Return whether two issuer URLs have the same metadata URLs, as they do if only a trailing slash differs.

    This must not be used for the `iss` parameter, whose comparison is exact (RFC 9207 §2.4).
    """
    return canonicalize_resource(first) == canonicalize_resource(second)


def select_issuer(resource: ResourceMetadata, required: str | None, preferred: Iterable[str]) -> str:
    """Return `required`, or else the first `preferred` issuer that `resource` lists, or else its first issuer.

    Raise `OAuthError` if `resource` does not list `required`, or lists no issuer.
    """
    listed = resource.authorization_servers
    candidates = [required] if required else [*preferred, *listed]
    for issuer in candidates:
        if any(is_same_issuer(issuer, listed_issuer) for listed_issuer in listed):
            return issuer
    expected = f"the issuer {required!r}" if required else "an issuer"
    message = f"The authorization_servers of {resource.resource!r} must include {expected}, got {list(listed)!r:.300}."
    raise OAuthError("wrong_issuer", message)


def select_scopes(
    resource: ResourceMetadata, challenge: AuthChallenge, configured: Sequence[str], previous: Sequence[str]
) -> tuple[str, ...]:
    """Return the scopes to request, following the scope selection strategy of the MCP specification.

    These are the `previous`, `configured` and challenged scopes or, if there are none, `scopes_supported`.
    """
    scopes = merge_scopes(previous, configured, challenge.scopes) or merge_scopes(resource.scopes_supported)
    if len(scopes) > MAX_SCOPES:
        message = f"{resource.resource!r} requires {len(scopes)} scopes, and the maximum is {MAX_SCOPES}."
        raise OAuthError("too_many_scopes", message)
    return scopes


def should_use_dpop(resource: ResourceMetadata, challenge: AuthChallenge, issuer: IssuerMetadata) -> bool:
    """Return whether the server requires DPoP, or both the server and the issuer support it.

    A server without DPoP support cannot accept a bound token.
    """
    server_has_support = challenge.accepts_dpop or DPOP_ALGORITHM in resource.dpop_signing_alg_values_supported
    issuer_has_support = DPOP_ALGORITHM in issuer.dpop_signing_alg_values_supported
    return resource.dpop_bound_access_tokens_required or (server_has_support and issuer_has_support)


def merge_scopes(*groups: Iterable[str]) -> tuple[str, ...]:
    """Return the scopes of all `groups` in order, without duplicates."""
    return tuple(dict.fromkeys(scope for group in groups for scope in group))


def _get_parameter_values(challenges: ParsedChallenges, name: str) -> list[str]:
    return [challenges[scheme][name] for scheme in ("bearer", "dpop") if name in challenges.get(scheme, ())]
