"""A call that needs confirmation, and the errors that are common to all protocol versions."""

from typing import Any

from ...asgi.context import RequestContext
from ...stores import StoreError
from ...wire.errors import Forbidden, InBandError, Reason, ServiceUnavailable, Unauthenticated
from ..bind.request_state import ROUND_TRIP_METHODS
from .prompt import build_prompt


class ConfirmableCall:
    """The request of `context`, its principal, and the prompt for it.

    Raises:
        RequestError: The request is anonymous, is not a call, or is too large to display.
    """

    def __init__(self, context: RequestContext) -> None:
        request, owner = context.request, context.principal
        if owner is None:
            raise Unauthenticated(Reason.MISSING_TOKEN, "This call needs confirmation, which requires an access token.")
        if request is None or request.id is None or request.method not in ROUND_TRIP_METHODS:
            message = "This message needs confirmation, which its method or its lack of an ID makes impossible."
            raise Forbidden(Reason.CANNOT_CONFIRM, message)
        self.owner = owner
        self.request = request
        self.request_id = request.id
        self.prompt = build_prompt(request, context.confirmations or ())

    def build_form(self) -> dict[str, Any]:
        """Return the `params` of `elicitation/create`. Revision 2025-06-18 has no `mode`, and later ones default it."""
        form = {"message": self.prompt, "requestedSchema": {"type": "object", "properties": {}}}
        return {"mode": "form", **form} if self.request.is_stateless else form


def build_not_confirmed_error(message: str = "The user did not confirm this call.") -> InBandError:
    return InBandError(Reason.NOT_CONFIRMED, message, code=Forbidden.status)


def build_store_error(error: StoreError) -> ServiceUnavailable:
    message = "The confirmation cannot be recorded, because the store is unavailable."
    return ServiceUnavailable(Reason.STORE_UNAVAILABLE, message, retry_after=5, log_fields={"error": error})
