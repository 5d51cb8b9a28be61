"""The rounds of a stateless call that needs confirmation.

Each round has a sealed `ConfirmationState` in `requestState`, valid once for that call and principal. The first
belongs to the confirmation prompt. If the app then requests input, later ones hold the acceptance and the app's state.
"""

import secrets
from typing import Any

import msgspec

from ...wire.constants import CAPABILITIES_KEY
from ...wire.errors import MISSING_CAPABILITY, BadRequest, Reason
from ...wire.messages import JSONRPCMessage, Result
from ...wire.raw_json import RawObject, decode_member, decode_object_member, decode_raw_object, rebuild_request
from ...wire.requests import JSONRPCRequest
from ..bind.request_state import build_invalid_state_error, compute_call_digest
from ..bind.sealer import PrincipalSealer
from .call import ConfirmableCall
from .capabilities import supports_form_elicitation
from .limits import CONFIRMATION_TTL

INPUT_REQUEST_KEY = "mcpguard/confirm"


class ConfirmationState(msgspec.Struct, frozen=True, array_like=True):
    """The content of `requestState`. The order of the fields is a stored format."""

    last_data_loss_time: float
    """The store's value when the prompt was sent. After a later data loss, a replay cannot be detected."""
    is_confirmed: bool = False
    app_state: str | None = None
    nonce: str = msgspec.field(default_factory=lambda: secrets.token_urlsafe(12))
    database_id: str | None = None
    """The only database that can consume the nonce. A state from release 0.2.0 has none."""


class Confirmation:
    """One round of a call that needs confirmation.

    Raises:
        BadRequest: The client does not declare form elicitation.
    """

    def __init__(self, call: ConfirmableCall, sealer: PrincipalSealer) -> None:
        _validate_elicitation_support(call.request)
        self.owner = call.owner
        self._call = call
        self._request = call.request
        self._sealer = sealer
        self._seal_context = compute_call_digest(call.request), call.prompt

    def unseal_state(self) -> ConfirmationState | None:
        """Return the state in the request, or None if the request is not a retry.

        Raises:
            InBandError: The state is altered, expired, or sealed for another principal, call or prompt.
        """
        sealed_state = self._request.params.get("requestState")
        if sealed_state is None:
            return None
        text = self._sealer.unseal(sealed_state, self.owner, *self._seal_context)
        if text is None:
            raise build_invalid_state_error()
        return msgspec.json.decode(text, type=ConfirmationState)

    def get_user_action(self) -> Any:
        """Return the `action` of the user's response to the prompt, or None if the request has none."""
        responses = decode_object_member(self._request.params, "inputResponses")
        return decode_object_member(responses, INPUT_REQUEST_KEY).get("action")

    def build_prompt_response(self, last_data_loss_time: float, database_id: str) -> JSONRPCMessage:
        """Return the `input_required` response that prompts the user."""
        result = {
            "resultType": "input_required",
            "inputRequests": {INPUT_REQUEST_KEY: {"method": "elicitation/create", "params": self._call.build_form()}},
            "requestState": self._seal_state(ConfirmationState(last_data_loss_time, database_id=database_id)),
        }
        return JSONRPCMessage(self._request.id, Result.from_members(result))

    def build_app_request(self, state: ConfirmationState) -> JSONRPCRequest:
        """Return the request that the client would have sent if no confirmation were needed."""
        raw_request = decode_raw_object(self._request)
        params = decode_object_member(raw_request, "params")
        if state.app_state is None:
            del params["requestState"]
        else:
            params["requestState"] = state.app_state
        if not state.is_confirmed:
            del decode_object_member(params, "inputResponses")[INPUT_REQUEST_KEY]
            if not params["inputResponses"]:
                del params["inputResponses"]
        return rebuild_request(self._request, raw_request)

    def attach_state(self, message: JSONRPCMessage, state: ConfirmationState) -> JSONRPCMessage:
        """Return the app's `message`, with a confirmed successor of `state` if it is an `input_required` result."""
        if message.result is None:
            return message
        result: RawObject = message.result.get_members()
        app_state = decode_member(result, "requestState")
        if decode_member(result, "resultType") != "input_required" or not isinstance(app_state, str | None):
            return message
        next_state = ConfirmationState(
            state.last_data_loss_time, is_confirmed=True, app_state=app_state, database_id=state.database_id
        )
        result["requestState"] = self._seal_state(next_state)
        return JSONRPCMessage(message.id, Result.from_members(result, message.result.ttl_ms))

    def _seal_state(self, state: ConfirmationState) -> str:
        text = msgspec.json.encode(state).decode()
        return self._sealer.seal(text, self.owner, *self._seal_context, ttl=CONFIRMATION_TTL)


def _validate_elicitation_support(request: JSONRPCRequest) -> None:
    if not supports_form_elicitation(request.meta[CAPABILITIES_KEY]):
        message = "This call needs confirmation, which requires a client that supports form elicitation."
        data: dict[str, Any] = {"requiredCapabilities": {"elicitation": {"form": {}}}}
        raise BadRequest(Reason.MISSING_CAPABILITY, message, code=MISSING_CAPABILITY, data=data)
