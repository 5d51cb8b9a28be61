"""The `mcpguard init` command: write a policy for a running server."""

from .command import init

__all__ = ["init"]
