"""The `[[rules]]` entries: access rules. A rule that would restrict less than it appears to is rejected."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Literal

from ..wire.constants import EXEMPT_METHODS, INVOCATION_METHODS, KNOWN_METHODS, TargetType
from .base import PolicyError
from .conditions import Condition
from .field_types import Prose, Scope
from .patterns import Patterns, match_pattern
from .selectors import Selector

Unmatched = Literal["allow", "deny"]

_CONFLICTING_KEYS = {
    ("deny", "when"): "`deny` is unconditional. To deny conditionally, remove it and state in `when` what is allowed",
    ("deny", "scopes"): "`deny` applies regardless of scopes. To require them, remove it",
    ("deny", "anonymous"): "`deny` applies to every client. To require a token, remove both keys",
    ("deny", "confirm"): "a target with `deny` cannot be confirmed",
    ("deny", "visible"): "a target with `deny` is never listed",
    ("anonymous", "scopes"): "an anonymous client has no scopes. Remove `anonymous` or `scopes`",
    ("anonymous", "confirm"): "a confirmation is bound to a principal, so it needs a token. Remove `anonymous`",
}


class ConditionalSelector(Selector):
    """The base class of rules and roles. Each declares the field `when` with its own variables."""

    if TYPE_CHECKING:
        when: Condition | None

    @property
    def reads_claims(self) -> bool:
        return self.when is not None and "claims" in self.when.referenced_fields

    @property
    def reads_tool(self) -> bool:
        return self.when is not None and "tool" in self.when.referenced_fields


class Rule(ConditionalSelector):
    """A `[[rules]]` entry: the requirements for accessing the selected targets."""

    scopes: tuple[Scope, ...] = ()
    """The scopes that a token must have, all of which are required."""
    when: Annotated[Condition, Condition.create_parser("claims", "args", "name", "tool")] | None = None
    deny: bool = False
    anonymous: bool = False
    visible: bool = False
    """Whether the targets are listed even for a client that lacks a token or the required scopes."""
    confirm: Prose | None = None
    message: Prose | None = None
    """The error for a request that `deny` or `when` rejects. A tool call receives it as a tool error."""
    grants: bool = True
    """False makes the rule only restrict, so that its targets must be granted by a role or by another rule."""

    @property
    def is_granting(self) -> bool:
        return self.enforce and self.grants

    @property
    def is_restricting(self) -> bool:
        return bool(self.scopes or self.when or self.deny or self.confirm)

    @property
    def reads_arguments(self) -> bool:
        return self.when is not None and "args" in self.when.referenced_fields

    @property
    def reads_name(self) -> bool:
        return self.when is not None and "name" in self.when.referenced_fields

    @cached_property
    def enforced_rule(self) -> Rule:
        """This rule with `enforce = true`, for evaluating a dry run."""
        return self if self.enforce else self.replace(enforce=True)

    def validate_fields(self) -> None:
        super().validate_fields()
        if not self.get_selected_types():
            raise PolicyError("a rule requires at least one of tools, prompts, resources or methods")
        for (first_key, second_key), message in _CONFLICTING_KEYS.items():
            if getattr(self, first_key) and getattr(self, second_key):
                raise PolicyError(message, second_key)
        if "offline_access" in self.scopes:
            raise PolicyError("offline_access only requests a refresh token; do not require it", "scopes")
        if self.reads_arguments and (self.resources or self.methods):
            raise PolicyError('only tools and prompts have `args`. For every tool, write tools = ["*"]', "when")
        if self.reads_tool and self.get_selected_types() != ["tools"]:
            raise PolicyError('only tools have `tool`. For every tool, write tools = ["*"]', "when")
        if self.message and not (self.deny or self.when):
            raise PolicyError("a message explains a denial by `deny` or `when`, and this rule has neither", "message")
        if not self.grants and self.anonymous:
            raise PolicyError("`anonymous` grants access, so it conflicts with grants = false", "anonymous")
        if not self.grants and not (self.is_restricting or self.visible):
            raise PolicyError("this rule neither grants nor restricts anything", "grants")
        if not self.enforce and (self.confirm or self.anonymous):
            key = "confirm" if self.confirm else "anonymous"
            raise PolicyError("this has no effect in a dry run (enforce = false)", key)
        if self.confirm and not set(self.methods) <= set(INVOCATION_METHODS.values()):
            supported_methods = ", ".join(INVOCATION_METHODS.values())
            raise PolicyError(
                f"MCP can prompt the user only in {supported_methods}, got {list(self.methods)}", "confirm"
            )
        if self.anonymous and any(
            match_pattern(pattern, method) for pattern in self.methods for method in KNOWN_METHODS - EXEMPT_METHODS
        ):
            raise PolicyError("name the tools, prompts or resources that need no token, not their method", "anonymous")


def get_hidden_scopes(rules: Sequence[Rule]) -> list[str]:
    """Return the scopes without which `rules` omit a target from its list, so that no call would trigger a step-up."""
    visible_rules = [rule for rule in rules if rule.visible and rule.enforce]
    visible_patterns = {
        target_type: Patterns(pattern for rule in visible_rules for pattern in _get_listed_patterns(rule, target_type))
        for target_type in INVOCATION_METHODS
    }
    hiding_rules = (
        rule
        for rule in rules
        if rule.scopes and rule.enforce and not rule.visible
        for target_type, patterns in visible_patterns.items()
        if not all(map(patterns.match, _get_listed_patterns(rule, target_type)))
    )
    return sorted({scope for rule in hiding_rules for scope in rule.scopes})


def _get_listed_patterns(rule: Rule, target_type: TargetType) -> tuple[str, ...]:
    """Return the patterns of `rule` for `target_type`. A rule on the invocation method covers every target."""
    if any(match_pattern(pattern, INVOCATION_METHODS[target_type]) for pattern in rule.methods):
        return ("*",)
    return rule.get_patterns(target_type)


def validate_rules(rules: Sequence[Rule], unmatched: Unmatched | None, *, has_roles: bool) -> None:
    """Raise PolicyError if `rules` are inconsistent with `unmatched`, or if one of them is ineffective."""
    if rules and unmatched is None:
        raise PolicyError('rules require the key unmatched = "deny" or "allow", above the first table')
    if unmatched == "deny" and not rules and not has_roles:
        raise PolicyError(
            "with no rules, 'deny' has no effect: every valid token has full access. Add [[rules]]", "unmatched"
        )
    # In these cases, selecting a target has an effect by itself: it grants access, or requires a token.
    selection_has_effect = unmatched == "deny" or any(rule.anonymous for rule in rules)
    for number, rule in enumerate(rules, 1):
        if not (selection_has_effect or rule.is_restricting or rule.visible):
            message = 'this restricts nothing. To allow only what the rules name, set unmatched = "deny"'
            raise PolicyError(message, f"rules #{number}")
        only_restricts = rule.deny or not rule.grants or (unmatched == "allow" and not rule.anonymous)
        for pattern in rule.resources:
            if only_restricts and pattern.endswith("/"):
                message = f"{pattern!r} does not cover the directory's contents. Append `*`, or remove the trailing `/`"
                raise PolicyError(message, f"rules #{number}", "resources")
