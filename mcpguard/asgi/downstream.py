"""Obtaining a token for another API from inside the app."""

from ..downstream import DownstreamDenied, DownstreamError
from . import sdk_compat
from .context import ANONYMOUS
from .identity import get_current_context


async def get_downstream_token(name: str) -> str:
    """Return the current user's access token for another API. Call it for each use: tokens are cached.

    Args:
        name: The name of a `[downstream.NAME]` table in the policy.

    Returns:
        A bearer token for that API. Do not log it or return it to the MCP client.

    Raises:
        DownstreamDenied: The policy or the issuer does not allow the token, or the request has no user.
        DownstreamConsentRequired: The user or an administrator must first give consent, or log in again.
        DownstreamUnavailable: The issuer is unavailable.
        LookupError: The policy has no such table.
    """
    context = get_current_context()
    try:
        if context is not None and context.downstream_tokens is not None:
            authentication = context.authentication or ANONYMOUS
            token, raw_token = authentication.token, authentication.raw_token
            return await context.downstream_tokens.get_token(name, token, raw_token, context.request)
        if context is None or context.principal is None:
            raise DownstreamDenied(f"Calling {name!r} requires a logged-in user.")
    except DownstreamError as error:
        # MCP servers hide the message of any exception from the model, unless it is their own ToolError.
        raise sdk_compat.derive_tool_error_class(type(error))(error.message, error.log_fields.get("detail")) from None
    raise LookupError(f"The policy has no [downstream.{name}].")


def discard_downstream_token(name: str) -> None:
    """Make the next `get_downstream_token(name)` for the current user obtain a token again.

    Args:
        name: The name of the API, which has rejected the cached token.
    """
    context = get_current_context()
    if context and context.downstream_tokens and context.authentication and context.authentication.token:
        context.downstream_tokens.discard_token(name, context.authentication.token)
