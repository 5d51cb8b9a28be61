"""Responses that mcpguard generates itself. Every `RequestError` is logged and rendered here."""

import logging

from starlette.types import Scope, Send

from ..wire.errors import InBandError, MethodNotAllowed, Reason, RequestError, ToolError
from ..wire.headers import HeaderList
from ..wire.legacy_sse import has_session_id
from ..wire.messages import JSONRPCMessage, Result
from ..wire.requests import JSONRPCRequest, RequestId
from .context import RequestContext, get_context

logger = logging.getLogger("mcpguard")

JSON_CONTENT_TYPE = b"content-type", b"application/json"

_WEBSOCKET_POLICY_VIOLATION = 1008


async def send_response(send: Send, status: int, headers: HeaderList, chunks: tuple[bytes, ...]) -> None:
    """Send a complete response whose body is `chunks`. `Content-Length` is appended to `headers`."""
    headers.append((b"content-length", b"%d" % sum(map(len, chunks))))
    await send({"type": "http.response.start", "status": status, "headers": headers})
    for chunk in chunks[:-1]:
        await send({"type": "http.response.body", "body": chunk, "more_body": True})
    await send({"type": "http.response.body", "body": chunks[-1]})


async def send_error_response(
    scope: Scope, send: Send, error: RequestError, request_id: RequestId | None = None
) -> None:
    """Log `error`, record it in the outcome, and send it. `request_id` is the ID of a request that was not parsed."""
    context = get_context(scope) or RequestContext()
    if context.revise_error is not None:
        error = await context.revise_error(context, error)
    context.outcome.record_error(error)
    status = _get_status(scope, context.request, error)
    _log_error(context.request, status, error)
    if scope["type"] == "websocket":
        await send({"type": "websocket.close", "code": _WEBSOCKET_POLICY_VIOLATION, "reason": error.reason})
        return
    headers = [JSON_CONTENT_TYPE, (b"cache-control", b"no-store")]
    if context.build_challenges is not None:
        headers += [(b"www-authenticate", challenge) for challenge in context.build_challenges(error)]
    if error.retry_after is not None:
        headers.append((b"retry-after", b"%d" % error.retry_after))
    if isinstance(error, MethodNotAllowed):
        headers.append((b"allow", b"GET, POST, DELETE"))
    await send_response(
        send, status, headers, _build_message(context.request, request_id, status, error).encode_chunks()
    )


def _get_status(scope: Scope, request: JSONRPCRequest | None, error: RequestError) -> int:
    """Return the status of `error`, but 400 for an in-band error that the client would treat as a success.

    Clients ignore the body of a 200 response to a notification, and to any POST of the HTTP+SSE transport.
    """
    if not isinstance(error, InBandError):
        return error.status
    if request is None or request.id is None:
        return 400
    return 400 if not request.is_stateless and has_session_id(scope.get("query_string", b"")) else error.status


def _log_error(request: JSONRPCRequest | None, status: int, error: RequestError) -> None:
    # The first request of every client has no token.
    level = logging.INFO if error.reason is Reason.MISSING_TOKEN else logging.WARNING
    # A task ID is a credential, so it is not logged.
    is_loggable = request is not None and not (request.method or "").startswith("tasks/")
    fields = {"method": request.method, "name": request.name} if request and is_loggable else {}
    logger.log(level, "Rejected with %d. %s", status, error.format_for_log(**fields))


def _build_message(
    request: JSONRPCRequest | None, request_id: RequestId | None, status: int, error: RequestError
) -> JSONRPCMessage:
    if request is None or status != 200 or not isinstance(error, ToolError):
        return JSONRPCMessage(request.id if request else request_id, error=error.to_jsonrpc_error())
    members = {"content": [{"type": "text", "text": error.text}], "isError": True}
    result_type = {"resultType": "complete"} if request.is_stateless else {}
    return JSONRPCMessage(request.id, Result.from_members(members | result_type))
