"""The combined requirements of the rules that match a request. Every access decision is made here."""

import copy
from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import dataclass, field
from typing import Any

import msgspec

from .._utils.offload import call_once
from ..oauth.principal import Principal
from ..policy.conditions import Condition
from ..policy.roles import Role
from ..policy.rules import Rule
from ..wire.errors import (
    INVALID_PARAMS,
    BadRequest,
    Forbidden,
    InsufficientScope,
    MissingToken,
    Reason,
    RequestError,
    ToolError,
    Unauthenticated,
)
from ..wire.requests import JSONRPCRequest
from .targets import get_arguments

_DENIAL_MESSAGE = "The policy does not allow this."

type ConditionEvaluator = Callable[[Condition, bytes, str, bytes | None, None], str | None]
"""A rule set's memoized `evaluate_condition`, for a condition that does not read `args`."""


def evaluate_condition(
    condition: Condition, claims_json: bytes, name: str, tool_json: bytes | None, arguments: dict[str, Any] | None
) -> str | None:
    """Return None if the condition of a rule or a role is satisfied, and otherwise the failure reason."""
    if tool_json is None and "tool" in condition.referenced_fields:
        return "found no definition of the tool"
    claims = msgspec.json.decode(claims_json) if "claims" in condition.referenced_fields else None
    tool = tool_json and msgspec.json.decode(tool_json)
    return condition.get_failure_reason({"claims": claims, "args": arguments, "name": name, "tool": tool})


def _evaluate_argument_condition(
    condition: Condition, claims_json: bytes, name: str, tool_json: bytes | None, arguments: dict[str, Any]
) -> tuple[str | None, bool]:
    """Return the failure reason, and whether the condition is satisfied but `arguments` has an ambiguous key."""
    failure_reason = evaluate_condition(condition, claims_json, name, tool_json, arguments)
    return failure_reason, failure_reason is None and condition.has_lookalike_key(arguments)


@dataclass(frozen=True, slots=True)
class RoleMatch:
    """A role that grants a target."""

    role: Role
    evaluate_memoized: ConditionEvaluator = field(compare=False, repr=False)

    def is_held(self, principal: Principal, unknown_variables: Set[str], tool_json: bytes | None) -> bool:
        """Return whether `principal` holds the role. A condition that reads `unknown_variables` counts as satisfied."""
        condition = self.role.when
        if condition is None or not unknown_variables.isdisjoint(condition.referenced_fields):
            return True
        tool_json = tool_json if self.role.reads_tool else None
        return self.evaluate_memoized(condition, principal.claims_json, "", tool_json, None) is None


@dataclass(frozen=True, slots=True)
class RuleMatch:
    """A rule that applies to a target."""

    number: int
    """The rule's 1-based index in the policy."""
    rule: Rule
    name: str
    """The name or URI of the target if the rule's condition reads `name`, and otherwise empty."""
    evaluate_memoized: ConditionEvaluator = field(compare=False, repr=False)


