"""Access token verification: JWTs, JWKS, introspection, DPoP and custom verifiers."""

from .custom import Verifier
from .validator import VerifiedToken
from .verifier import TokenVerifier

__all__ = ["TokenVerifier", "VerifiedToken", "Verifier"]
