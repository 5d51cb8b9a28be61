"""Lookup of the rules that apply to a request or to a target."""

from collections.abc import Callable, Mapping, Sequence, Set
from urllib.parse import unquote

from .._utils.memoize import memoize_bounded
from .._utils.offload import run_with_offloading
from .._utils.time_slice import TimeSlice
from ..oauth.principal import Principal
from ..policy.normalization import decode_uri
from ..policy.policy import Policy
from ..policy.selectors import TARGET_TYPES
from ..wire.constants import (
    INDIRECT_ACCESS_METHODS,
    INVOCATION_METHODS,
    LISTEN,
    SUBSCRIBE,
    TARGET_TYPE_BY_METHOD,
    TargetType,
)
from ..wire.errors import InBandError, InsufficientScope, MissingToken, Reason, RequestError, ToolError
from ..wire.requests import JSONRPCRequest
from .dispatch import DispatcherSet
from .requirements import Requirements, RoleMatch, RuleMatch, evaluate_condition
from .selector_index import SelectorIndex
from .targets import Target, get_indirect_targets, is_exempt_method

_NO_TARGET = Target("methods", "")
# This has no value until the tool's definition has been fetched from the app.
_UNKNOWN_TOOL_VARIABLES = frozenset({"tool"})

type Check = tuple[JSONRPCRequest | None, Requirements]
"""A request and the requirements that it must satisfy."""


