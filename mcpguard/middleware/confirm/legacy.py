"""Confirmation for legacy clients, by an `elicitation/create` request on the call's own response stream.

The call stays in the memory of the worker that received it, so a response applies to that call alone, and only once.
"""

import asyncio
import contextlib
import logging
import secrets
import time

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...asgi.body import prepend_message
from ...asgi.context import RequestContext
from ...asgi.response_pipeline import add_interceptor
from ...asgi.responses import send_error_response, send_response
from ...asgi.scope import get_route_path
from ...cache.keys import compute_digest
from ...oauth.principal import Principal
from ...policy import Policy
from ...resources import GuardResources
from ...stores import StoreError
from ...stores.user_records import QuotaExceeded
from ...wire.constants import CANCELLED, SESSION_HEADER
from ...wire.errors import Forbidden, InBandError, Reason, RequestError, TooManyRequests
from ...wire.legacy_sse import has_session_id
from ...wire.messages import JSONRPCMessage, parse_message
from ...wire.raw_json import decode_member
from ...wire.requests import LARGE_REQUEST_SIZE, JSONRPCRequest, RequestId, recover_request_id
from .call import ConfirmableCall, build_not_confirmed_error, build_store_error
from .call_stream import CallStream
from .capabilities import DeclarationRecorder, ElicitationDeclarations
from .limits import CONFIRMATION_TTL, MAX_PENDING_PER_USER
from .pending import PendingConfirmations, Status

logger = logging.getLogger("mcpguard")

POLL_INTERVAL = 0.25
"""Seconds between two reads of the store for a response that another worker has received."""
KEEPALIVE_INTERVAL = 15
STORE_OUTAGE_TIMEOUT = 5
"""Seconds of failed reads after which a waiting call is rejected."""

_PROMPT_ID_PREFIX = "mcpguard-confirm-"
_FIRST_VERSION_WITH_ELICITATION = b"2025-06-18"


