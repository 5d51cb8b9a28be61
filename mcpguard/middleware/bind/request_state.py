"""Binding of the `requestState` of a multi round-trip request to its principal, its call and an expiry time."""

from ...cache.keys import compute_digest
from ...crypto import Secret
from ...oauth.principal import Principal
from ...wire.constants import INVOCATION_METHODS
from ...wire.errors import INVALID_PARAMS, InBandError, Reason
from ...wire.json_size import count_values
from ...wire.messages import JSONRPCMessage, Result
from ...wire.raw_json import RawObject, decode_member, decode_object_member, decode_raw_object, rebuild_request
from ...wire.requests import JSONRPCRequest
from .sealer import PrincipalSealer

ROUND_TRIP_METHODS = frozenset(INVOCATION_METHODS.values())
REQUEST_STATE_TTL = 3600
"""Lifetime of a sealed `requestState`, in seconds."""

_PER_ROUND_PARAMS = ("_meta", "inputResponses", "requestState")
_MAX_CANONICAL_VALUES = 20_000


def compute_call_digest(request: JSONRPCRequest) -> str:
    """Return a digest that is equal for `request` and its retries, and differs for every other request.

    Above `_MAX_CANONICAL_VALUES`, a canonical encoding is too slow, so a retry must repeat each parameter's text.
    """
    params = {key: value for key, value in request.params.items() if key not in _PER_ROUND_PARAMS}
    if count_values(params, _MAX_CANONICAL_VALUES) <= _MAX_CANONICAL_VALUES:
        return compute_digest(request.method, params).hex()
    raw_params = decode_object_member(decode_raw_object(request), "params")
    return compute_digest(request.method, "text", {key: memoryview(raw_params[key]) for key in params}).hex()


def build_invalid_state_error() -> InBandError:
    message = "Invalid or expired requestState. Send the request again without it."
    return InBandError(Reason.INVALID_REQUEST_STATE, message, code=INVALID_PARAMS)


class RequestStateBinder:
    """Seal `requestState` in responses and unseal it in retries."""

    def __init__(self, secret: Secret, resource: str) -> None:
        self._sealer = PrincipalSealer(secret, "request state", resource)

    def unseal_request(self, request: JSONRPCRequest, owner: Principal | None) -> JSONRPCRequest:
        """Return `request` with the app's original `requestState`.

        Raises:
            InBandError: The state is altered, expired, or sealed for another principal or call.
        """
        sealed_state = request.params["requestState"]
        state = self._sealer.unseal_with_anonymous_fallback(sealed_state, owner, compute_call_digest(request))
        if state is None:
            raise build_invalid_state_error()
        raw_request = decode_raw_object(request)
        decode_object_member(raw_request, "params")["requestState"] = state
        return rebuild_request(request, raw_request)

    def seal_response(
        self, message: JSONRPCMessage, request: JSONRPCRequest, owner: Principal | None
    ) -> JSONRPCMessage:
        """Return `message`, a response to `request`, with its `requestState` sealed if it has one."""
        if message.result is None:
            return message
        result: RawObject = message.result.get_members()
        if not isinstance(state := decode_member(result, "requestState"), str):
            return message
        result["requestState"] = self._sealer.seal(state, owner, compute_call_digest(request), ttl=REQUEST_STATE_TTL)
        return JSONRPCMessage(message.id, Result.from_members(result, message.result.ttl_ms))
