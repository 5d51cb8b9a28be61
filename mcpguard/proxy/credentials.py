"""The current user's downstream token, as the upstream's bearer token."""

from ..asgi.context import ANONYMOUS, RequestContext
from ..downstream.errors import DownstreamConsentRequired, DownstreamDenied
from ..wire.errors import INTERNAL_ERROR, BadGateway, InBandError, Reason, ToolError


async def fetch_authorization(name: str, context: RequestContext) -> bytes:
    """Return an `Authorization` header line with the user's token for `[downstream.NAME]`.

    Raises:
        InBandError: The token was denied, or requires consent. For a tool call, it is a `ToolError`.
        DownstreamUnavailable: The issuer or the store failed.
        BadGateway: The policy has no such table, or the token is not a valid header value.
    """
    authentication = context.authentication or ANONYMOUS
    if context.downstream_tokens is None:
        raise _build_error(f"the policy has no [downstream.{name}]")
    try:
        token = await context.downstream_tokens.get_token(
            name, authentication.token, authentication.raw_token, context.request
        )
    except (DownstreamDenied, DownstreamConsentRequired) as error:
        # Clients treat 403, as a status or as a JSON-RPC code, as a failure of their own token.
        is_tool_call = context.request is not None and context.request.method == "tools/call"
        error_class = ToolError if is_tool_call else InBandError
        raise error_class(error.reason, error.message, code=INTERNAL_ERROR, log_fields=error.log_fields) from None
    except LookupError as error:
        raise _build_error(str(error)) from None
    if not token.isprintable():
        raise _build_error("the issuer's token contains control characters")
    return f"authorization: Bearer {token}\r\n".encode()


def discard_token(name: str, context: RequestContext) -> None:
    """Make the user's next request obtain a new token, because the upstream has rejected this one."""
    if context.downstream_tokens and context.authentication and context.authentication.token:
        context.downstream_tokens.discard_token(name, context.authentication.token)


def _build_error(cause: str) -> BadGateway:
    message = "The proxy has no credentials for the upstream server."
    return BadGateway(Reason.UPSTREAM_REJECTED, message, log_fields={"cause": cause})
