"""The individual ASGI middleware classes. `Guard` combines the ones that a policy needs."""

from .authenticate.middleware import Authenticate
from .bind import Bind
from .cache.middleware import Cache
from .metadata import Metadata
from .origin import Origin
from .protocol import Protocol
lazy from .authorize import Authorize
lazy from .confirm import Confirm
lazy from .observability import Audit
lazy from .ratelimit import RateLimit

__all__ = [
    "Audit",
    "Authenticate",
    "Authorize",
    "Bind",
    "Cache",
    "Confirm",
    "Metadata",
    "Origin",
    "Protocol",
    "RateLimit",
]
