"""OAuth, per-tool policy and a result cache for any MCP server, as ASGI middleware."""

lazy from .asgi.downstream import discard_downstream_token, get_downstream_token
lazy from .asgi.identity import current_principal
lazy from .downstream import DownstreamConsentRequired, DownstreamDenied, DownstreamError, DownstreamUnavailable
lazy from .guard import Guard
lazy from .handles import InvalidHandle, open_handle, seal_handle
lazy from .oauth.principal import Principal
lazy from .policy import Policy, PolicyError
lazy from .tokens import Verifier

__all__ = [
    "DownstreamConsentRequired",
    "DownstreamDenied",
    "DownstreamError",
    "DownstreamUnavailable",
    "Guard",
    "InvalidHandle",
    "Policy",
    "PolicyError",
    "Principal",
    "Verifier",
    "current_principal",
    "discard_downstream_token",
    "get_downstream_token",
    "open_handle",
    "seal_handle",
]