class LegacyConfirmer:
    """Confirm legacy calls before they reach `app`, and process the other legacy messages that affect them."""

    def __init__(self, app: ASGIApp, policy: Policy, resources: GuardResources) -> None:
        self._app = app
        self._may_be_endpoint = policy.may_be_endpoint
        self._open_streams = resources.open_streams
        self._pending = PendingConfirmations(resources.store)
        self._declarations = ElicitationDeclarations(resources.store)

    async def handle_message(
        self, scope: Scope, receive: Receive, send: Send, context: RequestContext, request: JSONRPCRequest
    ) -> None:
        """Consume a response to a prompt. Forward any other `request` that needs no confirmation."""
        user = context.principal
        if request.method is None and (response := _parse_prompt_response(request)):
            await self._record_response(scope, context, response)
            await send_response(send, 202, [], (b"",))
            return
        if user is not None and request.method == CANCELLED and isinstance(request.params.get("requestId"), RequestId):
            call_key = _compute_key(scope, context, request.params["requestId"])
            with contextlib.suppress(StoreError):  # The cancellation may concern a call that the app is running.
                await self._pending.cancel_call(user, call_key)
        elif user is not None and request.method == "initialize":
            capabilities = request.params.get("capabilities")
            recorder = DeclarationRecorder(self._declarations, user, context.get_headers(scope), capabilities)
            scope, send = context.remove_accept_encoding(scope), add_interceptor(scope, send, recorder)
        await self._app(scope, receive, send)

    async def confirm_call(
        self, scope: Scope, receive: Receive, send: Send, context: RequestContext, call: ConfirmableCall
    ) -> None:
        """Prompt the user, and forward `call` if they accept.

        Raises:
            RequestError: No prompt can be sent. Later errors are sent on the stream instead.
        """
        generation = self._open_streams.generation
        await self._validate_client(scope, context, call.owner)
        body_message = await receive()
        stream = CallStream(send, call.request_id)
        prompt_id = await self._add_confirmation(scope, context, call)
        context.outcome.confirmation_requested = True
        try:
            status = await self._prompt_user(stream, receive, call, prompt_id, generation)
            if status is Status.CANCELLED:
                await stream.close()
                return
            if status is not Status.ACCEPTED:
                raise _build_rejection(status, context.get_headers(scope).get(b"mcp-protocol-version", b""))
            context.outcome.confirmation_requested = False
            await self._forward_call(
                context.remove_accept_encoding(scope), prepend_message(body_message, receive), stream
            )
        except RequestError as error:
            await send_error_response(scope, stream.relay_response, error)
        if stream.relay_error is not None:
            logger.warning("%s", stream.relay_error)
            context.outcome.record_error(stream.relay_error)

    async def _validate_client(self, scope: Scope, context: RequestContext, user: Principal) -> None:
        headers = context.get_headers(scope)
        if has_session_id(scope.get("query_string", b"")) and not self._may_be_endpoint(get_route_path(scope)):
            raise _build_cannot_confirm_error("the server uses the HTTP+SSE transport. It must use Streamable HTTP")
        if b"text/event-stream" not in headers.get(b"accept", b"").lower():
            raise _build_cannot_confirm_error("the request's Accept header does not list text/event-stream")
        if await self._declarations.lacks_elicitation(user, headers):
            raise _build_cannot_confirm_error("the client did not declare form elicitation in `initialize`")

    async def _add_confirmation(self, scope: Scope, context: RequestContext, call: ConfirmableCall) -> str:
        """Record that `call` is waiting, and return the ID for its elicitation request."""
        prompt_id = _PROMPT_ID_PREFIX + secrets.token_urlsafe(16)
        session_key, call_key = _compute_key(scope, context), _compute_key(scope, context, call.request_id)
        try:
            await self._pending.add_confirmation(call.owner, prompt_id, session_key, call_key)
        except QuotaExceeded:
            message = f"At most {MAX_PENDING_PER_USER} calls of one user may wait for confirmation at the same time."
            raise TooManyRequests(Reason.TOO_MANY_CONFIRMATIONS, message, retry_after=60) from None
        except StoreError as error:
            raise build_store_error(error) from None
        return prompt_id

    async def _prompt_user(
        self, stream: CallStream, receive: Receive, call: ConfirmableCall, prompt_id: str, generation: int
    ) -> Status:
        """Send the prompt and return its final status. A disconnect counts as `CANCELLED`."""
        disconnect = asyncio.ensure_future(receive())
        status: Status | None = None
        try:
            await stream.open()
            await stream.send_message(JSONRPCMessage(prompt_id, method="elicitation/create", params=call.build_form()))
            await self._wait_for_response(stream, disconnect, call.owner, prompt_id, generation)
        except RequestError:
            await _withdraw_prompt(stream, prompt_id)
            raise
        finally:
            is_disconnected = not disconnect.cancel()
            with contextlib.suppress(StoreError):
                status = await self._pending.remove_confirmation(call.owner, prompt_id)
        if is_disconnected:
            return Status.CANCELLED
        if status is None or status is Status.CANCELLED:
            await _withdraw_prompt(stream, prompt_id)
        if status is None:
            raise build_store_error(StoreError("the record of the pending confirmation is lost or unreadable"))
        return status

    async def _wait_for_response(
        self, stream: CallStream, disconnect: asyncio.Future[Message], user: Principal, prompt_id: str, generation: int
    ) -> None:
        """Return once the status is not `WAITING` or `disconnect` is done. Raise `RequestError` to end the call."""
        deadline = time.time() + CONFIRMATION_TTL
        last_read_time = last_keepalive_time = time.monotonic()
        status: Status | None = Status.WAITING
        while status is Status.WAITING and not disconnect.done():
            if time.monotonic() - last_keepalive_time >= KEEPALIVE_INTERVAL:
                await stream.send_keepalive()
                last_keepalive_time = time.monotonic()
            try:
                status = await self._pending.poll_status(user, prompt_id, POLL_INTERVAL)
                last_read_time = time.monotonic()
            except StoreError as error:
                if time.monotonic() - last_read_time > STORE_OUTAGE_TIMEOUT:
                    raise build_store_error(error) from None
            if time.time() > deadline:
                raise build_not_confirmed_error(f"The user did not confirm this call in {CONFIRMATION_TTL} seconds.")
            if self._open_streams.generation != generation:
                message = "The access rules changed while this call was waiting for confirmation. Send it again."
                raise InBandError(Reason.ACCESS_CHANGED, message, code=Forbidden.status)

    async def _forward_call(self, scope: Scope, receive: Receive, stream: CallStream) -> None:
        try:
            await self._app(scope, receive, stream.relay_response)
        except RequestError:
            raise
        except Exception:
            # The status has been sent, so the ASGI server cannot report the exception to the client.
            if not stream.is_closed and not stream.is_relaying_events:
                await stream.send_relay_error("an internal error")
            raise
        if not stream.is_closed and not stream.is_relaying_events:
            await stream.send_relay_error("an incomplete response")

    async def _record_response(self, scope: Scope, context: RequestContext, response: JSONRPCMessage) -> None:
        """Pass `response` to the waiting call. An unmatched one is only logged: clients disconnect on an error."""
        user, status = context.principal, Status.UNSUPPORTED
        if response.error is None and response.result is not None:
            is_accepted = decode_member(response.result.get_members(), "action") == "accept"
            status = Status.ACCEPTED if is_accepted else Status.DECLINED
        try:
            if user and await self._pending.record_response(
                user, str(response.id), _compute_key(scope, context), status
            ):
                return
        except StoreError as error:
            raise build_store_error(error) from None
        logger.warning(
            "Ignored a response to a confirmation prompt: no call of this principal and session is waiting for it. "
            "The response is late or repeated, or the replicas do not share one `store`."
        )


def _parse_prompt_response(request: JSONRPCRequest) -> JSONRPCMessage | None:
    """Return the response in `request`, or None if it responds to a request of the app."""
    request_id = recover_request_id(request.body) if _PROMPT_ID_PREFIX.encode() in request.body else None
    if not str(request_id).startswith(_PROMPT_ID_PREFIX):
        return None
    # The prompt has no fields, so a large response is not decoded. It counts as an error.
    return JSONRPCMessage(request_id) if len(request.body) > LARGE_REQUEST_SIZE else parse_message(request.body)


def _compute_key(scope: Scope, context: RequestContext, *values: object) -> str:
    """Return a digest of the principal, the session ID if there is one, and `values`."""
    identity = context.principal.identity if context.principal else None
    return compute_digest(identity, context.get_headers(scope).get(SESSION_HEADER), *values)[:16].hex()


async def _withdraw_prompt(stream: CallStream, prompt_id: str) -> None:
    await stream.send_message(JSONRPCMessage(method=CANCELLED, params={"requestId": prompt_id}))


def _build_rejection(status: Status, version_header: bytes) -> InBandError:
    if status is not Status.UNSUPPORTED:
        return build_not_confirmed_error()
    cause = "the client responded to `elicitation/create` with an error"
    if version_header < _FIRST_VERSION_WITH_ELICITATION:
        version = _FIRST_VERSION_WITH_ELICITATION.decode()
        cause += f". Elicitation requires MCP {version}, and the server and the client negotiated an earlier version"
    return _build_cannot_confirm_error(cause)


def _build_cannot_confirm_error(cause: str) -> InBandError:
    return InBandError(Reason.CANNOT_CONFIRM, f"This call needs confirmation, but {cause}.", code=Forbidden.status)
