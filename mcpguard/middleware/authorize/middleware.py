"""Authorizing a request, and choosing the filter for its response."""

import functools

import msgspec
from starlette.types import ASGIApp, Receive, Scope, Send

from ..._utils.time_slice import TimeSlice
from ...asgi.context import RequestContext
from ...asgi.response_pipeline import add_interceptor
from ...authorization import RuleSet
from ...authorization.requirements import Requirements, RuleMatch
from ...authorization.role_denials import convert_role_denial
from ...authorization.rule_set import Check
from ...policy import Policy
from ...wire.constants import LIST_METHODS, LISTEN, SESSION_HEADER, SKILL_METHODS
from ...wire.errors import Reason, RequestError
from ...wire.requests import JSONRPCRequest
from ..base import Middleware, Stage
from .response_filters import FilterMode, ResponseFilter, ResultFilter, register_list_call
from .subrequest import SubrequestResponseFilter
from .tool_catalog import ToolCatalog
from .unmatched_rules import UnmatchedRuleLogger
lazy from .arguments import ArgumentValidator  # It needs the `schemas` extra.

_FILTERED_METHODS = LIST_METHODS | SKILL_METHODS


class Authorize(Middleware):
    """Reject requests that the policy's rules deny, and remove from lists what the principal may not use.

    Args:
        app: The next ASGI app.
        policy: Supplies `rules`, `roles`, `unmatched`, `dispatchers` and `validate_arguments`.
    """

    stage = Stage.AUTHORIZE

    def __init__(self, app: ASGIApp, policy: Policy) -> None:
        super().__init__(app)
        self._policy = policy
        self._rule_set = RuleSet(policy)
        self._result_filter = ResultFilter(self._rule_set, UnmatchedRuleLogger(policy, self._rule_set.dispatchers))
        self._validates_every_call = policy.validate_arguments
        needs_schemas = policy.validate_arguments or any(rule.reads_arguments for rule in policy.rules)
        self._tool_catalog = ToolCatalog(app)
        self._argument_validator = (
            ArgumentValidator(app, self._tool_catalog, validates_all=policy.validate_arguments)
            if needs_schemas
            else None
        )

    async def handle_request(self, scope: Scope, receive: Receive, send: Send, context: RequestContext) -> None:
        context.require_authenticated_mcp_request()
        request, principal = context.request, context.principal
        checks = await self._rule_set.get_checks(request)
        if error := await self._rule_set.find_error_before_tool_lookup(checks, principal):
            raise convert_role_denial(error, self._policy, request)
        # Definitions are fetched only now, so that a request with a final error causes no subrequest.
        tools = await self._fetch_tool_variables(scope, context, checks) if self._rule_set.reads_tool else {}
        if tools and (error := await self._rule_set.find_error(checks, principal, tools)):
            raise convert_role_denial(error, self._policy, request)
        time_slice = TimeSlice()
        for call, requirements in checks:
            for match in requirements.dry_run_matches:
                await time_slice.yield_if_expired()
                await self._evaluate_dry_run(context, match, call, tools.get(call.name) if call else None)

        if request is None and (self._argument_validator or self._rule_set.reads_tool):
            scope = self.request_uncompressed_response(scope, context)
            send = add_interceptor(scope, send, SubrequestResponseFilter())
        if self._argument_validator:
            for call, requirements in checks:
                conditions = requirements.argument_conditions
                if call and call.method == "tools/call" and (self._validates_every_call or conditions):
                    await time_slice.yield_if_expired()
                    await self._argument_validator.validate_call(scope, context, call, conditions)
        context.confirmations = _get_confirmations(checks)

        if self._rule_set.filtered_types and (response_filter := self._create_response_filter(scope, context, checks)):
            send = add_interceptor(scope, send, response_filter)
            if response_filter.mode is not FilterMode.NOTIFICATIONS:
                scope = self.request_uncompressed_response(scope, context)
        await self.app(scope, receive, send)

    async def _evaluate_dry_run(
        self, context: RequestContext, match: RuleMatch, call: JSONRPCRequest | None, tool_json: bytes | None
    ) -> None:
        find_denial = functools.partial(Requirements.from_match(match).find_error, tool_json=tool_json)
        try:
            denial = await self._rule_set.evaluate(find_denial, context.principal, call, principal=context.principal)
        except RequestError as error:  # A dry run rejects nothing, even if its condition cannot be evaluated.
            denial = error
        if denial:
            context.record_dry_run_denial(f"rules #{match.number}", denial)

    async def _fetch_tool_variables(
        self, scope: Scope, context: RequestContext, checks: list[Check]
    ) -> dict[str | None, bytes]:
        """Return the condition variable `tool` for each called tool whose conditions read it."""
        tools, time_slice = {}, TimeSlice()
        for call, requirements in checks:
            if call and (
                requirements.reads_tool or any(match.rule.reads_tool for match in requirements.dry_run_matches)
            ):
                await time_slice.yield_if_expired()
                try:
                    tool = await self._tool_catalog.get_tool(scope, context, call)
                except RequestError as error:
                    # The error would tell a principal without a role whether the tool exists.
                    if error.reason in (Reason.UNKNOWN_TOOL, Reason.INVALID_ARGUMENTS):
                        await self._require_role_without_tool(context, requirements)
                    if requirements.reads_tool:  # A dry run rejects nothing.
                        raise
                else:
                    tools[call.name] = msgspec.json.encode(tool.to_variable())
        return tools

    async def _require_role_without_tool(self, context: RequestContext, requirements: Requirements) -> None:
        principal = context.principal
        if error := await self._rule_set.evaluate(requirements.find_role_error, principal, principal=principal):
            raise convert_role_denial(error, self._policy, context.request) from None

    def _create_response_filter(
        self, scope: Scope, context: RequestContext, checks: list[Check]
    ) -> ResponseFilter | None:
        request, requirements = checks[0]
        principal = context.principal
        if request is not None and request.method == "tools/call":
            list_tools = self._rule_set.dispatchers.find_list_tools([call for call, _ in checks if call])
            if list_tools:
                if not request.is_stateless:
                    register_list_call(principal, request.id, list_tools)
                return ResponseFilter(FilterMode.LIST, self._result_filter, principal, list_tools)
        mode = self._choose_filter_mode(scope, context, requirements)
        return None if mode is None else ResponseFilter(mode, self._result_filter, principal)

    def _choose_filter_mode(
        self, scope: Scope, context: RequestContext, requirements: Requirements
    ) -> FilterMode | None:
        filtered_types, request = self._rule_set.filtered_types, context.request
        if request is not None and request.method in _FILTERED_METHODS:
            return FilterMode.LIST
        if request and request.method == "resources/read" and self._rule_set.varies_by_principal(requirements):
            return FilterMode.RESTRICTED_READ
        # In a session, the app sends a list on any open request with the same ID, and the client chooses the IDs.
        if request is None or request.method == LISTEN or SESSION_HEADER in context.get_headers(scope):
            return FilterMode.STREAM
        return FilterMode.NOTIFICATIONS if "resources" in filtered_types else None


def _get_confirmations(checks: list[Check]) -> tuple[str, ...]:
    if len(checks) == 1:
        return checks[0][1].confirmations
    return tuple(sorted({prompt for _, requirements in checks for prompt in requirements.confirmations}))
