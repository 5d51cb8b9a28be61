"""The `mcpguard check` command: validate policies, contact their issuers, and detect tokens shared between servers."""

from .command import check

__all__ = ["check"]
