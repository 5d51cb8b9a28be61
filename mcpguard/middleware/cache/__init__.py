"""The server-side result cache, and the subscription that keeps it current."""

from .invalidation_listener import InvalidationListener
from .middleware import Cache

__all__ = ["Cache", "InvalidationListener"]
