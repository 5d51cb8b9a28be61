"""Deciding whether an open stream is still authorized under a policy."""

import copy
from functools import cached_property

from ...asgi.context import Authentication
from ...asgi.open_streams import OpenStream
from ...oauth.principal import Principal
from ...policy import Policy
from ...tokens import TokenVerifier
from ...wire.errors import Forbidden, InsufficientScope, MissingToken, Reason
lazy from ...authorization import RuleSet


class StreamAuthorizer:
    """Authorize open streams under `policy`, which may be newer than the policy that they were opened under."""

    def __init__(self, policy: Policy, token_verifier: TokenVerifier) -> None:
        self.policy = policy
        self._token_verifier = token_verifier
        self._required_scopes = frozenset(policy.scopes)
        self._allows_anonymous = any(rule.anonymous for rule in policy.rules)
        self._last_comparison: tuple[Policy, dict[bool, bool]] = (policy, {})

    async def __call__(self, stream: OpenStream) -> None:
        """Raise `RequestError` if `stream` would be rejected now, or if its filters are outdated."""
        context = stream.context
        principal = await self._reauthenticate_principal(context.authentication or Authentication())
        if not context.is_mcp_request:
            is_outdated = not set(stream.policy.token_paths) <= set(self.policy.token_paths)
        elif context.request is None or stream.has_resource_subscriptions:
            is_outdated = self._has_principal_changed(context.principal, principal) or self._have_rules_changed(stream)
        else:
            request = copy.replace(context.request, params={})
            if error := (await self._rule_set.get_requirements(request)).find_error(principal, request):
                raise error
            is_outdated = False
        if is_outdated or (principal and context.principal and principal.identity != context.principal.identity):
            raise Forbidden(Reason.ACCESS_CHANGED, "The access rules for this stream have changed. Open it again.")

    @cached_property
    def _rule_set(self) -> RuleSet:
        return RuleSet(self.policy)

    async def _reauthenticate_principal(self, authentication: Authentication) -> Principal | None:
        if authentication.token is None:
            if not self._allows_anonymous:
                raise MissingToken(())
            return None
        principal = (await self._token_verifier.verify_token(authentication.raw_token)).principal
        if not self._required_scopes <= principal.scopes:
            raise InsufficientScope(self._required_scopes, principal.scopes)
        return principal

    def _has_principal_changed(self, old: Principal | None, new: Principal | None) -> bool:
        """Return True if the rules may treat `new` differently from `old`, which the stream's filters still use."""
        if old is None or new is None or old is new or not (self.policy.rules or self.policy.roles):
            return False
        return not old.scopes <= new.scopes or (self._rule_set.reads_claims and old.claims_json != new.claims_json)

    def _have_rules_changed(self, stream: OpenStream) -> bool:
        if stream.policy is self.policy:
            return False
        # A comparison is linear in the number of rules, and most streams were opened under the same policy.
        if self._last_comparison[0] is not stream.policy:
            self._last_comparison = stream.policy, {}
        results, is_subscription = self._last_comparison[1], stream.context.request is not None
        if is_subscription not in results:
            old, new = (_get_filter_settings(policy, is_subscription) for policy in (stream.policy, self.policy))
            results[is_subscription] = old != new
        return results[is_subscription]


def _get_filter_settings(policy: Policy, is_subscription: bool) -> tuple[object, ...]:
    """Return the settings that decide what a stream may carry. A legacy GET stream can also carry any list."""
    denies_unmatched = policy.unmatched == "deny"
    if is_subscription:
        return denies_unmatched, [entry for entry in (*policy.rules, *policy.roles) if entry.resources or entry.methods]
    return denies_unmatched, policy.rules, policy.roles, policy.dispatchers, policy.validate_arguments