class Requirements:
    """What a principal must satisfy to access a target. Every enforced match applies.

    Args:
        matches: The matching rules, including dry-run rules.
        is_granted: Whether a rule, a role, an exemption or `unmatched = "allow"` grants access to the target.
        is_granted_anonymously: Whether that grant also covers requests without a token.
        role_alternatives: For each target that only roles grant, those roles. The principal must hold one of each.
        is_visible: Whether the target is listed for a client that lacks only a token or scopes.
        is_confirmable: Whether the rules' confirmation prompts apply. They do not apply to indirect access.
    """

    def __init__(
        self,
        matches: Iterable[RuleMatch],
        *,
        is_granted: bool,
        is_granted_anonymously: bool,
        role_alternatives: Iterable[Sequence[RoleMatch]] = (),
        is_visible: bool = False,
        is_confirmable: bool = True,
    ) -> None:
        self.matches = tuple(matches)
        enforced = [match for match in self.matches if match.rule.enforce]
        self.dry_run_matches = tuple(match for match in self.matches if not match.rule.enforce)
        self.is_granted = is_granted
        self.allows_anonymous = is_granted_anonymously and all(match.rule.anonymous for match in enforced)
        self.is_visible = is_visible
        self.scopes = frozenset(scope for match in enforced for scope in match.rule.scopes)
        prompts = {match.rule.confirm for match in enforced if match.rule.confirm}
        self.confirmations = tuple(sorted(prompts)) if is_confirmable else ()
        # Rules with a message come first, so that the response does not depend on the order of the rules.
        enforced.sort(key=lambda match: (match.rule.message is None, match.rule.message or ""))
        self.conditions = tuple((match, match.rule.when) for match in enforced if match.rule.when)
        self.argument_conditions = tuple(when for match, when in self.conditions if match.rule.reads_arguments)
        self._deny_matches = [match for match in enforced if match.rule.deny]
        self.role_alternatives = tuple(role_alternatives)
        self.reads_tool = any(match.rule.reads_tool for match in enforced) or any(
            match.role.reads_tool for role_matches in self.role_alternatives for match in role_matches
        )

    @classmethod
    def from_match(cls, match: RuleMatch) -> Requirements:
        """Return the requirements of `match` alone, as if its rule were enforced."""
        return cls([copy.replace(match, rule=match.rule.enforced_rule)], is_granted=True, is_granted_anonymously=True)

    def find_error(
        self,
        principal: Principal | None,
        request: JSONRPCRequest | None,
        unknown_variables: Set[str] = frozenset(),
        tool_json: bytes | None = None,
    ) -> RequestError | None:
        """Return the error that denies `request` to `principal`, or None if the request is allowed.

        Conditions that read any of `unknown_variables` are skipped. Errors that no token can resolve take precedence,
        so that a client is not asked to log in unnecessarily. `tool_json` is the variable `tool`; without it, a
        condition that reads `tool` fails.
        """
        if self._deny_matches:
            log_fields = {"rules": [match.number for match in self._deny_matches]}
            return _build_denial(self._deny_matches[0].rule, Reason.DENIED, _DENIAL_MESSAGE, log_fields)
        if not self.is_granted:
            return Forbidden(Reason.UNMATCHED, _DENIAL_MESSAGE)
        if self.role_alternatives and (error := self.find_role_error(principal, unknown_variables, tool_json)):
            return error
        if self.conditions and (error := self._find_condition_error(principal, request, unknown_variables, tool_json)):
            return error
        if principal is None:
            return None if self.allows_anonymous else MissingToken(self.scopes)
        return None if self.scopes <= principal.scopes else InsufficientScope(self.scopes, principal.scopes)

    def find_role_error(
        self, principal: Principal | None, unknown_variables: Set[str] = frozenset(), tool_json: bytes | None = None
    ) -> RequestError | None:
        """Return an error if `principal` lacks a role. Without `tool_json`, a role that reads `tool` is not held."""
        for role_matches in self.role_alternatives:
            if principal and not any(match.is_held(principal, unknown_variables, tool_json) for match in role_matches):
                missing_roles = [match.role.name for match in role_matches]
                return Forbidden(Reason.MISSING_ROLE, _DENIAL_MESSAGE, log_fields={"expected": missing_roles})
        return None

    def is_listed(
        self, principal: Principal | None, unknown_variables: Set[str], tool_json: bytes | None = None
    ) -> bool:
        """Return whether the target appears in a list for `principal`."""
        error = self.find_error(principal, None, unknown_variables, tool_json)
        return error is None or (self.is_visible and isinstance(error, InsufficientScope | Unauthenticated))

    def _find_condition_error(
        self,
        principal: Principal | None,
        request: JSONRPCRequest | None,
        unknown_variables: Set[str],
        tool_json: bytes | None,
    ) -> RequestError | None:
        claims_json = b"{}" if principal is None else principal.claims_json
        try:
            arguments = get_arguments(request) if request is not None and self.argument_conditions else {}
        except RequestError as error:
            return error
        needs_token = is_ambiguous = False
        for match, condition in self.conditions:
            if not unknown_variables.isdisjoint(condition.referenced_fields):
                continue
            condition_tool = tool_json if "tool" in condition.referenced_fields else None
            if "args" in condition.referenced_fields:
                inputs = condition, claims_json, match.name, condition_tool
                failure_reason, has_lookalike_key = call_once(
                    (*inputs, id(request)), _evaluate_argument_condition, *inputs, arguments
                )
                is_ambiguous |= has_lookalike_key
            else:
                failure_reason = match.evaluate_memoized(condition, claims_json, match.name, condition_tool, None)
            if failure_reason is None:
                continue
            if principal is None and "claims" in condition.referenced_fields:
                needs_token = True
                continue
            message = "The policy does not allow this: a condition is not met."
            log_fields = {"rules": [match.number], "condition": condition.source, "failure_reason": failure_reason}
            return _build_denial(match.rule, Reason.CONDITION_FAILED, message, log_fields)
        if needs_token:
            return MissingToken(self.scopes)
        if is_ambiguous:
            message = "An argument name is ambiguous; use the exact name from the schema."
            return BadRequest(Reason.AMBIGUOUS_ARGUMENT, message, code=INVALID_PARAMS)
        return None


def _build_denial(rule: Rule, reason: Reason, default_message: str, log_fields: dict[str, Any]) -> RequestError:
    if rule.message is None:
        return Forbidden(reason, default_message, log_fields=log_fields)
    return ToolError(reason, rule.message, code=Forbidden.status, log_fields=log_fields)
