"""The `Confirm` middleware."""

import logging

from starlette.types import ASGIApp, Receive, Scope, Send

from ...asgi.context import MiddlewareOrderError, RequestContext
from ...asgi.interceptors import Inspection, ResponseInterceptor, ResponseStart
from ...asgi.response_pipeline import add_interceptor, send_jsonrpc_message
from ...oauth.principal import Principal
from ...policy import Policy
from ...resources import GuardResources
from ...stores import StoreError
from ...stores.user_records import MAX_NONCES_PER_RECORD, DataLossError, QuotaExceeded, ReplayCache, ReplayDetected
from ...wire.errors import INVALID_PARAMS, InBandError, Reason, TooManyRequests
from ...wire.messages import JSONRPCMessage
from ..base import Middleware, Stage
from ..bind.sealer import PrincipalSealer
from .call import ConfirmableCall, build_not_confirmed_error, build_store_error
from .confirmation import Confirmation, ConfirmationState
from .legacy import LegacyConfirmer
from .limits import MAX_USERS, RECORD_TTL

logger = logging.getLogger("mcpguard")


class Confirm(Middleware):
    """Require the user's confirmation for each call that matches a rule with `confirm`.

    A stateless client is prompted by a multi round-trip request, and a legacy client on the call's response stream.
    Each confirmation is valid once. `Authorize` must wrap this middleware.

    Args:
        app: The next ASGI app.
        policy: Confirmations are bound to its `resource`.
        resources: Provides the secret and the store. By default they come from `policy` and the environment.

    Raises:
        MiddlewareOrderError: `app` contains a middleware that must wrap this one.
    """

    stage = Stage.CONFIRM

    def __init__(self, app: ASGIApp, policy: Policy, resources: GuardResources | None = None) -> None:
        super().__init__(app)
        resources = self.resolve_resources(policy, resources)
        self._sealer = PrincipalSealer(resources.sealing_secret, "confirmations", policy.resource)
        self._replay_cache = ReplayCache(resources.store, "confirmations", capacity=MAX_USERS, ttl=RECORD_TTL)
        self._legacy_confirmer = LegacyConfirmer(app, policy, resources)

    async def handle_request(self, scope: Scope, receive: Receive, send: Send, context: RequestContext) -> None:
        if context.confirmations is None:
            raise MiddlewareOrderError("Authorize must wrap Confirm, but it did not run.")
        request = context.request
        if context.confirmations:
            call = ConfirmableCall(context)
            confirm_call = self._confirm_call if call.request.is_stateless else self._legacy_confirmer.confirm_call
            await confirm_call(scope, receive, send, context, call)
        elif request is None or request.is_stateless:
            await self.app(scope, receive, send)
        else:
            await self._legacy_confirmer.handle_message(scope, receive, send, context, request)

    async def _confirm_call(
        self, scope: Scope, receive: Receive, send: Send, context: RequestContext, call: ConfirmableCall
    ) -> None:
        confirmation = Confirmation(call, self._sealer)
        state = await self._redeem_state(confirmation)
        if state is None:
            context.outcome.confirmation_requested = True
            response = confirmation.build_prompt_response(*await self._get_checkpoint())
            await send_jsonrpc_message(send, response, [])
            return
        scope = context.remove_accept_encoding(context.replace_request(scope, confirmation.build_app_request(state)))
        await self.app(scope, receive, add_interceptor(scope, send, _ConfirmationInterceptor(confirmation, state)))

    async def _redeem_state(self, confirmation: Confirmation) -> ConfirmationState | None:
        """Consume and return the state that permits the call, or return None if the user must be prompted."""
        state = confirmation.unseal_state()
        if state is None or not (state.is_confirmed or confirmation.get_user_action()):
            return None
        is_first_use = await self._consume_nonce(state, confirmation.owner)
        if not state.is_confirmed and confirmation.get_user_action() != "accept":
            raise build_not_confirmed_error()
        return state if is_first_use else None

    async def _get_checkpoint(self) -> tuple[float, str]:
        try:
            return await self._replay_cache.get_checkpoint()
        except StoreError:
            return 0, ""  # The retry will be rejected, or will get a new prompt.

    async def _consume_nonce(self, state: ConfirmationState, owner: Principal) -> bool:
        """Record `state` as used. Return False if the store has lost data and cannot rule out a replay."""
        try:
            await self._replay_cache.consume_nonce(
                owner, state.nonce.encode(), created_at=state.last_data_loss_time, database_id=state.database_id
            )
        except DataLossError as error:
            logger.warning("The user must confirm the call again: %s.", error)
            return False
        except ReplayDetected:
            message = "This confirmation has already been used. Send the request again without requestState."
            raise InBandError(Reason.CONFIRMATION_USED, message, code=INVALID_PARAMS) from None
        except QuotaExceeded:
            message = f"A user may confirm at most {MAX_NONCES_PER_RECORD} calls in {RECORD_TTL} seconds."
            raise TooManyRequests(Reason.TOO_MANY_CONFIRMATIONS, message, retry_after=60) from None
        except StoreError as error:
            raise build_store_error(error) from None
        return True


class _ConfirmationInterceptor(ResponseInterceptor):
    """Preserve the user's confirmation across the app's own `input_required` results."""

    trigger_patterns = (b'"input_required"',)

    def __init__(self, confirmation: Confirmation, state: ConfirmationState) -> None:
        self._confirmation = confirmation
        self._state = state

    def on_response_start(self, start: ResponseStart) -> Inspection:
        return Inspection.INSPECT

    async def process_message(self, message: JSONRPCMessage) -> JSONRPCMessage:
        return self._confirmation.attach_state(message, self._state)
