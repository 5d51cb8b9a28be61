"""Binding of session IDs, task IDs and request state to their principal."""

from .middleware import Bind

__all__ = ["Bind"]
