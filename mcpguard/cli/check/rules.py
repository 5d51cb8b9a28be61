"""Checks of a policy's rules and roles: against each other, and against the lists of a running server."""

import difflib
import itertools
from collections.abc import Iterator, Sequence

import msgspec

from ...authorization import RuleSet
from ...authorization.coverage import PatternCoverage
from ...oauth.principal import Principal
from ...policy import Policy, Rule
from ...policy.patterns import match_pattern
from ...policy.selectors import TARGET_TYPES, Selector
from ...wire.constants import INVOCATION_METHODS
from ...wire.errors import Reason, RequestError
from ..inventory import ServerInventory
from ..report import DiagnosticReport

# For reachability, a condition that depends on the principal or on the call is assumed to be satisfiable.
_VARYING_VARIABLES = frozenset({"claims", "args"})


def check_rule_overlaps(policy: Policy, report: DiagnosticReport) -> None:
    """Report rules that are written as if they added up, and rules that grant everyone what a role grants to some."""
    rules = [(number, rule) for number, rule in enumerate(policy.rules, 1) if rule.enforce]
    claim_rules = [(number, rule) for number, rule in rules if _get_tested_claims(rule)]
    for index, (number, rule) in enumerate(claim_rules):
        for other_number, other_rule in claim_rules[:index]:
            shared_claims = _get_tested_claims(rule) & _get_tested_claims(other_rule)
            if shared_claims and rule.when != other_rule.when and (pattern := _find_overlap(rule, other_rule)):
                message = (
                    f"rules #{other_number} and #{number} both test claims.{min(shared_claims)} for {pattern!r}, "
                    "so only a user who satisfies both conditions has access."
                )
                fix = "If either condition should be enough, use [[roles]], which add up."
                report.add_warning("overlapping_conditions", message, fix)
                break
    for number, rule in rules:
        if rule.is_granting and rule.is_restricting and not (rule.deny or rule.scopes or rule.reads_claims):
            for role in policy.roles:
                if role.reads_claims and (pattern := _find_overlap(rule, role)):
                    message = f"rules #{number} grants {pattern!r} to every user, even without the role {role.name!r}."
                    report.add_warning("rule_bypasses_role", message, "To only restrict it, add `grants = false`.")
                    break


def check_against_inventory(policy: Policy, inventory: ServerInventory, report: DiagnosticReport) -> None:
    """Report the patterns of `policy` that match nothing in `inventory`, and the tools that nobody can call."""
    counts = f"tools: {len(inventory.tools)}, prompts: {len(inventory.prompts)}, resources: {len(inventory.resources)}"
    report.add_ok("upstream", f"The server sent its lists ({counts}, templates: {len(inventory.templates)}).")
    rule_set = RuleSet(policy)
    hides_tools = any(map(rule_set.dispatchers.may_hide_tools, inventory.tools))
    if hides_tools:
        message = "The server has a search tool and may not list all of its tools, so tool patterns are not checked."
        report.add_note("unlisted_tools", message, "To check them, run the server without its search transform.")
    for target_type, names in zip(
        INVOCATION_METHODS, (inventory.tools, inventory.prompts, inventory.resources), strict=True
    ):
        if target_type == "tools" and hides_tools:
            continue
        templates = inventory.templates if target_type == "resources" else []
        coverage = PatternCoverage(_iter_selectors(policy), target_type)
        for name in names:
            coverage.add_name(name)
        for template in templates:
            coverage.add_name(template, is_template=True)
        for location, pattern in coverage.get_unmatched_patterns():
            if pattern != "*":
                message = f"{location}: {pattern!r} matches none of the server's {target_type}."
                report.add_warning("unmatched_pattern", message, _suggest_name(pattern, [*names, *templates]))
    _check_reachability(policy, rule_set, inventory, report)


def _check_reachability(
    policy: Policy, rule_set: RuleSet, inventory: ServerInventory, report: DiagnosticReport
) -> None:
    principal = Principal(issuer="", subject="", scopes={scope for rule in policy.rules for scope in rule.scopes})
    for name, tool in inventory.tools.items():
        try:
            requirements = rule_set.get_target_requirements("tools", name)
            error = requirements.find_error(principal, None, _VARYING_VARIABLES, msgspec.json.encode(tool))
        except RequestError as name_error:
            error = name_error
        if error is None:
            continue
        if rule_numbers := error.log_fields.get("rules"):
            message = f"Nobody can call the tool {name!r}, because of rules {rule_numbers}."
            report.add_note("denied_tool", message, "If that is not intended, narrow the rule.")
        else:
            cause = "no rule or role grants it" if error.reason is not Reason.NAME_TOO_LONG else "its name is too long"
            fix = "Name it in a rule or a role. If it should stay unreachable, name it in a rule with `deny = true`."
            report.add_warning("unreachable_tool", f"Nobody can call the tool {name!r}: {cause}.", fix)


def _iter_selectors(policy: Policy) -> Iterator[tuple[str, Selector]]:
    for section, entries in ("rules", policy.rules), ("roles", policy.roles), ("limits", policy.limits):
        for number, entry in enumerate(entries, 1):
            yield f"{section} #{number}", entry


def _suggest_name(pattern: str, names: Sequence[str]) -> str:
    closest = difflib.get_close_matches(pattern, names, n=1, cutoff=0.5)
    return f"Did you mean {closest[0]!r}?" if closest else "Correct the pattern, or remove it."


def _get_tested_claims(rule: Rule) -> frozenset[str]:
    """Return the claims that the condition of `rule` reads, if it reads nothing else."""
    fields = rule.when.referenced_fields if rule.when else {}
    return (fields["claims"] if list(fields) == ["claims"] else None) or frozenset()


def _find_overlap(first: Selector, second: Selector) -> str | None:
    """Return a pattern of one selector that a pattern of the other covers entirely, or None."""
    for target_type in TARGET_TYPES:
        for pair in itertools.product(first.get_patterns(target_type), second.get_patterns(target_type)):
            for outer_pattern, inner_pattern in pair, pair[::-1]:
                if match_pattern(outer_pattern, inner_pattern):
                    return inner_pattern
    return None
