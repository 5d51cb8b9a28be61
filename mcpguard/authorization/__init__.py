"""Rule evaluation and argument validation. Nothing here does I/O."""

lazy from .rule_set import RuleSet

__all__ = ["RuleSet"]
