"""The response to a tool call that no role of the principal grants."""

from ..policy import Policy
from ..wire.errors import INVALID_PARAMS, Reason, RequestError, ToolError
from ..wire.requests import JSONRPCRequest

_MESSAGE = (
    "This account has no access to the requested tool or resource, or it does not exist. "
    "Logging in again will not help. Use a listed tool, or ask the server's operator for access."
)


def convert_role_denial(error: RequestError, policy: Policy, request: JSONRPCRequest | None) -> RequestError:
    """Return a tool error if `error` denies a tool call because nothing grants it, and otherwise `error`.

    Clients treat a 403 as a transport or login failure. A name that no role matches gets the same response as one
    that another user's role grants, so the response does not reveal hidden tools.
    """
    is_tool_call = request is not None and request.method == "tools/call" and request.id is not None
    if policy.roles and is_tool_call and error.reason in (Reason.MISSING_ROLE, Reason.UNMATCHED):
        return ToolError(error.reason, _MESSAGE, code=INVALID_PARAMS, log_fields=error.log_fields)
    return error
