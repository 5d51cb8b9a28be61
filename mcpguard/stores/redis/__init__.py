"""The Redis or Valkey store, which replicas on any machine can share."""

from .store import RedisStore

__all__ = ["RedisStore"]
