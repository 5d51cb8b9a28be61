"""Confirmation of calls by the user, through elicitation."""

from .middleware import Confirm

__all__ = ["Confirm"]
