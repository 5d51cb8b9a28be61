"""Requests that the guard sends to the app with the identity and session of the current request."""

import asyncio
import secrets
from typing import Any

import msgspec
from starlette.types import ASGIApp, Scope

from ...asgi.context import RequestContext
from ...asgi.interceptors import BodyFormat, Inspection, ResponseInterceptor, ResponseStart
from ...asgi.subrequest import Subrequest
from ...wire.errors import BadGateway, BadRequest, Forbidden, GatewayTimeout, NotFound, Reason, RequestError
from ...wire.messages import JSONRPCMessage, Result
from ...wire.requests import RequestId, parse_request

SUBREQUEST_TIMEOUT = 10

_ID_PREFIX = "mcpguard-subrequest-"
# The client's own request would have received these statuses too, for example in a session that has ended.
_CLIENT_ERRORS: dict[int, type[RequestError]] = {400: BadRequest, 403: Forbidden, 404: NotFound}
# This is process-wide, because an HTTP+SSE stream outlives the middleware that a reload replaces.
_pending_responses: dict[RequestId | None, asyncio.Future[JSONRPCMessage]] = {}


async def fetch_result(
    app: ASGIApp, scope: Scope, context: RequestContext, method: str, params: dict[str, Any]
) -> Result:
    """Send `method` to `app` and return its result.

    Raises:
        RequestError: The app responded with an error, or did not respond within `SUBREQUEST_TIMEOUT` seconds.
    """
    envelope = {"jsonrpc": "2.0", "id": _ID_PREFIX + secrets.token_hex(12), "method": method, "params": params}
    request = parse_request(msgspec.json.encode(envelope))
    subrequest = Subrequest(scope, request, context)
    response = _pending_responses[request.id] = asyncio.get_running_loop().create_future()
    response.add_done_callback(lambda _: subrequest.disconnect())
    collector = _ResponseCollector(response)
    try:
        async with asyncio.timeout(SUBREQUEST_TIMEOUT):
            await subrequest.send_to(app, collector)
            if collector.status == 202:  # HTTP+SSE: the response arrives on the client's GET stream.
                await response
    except TimeoutError:
        message = f"The server did not respond to {method} in time, so the call cannot be validated."
        raise GatewayTimeout(Reason.SUBREQUEST_FAILED, message) from None
    finally:
        del _pending_responses[request.id]
    if subrequest.context.outcome.error is not None:
        raise subrequest.context.outcome.error
    reply = response.result() if response.done() else JSONRPCMessage()
    if reply.result is None or reply.error is not None:
        raise _build_error(method, collector.status, reply.error if type(reply.error) is dict else {})
    return reply.result


class SubrequestResponseFilter(ResponseInterceptor):
    """Remove the responses to subrequests from an HTTP+SSE stream, and deliver them to `fetch_result`."""

    trigger_patterns = (_ID_PREFIX.encode(),)

    def on_response_start(self, start: ResponseStart) -> Inspection:
        return Inspection.INSPECT if start.body_format is BodyFormat.SSE else Inspection.SKIP

    async def process_message(self, message: JSONRPCMessage) -> JSONRPCMessage | None:
        if message.method is not None or not str(message.id).startswith(_ID_PREFIX):
            return message
        if (response := _pending_responses.get(message.id)) and not response.done():
            response.set_result(message)
        return None


class _ResponseCollector(ResponseInterceptor):
    def __init__(self, response: asyncio.Future[JSONRPCMessage]) -> None:
        self.status = 0
        self._response = response

    def on_response_start(self, start: ResponseStart) -> Inspection:
        self.status = start.status
        return Inspection.SKIP if start.status == 202 else Inspection.INSPECT

    async def process_message(self, message: JSONRPCMessage) -> JSONRPCMessage:
        if message.method is None and not self._response.done():
            self._response.set_result(message)
        return message


def _build_error(method: str, status: int, error: dict[str, Any]) -> RequestError:
    message = f"The server rejected {method}, so the call cannot be validated."
    if status not in _CLIENT_ERRORS:
        log_fields = {"status": status, "received": error.get("code")}
        return BadGateway(Reason.SUBREQUEST_FAILED, message, log_fields=log_fields)
    data = error.get("data") if type(error.get("data")) is dict else None
    return _CLIENT_ERRORS[status](Reason.SUBREQUEST_FAILED, message, code=error.get("code"), data=data)
