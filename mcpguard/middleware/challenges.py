"""`WWW-Authenticate` challenges (RFC 6750 §3, RFC 9449 §7.1), and the schemes and scopes that they advertise."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ..policy import Policy
from ..tokens.dpop import InvalidProof
from ..tokens.jwks import ALGORITHMS
from ..wire.errors import InsufficientScope, InvalidToken, RequestError, Unauthenticated

BEARER, DPOP = "Bearer", "DPoP"

_UNQUOTABLE_CHARACTER = re.compile(r"[^\x20\x21\x23-\x5b\x5d-\x7e]")


def get_advertised_schemes(policy: Policy) -> tuple[str, ...]:
    """Return the authentication schemes that clients are told to use."""
    modes = {issuer.dpop for issuer in policy.issuers}
    if modes == {"required"} and policy.broker is None:
        return (DPOP,)
    return (BEARER,) if modes <= {"accepted"} else (BEARER, DPOP)


def get_advertised_scopes(policy: Policy, required_scopes: Iterable[str] = ()) -> list[str]:
    """Return `policy.advertised_scopes` and `required_scopes` in the format of the first issuer."""
    scopes = dict.fromkeys((*policy.scopes, *required_scopes, *policy.advertised_scopes))
    if policy.broker is not None or not policy.issuers:
        return list(scopes)
    return policy.issuers[0].expanded[0].get_scopes_to_request(scopes)


@dataclass(frozen=True, slots=True)
class ChallengeBuilder:
    """Build one challenge for each of `schemes`, pointing to the resource metadata at `metadata_url`."""

    policy: Policy
    metadata_url: str
    schemes: Sequence[str]

    def __call__(self, error: RequestError) -> list[bytes]:
        """Return the challenges for `error`, or an empty list if another token would not help."""
        if not isinstance(error, Unauthenticated | InsufficientScope):
            return []
        parameters = {}
        if error_code := _get_error_code(error):
            parameters["error"] = error_code
            parameters["error_description"] = error.message
        parameters["resource_metadata"] = self.metadata_url
        # The advertised scopes are included, because some clients request only the scopes in the challenge.
        if scopes := get_advertised_scopes(self.policy, error.required_scopes):
            parameters["scope"] = " ".join(scopes)
        return [_format_challenge(scheme, parameters) for scheme in self.schemes]


def _get_error_code(error: RequestError) -> str | None:
    if isinstance(error, InvalidToken):
        return "invalid_dpop_proof" if isinstance(error, InvalidProof) else "invalid_token"
    return "insufficient_scope" if isinstance(error, InsufficientScope) else None


def _format_challenge(scheme: str, parameters: dict[str, str]) -> bytes:
    if scheme == DPOP:
        parameters = parameters | {"algs": " ".join(sorted(ALGORITHMS))}
    quoted = (f'{name}="{_UNQUOTABLE_CHARACTER.sub("?", value)}"' for name, value in parameters.items())
    return f"{scheme} {', '.join(quoted)}".encode()
