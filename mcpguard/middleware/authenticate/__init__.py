"""Authentication of requests with bearer and DPoP tokens."""

from .middleware import Authenticate, VerifyCredentials
from .stream_authorizer import StreamAuthorizer

__all__ = ["Authenticate", "StreamAuthorizer", "VerifyCredentials"]
