"""The `mcpguard doctor` command: connect to a running server as a client would, and report what prevents that."""

from .command import doctor

__all__ = ["doctor"]
