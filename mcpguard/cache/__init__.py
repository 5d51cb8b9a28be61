"""Cache keys, directives and request collapsing, shared by the server middleware and the client transport."""

from .directives import NotCachedReason
from .forwarding import ForwardedRequest
from .headers import HeaderSelector
from .keys import CacheLookup, Partition
from .result_cache import CacheFill, ResultCache

__all__ = [
    "CacheFill",
    "CacheLookup",
    "ForwardedRequest",
    "HeaderSelector",
    "NotCachedReason",
    "Partition",
    "ResultCache",
]
