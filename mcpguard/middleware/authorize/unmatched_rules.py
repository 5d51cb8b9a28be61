"""A one-time warning about restricting rules that match no tool of the app."""

import logging

from ...authorization.coverage import PatternCoverage
from ...authorization.dispatch import DispatcherSet
from ...policy import Policy

logger = logging.getLogger("mcpguard")

MAX_LOGGED_PATTERNS = 20


class UnmatchedRuleLogger:
    """Compares the app's first `tools/list` result with the tool patterns of the restricting rules of `policy`."""

    def __init__(self, policy: Policy, dispatchers: DispatcherSet) -> None:
        rules = [(f"rules #{number}", rule) for number, rule in enumerate(policy.rules, 1) if rule.is_restricting]
        self._coverage = PatternCoverage(rules, "tools")
        self._dispatchers = dispatchers
        self._has_tools = False
        self.is_active = any(rule.tools for _, rule in rules)

    def add_tool(self, name: str) -> None:
        """Record that the app lists the tool `name`."""
        self._has_tools = True
        self._coverage.add_name(name)
        if self._dispatchers.may_hide_tools(name):
            self.is_active = False

    def log_unmatched_patterns(self) -> None:
        """Log the patterns that match no recorded tool. Call it after the last page of a list."""
        if not self.is_active or not self._has_tools:
            return
        self.is_active = False
        for location, pattern in self._coverage.get_unmatched_patterns()[:MAX_LOGGED_PATTERNS]:
            message = (
                "%s: the pattern %r matches no tool that the app listed. If it is misspelled, it restricts nothing."
            )
            logger.warning(message, location, pattern)
