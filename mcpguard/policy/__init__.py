"""The policy's file format and validation. Requests are evaluated against it in `authorization` and `ratelimit`."""

from .base import PolicyError
from .broker import BrokerSettings
from .cache import CacheSettings
from .issuers import Issuer
from .limits import Limit
from .policy import Policy
from .rules import Rule

__all__ = ["BrokerSettings", "CacheSettings", "Issuer", "Limit", "Policy", "PolicyError", "Rule"]
