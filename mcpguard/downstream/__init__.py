"""Access tokens for other APIs, obtained on behalf of the current user."""

from .errors import DownstreamConsentRequired, DownstreamDenied, DownstreamError, DownstreamUnavailable

__all__ = ["DownstreamConsentRequired", "DownstreamDenied", "DownstreamError", "DownstreamUnavailable"]
