"""The client-side cache: an httpx2 transport on the same cache core as the server's."""

from .transport import CachingTransport

__all__ = ["CachingTransport"]