class RuleSet:
    """A policy's rules and roles, indexed for evaluation. Each instance owns its bounded caches.

    Attributes:
        rules, role_matches: The rules and the roles, in the order of the policy.
        selector_indexes, role_indexes: The index of the rules and that of the roles, for each target type.
        allows_anonymous: Whether any rule allows requests without a token.
        reads_claims: Whether any enforced condition reads `claims`.
        get_target_requirements: Returns the requirements for invoking a target, given its type and name.
        reads_tool: Whether any condition reads `tool`.
        dispatchers: The tools that invoke or list other targets.
        filtered_types: The target types whose lists the rules can filter.
    """

    def __init__(self, policy: Policy) -> None:
        self.rules = rules = policy.rules
        self._allows_unmatched = policy.unmatched != "deny"
        self.dispatchers = DispatcherSet(policy.dispatchers)
        self.allows_anonymous = any(rule.anonymous for rule in rules)
        self.selector_indexes = {target_type: SelectorIndex(rules, target_type) for target_type in TARGET_TYPES}
        self.role_indexes = {target_type: SelectorIndex(policy.roles, target_type) for target_type in TARGET_TYPES}
        self._invocation_rule_indexes = {
            target_type: frozenset(self._find_method_rules(method))
            for target_type, method in INVOCATION_METHODS.items()
        }
        self._name_rule_indexes = {index for index, rule in enumerate(rules) if rule.reads_name}
        self._get_shared_requirements = memoize_bounded(self._build_shared_requirements)
        self.get_target_requirements = memoize_bounded(self._build_target_requirements)
        self._get_method_requirements = memoize_bounded(self._build_method_requirements)
        # A condition has no clock or state, and a client sends the same token many times.
        self._evaluate_condition = memoize_bounded(evaluate_condition)
        self.role_matches = [RoleMatch(role, self._evaluate_condition) for role in policy.roles]
        self._empty_requirements = Requirements((), is_granted=True, is_granted_anonymously=self.allows_anonymous)
        self.reads_claims = any(entry.enforce and entry.reads_claims for entry in (*rules, *policy.roles))
        self._has_conditions = any(entry.when for entry in (*rules, *policy.roles))
        self.reads_tool = any(entry.reads_tool for entry in (*rules, *policy.roles))
        self.filtered_types = frozenset(filter(self._can_filter_list, INVOCATION_METHODS))

    async def get_requirements(self, request: JSONRPCRequest | None) -> Requirements:
        """Return the requirements for `request`, which is None if the HTTP request has no JSON-RPC message.

        Raises:
            RequestError: The method or the target of the request is ambiguous or malformed.
        """
        if request is None or request.method is None:
            return self._empty_requirements
        if request.method in TARGET_TYPE_BY_METHOD:
            return self.get_target_requirements(TARGET_TYPE_BY_METHOD[request.method], request.name or "")
        if request.method in INDIRECT_ACCESS_METHODS and (self.rules or self.role_matches):
            return await self._build_indirect_requirements(request.method, get_indirect_targets(request))
        return self._get_method_requirements(request.method, request.id is None)

    async def get_checks(self, request: JSONRPCRequest | None) -> list[Check]:
        """Return the check of `request`, followed by one for each request that it makes through a dispatcher.

        Raises:
            RequestError: The method or a target of the request is ambiguous or malformed.
        """
        checks, time_slice = [(request, await self.get_requirements(request))], TimeSlice()
        for dispatched_request in self.dispatchers.iter_dispatched_requests(request):
            await time_slice.yield_if_expired()
            checks.append((dispatched_request, await self.get_requirements(dispatched_request)))
        return checks

    def varies_by_principal(self, requirements: Requirements) -> bool:
        """Return whether a client that passes authentication could fail `requirements`."""
        needs_token = self.allows_anonymous and not requirements.allows_anonymous
        return bool(needs_token or requirements.scopes or requirements.conditions or requirements.role_alternatives)

    async def find_error_before_tool_lookup(
        self, checks: Sequence[Check], principal: Principal | None
    ) -> RequestError | None:
        """Return the error that is final without the variable `tool`. After None, call `find_error` with it.

        While a role depends on `tool`, a failed condition or scope is not final: it would reveal a hidden tool.
        """
        error = await self.find_error(checks, principal)
        if error is None or error.reason in (Reason.DENIED, Reason.UNMATCHED, Reason.MISSING_ROLE):
            return error
        for request, requirements in checks:
            if request is not None and requirements.reads_tool:
                role_error = await self.evaluate(requirements.find_role_error, principal, principal=principal)
                if role_error:
                    return None
        return error

    async def find_error(
        self, checks: Sequence[Check], principal: Principal | None, tools: Mapping[str | None, bytes] | None = None
    ) -> RequestError | None:
        """Return the error that denies any of `checks`. A challenge names the scopes of all, for one login.

        `tools` has the condition variable `tool` by tool name. If it is None, conditions that read it are skipped.
        """
        unknown_variables = _UNKNOWN_TOOL_VARIABLES if tools is None else frozenset()
        needs_authorization, time_slice = False, TimeSlice()
        for index, (request, requirements) in enumerate(checks):
            if index:
                await time_slice.yield_if_expired()
            tool_json = tools.get(request.name) if tools and request else None
            error = await self.evaluate(
                requirements.find_error, principal, request, unknown_variables, tool_json, principal=principal
            )
            if error is None:
                continue
            if isinstance(error, InsufficientScope | MissingToken):
                needs_authorization = True
                continue
            if index and request is not None:
                error.log_fields["dispatched_method"] = request.method
                if request.method != "resources/read":  # A URI may contain credentials.
                    error.log_fields["dispatched_name"] = request.name
            if isinstance(error, ToolError) and getattr(checks[0][0], "method", None) != "tools/call":
                return InBandError(error.reason, error.message, code=error.code, log_fields=error.log_fields)
            return error
        if not needs_authorization:
            return None
        scopes = {scope for _, requirements in checks for scope in requirements.scopes}
        return MissingToken(scopes) if principal is None else InsufficientScope(scopes, principal.scopes)

    async def is_allowed(self, request: JSONRPCRequest | None, principal: Principal | None) -> bool:
        """Return whether the rules allow `principal` to send `request`. Conditions that read `tool` are skipped."""
        try:
            checks = await self.get_checks(request)
        except RequestError:
            return False
        return await self.find_error(checks, principal) is None

    async def may_read(self, uri: str, principal: Principal | None) -> bool:
        """Return whether the rules allow `principal` to read the resource `uri`."""
        try:
            requirements = self.get_target_requirements("resources", uri)
            return await self.evaluate(requirements.find_error, principal, None, principal=principal) is None
        except RequestError:
            return False

    async def evaluate[T, *Arguments](
        self, function: Callable[[*Arguments], T], *arguments: *Arguments, principal: Principal | None
    ) -> T:
        """Return the result of the pure `function`, running expensive conditions for `principal` off the event loop.

        Raises:
            ServiceUnavailable: No worker process could evaluate an expensive condition.
        """
        if not self._has_conditions:
            return function(*arguments)
        return await run_with_offloading(function, *arguments, owner=principal and principal.subject)

    def _build_target_requirements(self, target_type: TargetType, name: str) -> Requirements:
        target_rule_indexes = self.selector_indexes[target_type].find_matching_indices(name)
        # A rule on `tools/call` restricts every tool but grants none: only a rule that names the tool grants it.
        rule_indexes = self._invocation_rule_indexes[target_type] | target_rule_indexes
        granting_indexes = self.selector_indexes[target_type].find_granting_indices(name)
        # Targets that match the same rules share one Requirements object, unless a condition reads `name`.
        condition_name = "" if self._name_rule_indexes.isdisjoint(rule_indexes) else name
        role_indexes = self._find_granting_roles(target_type, name)
        return self._get_shared_requirements(rule_indexes, granting_indexes, role_indexes, target_type, condition_name)

    def _build_shared_requirements(
        self,
        rule_indexes: frozenset[int],
        granting_indexes: frozenset[int],
        role_indexes: frozenset[int],
        target_type: TargetType,
        name: str,
    ) -> Requirements:
        matches = self.build_matches(rule_indexes, Target(target_type, name))
        is_granted_to_all = bool(granting_indexes) or self._allows_unmatched
        role_matches = [] if is_granted_to_all else [self.role_matches[index] for index in sorted(role_indexes)]
        return Requirements(
            matches,
            is_granted=is_granted_to_all or bool(role_matches),
            is_granted_anonymously=any(self.rules[index].anonymous for index in granting_indexes),
            role_alternatives=[role_matches] if role_matches else [],
            is_visible=any(match.rule.visible and match.rule.enforce for match in matches),
        )

    def _build_method_requirements(self, method: str, is_notification: bool) -> Requirements:
        rule_indexes = self._find_method_rules(method)
        if is_exempt_method(method, is_notification):
            matches = self.build_matches(rule_indexes, _NO_TARGET)
            return Requirements(matches, is_granted=True, is_granted_anonymously=self.allows_anonymous)
        granting_indexes = self.selector_indexes["methods"].find_granting_indices(method)
        role_indexes = self._find_granting_roles("methods", method)
        return self._get_shared_requirements(frozenset(rule_indexes), granting_indexes, role_indexes, "methods", "")

    async def _build_indirect_requirements(self, method: str, targets: Sequence[Target]) -> Requirements:
        """Combine the rules on `method` with the requirements for invoking each target, except confirmation."""
        method_rule_indexes = self._find_method_rules(method)
        if method == LISTEN and targets:
            method_rule_indexes |= self._find_method_rules(SUBSCRIBE)
        per_target, time_slice = [], TimeSlice()
        for target in targets:
            await time_slice.yield_if_expired()
            per_target.append(self.get_target_requirements(target.type, target.name))
        matches = [match for requirements in dict.fromkeys(per_target) for match in requirements.matches]
        for target in targets or [_NO_TARGET]:
            await time_slice.yield_if_expired()
            matches += self.build_matches(method_rule_indexes, target)
            if target.is_template:
                # A completion can reveal any resource of the template.
                overlapping_indexes = self.selector_indexes["resources"].find_overlapping(target.name)
                matches += self.build_matches(overlapping_indexes, target)
        targets_allow_anonymous = all(requirements.allows_anonymous for requirements in per_target)
        return Requirements(
            {(match.number, match.name): match for match in matches}.values(),
            is_granted=all(requirements.is_granted for requirements in per_target),
            is_granted_anonymously=self.allows_anonymous and targets_allow_anonymous,
            role_alternatives=[roles for item in dict.fromkeys(per_target) for roles in item.role_alternatives],
            is_confirmable=False,
        )

    def _find_granting_roles(self, target_type: TargetType, name: str) -> frozenset[int]:
        return self.role_indexes[target_type].find_granting_indices(name) if self.role_matches else frozenset()

    def _find_method_rules(self, method: str) -> set[int]:
        return self.selector_indexes["methods"].find_matching_indices(method)

    def build_matches(self, rule_indexes: Set[int], target: Target) -> list[RuleMatch]:
        """Return a match for each rule. A condition on a URI gets a second match for the percent-decoded URI."""
        names = [target.name]
        if target.type == "resources":
            if any(self.rules[index].enforce for index in self._name_rule_indexes & rule_indexes):
                decode_uri(target.name)  # This rejects `..` even if no resource pattern was evaluated.
            if (unquoted := unquote(target.name)) != target.name:
                names.append(unquoted)
        return [
            RuleMatch(index + 1, self.rules[index], name, self._evaluate_condition)
            for index in sorted(rule_indexes)
            for name in (names if index in self._name_rule_indexes else [""])
        ]

    def _can_filter_list(self, target_type: TargetType) -> bool:
        if not self._allows_unmatched or self.allows_anonymous:
            return True
        return any(
            rule.enforce
            for index, rule in enumerate(self.rules)
            if index in self._invocation_rule_indexes[target_type] or rule.get_patterns(target_type)
        )
