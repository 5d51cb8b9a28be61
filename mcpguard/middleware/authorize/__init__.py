"""Enforcement of the policy's rules on requests and responses."""

lazy from .middleware import Authorize

__all__ = ["Authorize"]
