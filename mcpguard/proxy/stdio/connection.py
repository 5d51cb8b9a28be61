"""JSON-RPC with one server process, which concurrent requests share."""

import asyncio
import contextlib
import itertools
from collections.abc import Callable
from typing import Any

import msgspec

from ...wire.constants import CANCELLED, LISTEN, SUBSCRIPTION_KEY
from ...wire.errors import METHOD_NOT_FOUND, BadGateway, Reason, RequestError
from ...wire.raw_json import RawObject, decode_member
from ...wire.requests import RequestId
from ..base import logger
from .channel import Channel
from .messages import (
    PROGRESS,
    ServerMessage,
    build_message,
    encode_line,
    get_nested_object,
    get_scalar,
    parse_line,
    replace_member,
)
from .process import ChildProcess, Launcher

UNRESPONSIVE_TIMEOUT = 10
"""Seconds in which a process must send a message after it has timed out, or has started with other output."""

_SUBSCRIPTION_PATH = "_meta", SUBSCRIPTION_KEY
_NOT_JSONRPC = "The server process wrote output that is not JSON-RPC. It must write its logs to stderr."


class Call(msgspec.Struct):
    """A request in progress. The server sees `server_id`, because the IDs of different clients can collide."""

    channel: Channel
    method: str
    client_id: RequestId | None
    server_id: int
    client_token: Any = None
    server_token: RequestId | None = None
    """The progress token that the server sees."""
    get_error_status: Callable[[ServerMessage], int] | None = None


class Connection:
    """A server process and its calls in progress. Its owner sets `on_message` and `on_close`."""

    def __init__(self, launcher: Launcher) -> None:
        self.calls: dict[object, Call] = {}
        self.is_closed = False
        self.on_message: Callable[[ServerMessage], None] = _ignore_message
        """Called with each request or notification that does not identify a call."""
        self.on_close: Callable[[], None] | None = None
        self._ids = itertools.count(1)
        self._message_count = 0
        self._has_invalid_output = False
        self._failure = Reason.UPSTREAM_FAILED, "The server process was stopped."
        self._unresponsive_timer: asyncio.TimerHandle | None = None
        self.process = ChildProcess(launcher, self._handle_line, self._handle_failure)

    def send(self, message: RawObject) -> None:
        """Write `message` to the process. Raise `BadGateway` if the process has ended or is not reading."""
        if self.is_closed:
            raise self._build_error()
        self.process.write(encode_line(message))

    def start_call(
        self, message: RawObject, channel: Channel, *, client_id: RequestId | None = None, remap_token: bool = False
    ) -> Call:
        """Send `message` as a request, and pass its messages to `channel`. The caller must call `end_call`.

        Args:
            message: The request, which is modified.
            channel: Receives the response and the notifications that identify the request.
            client_id: The ID that the response gets.
            remap_token: Replace the progress token too, because several clients use this process.
        """
        call = Call(channel, decode_member(message, "method"), client_id, next(self._ids))
        message["id"] = call.server_id
        meta = get_nested_object(message, "params", "_meta")
        if "progressToken" in meta:
            call.client_token = meta["progressToken"]
            call.server_token = call.server_id if remap_token else get_scalar(call.client_token)
            if remap_token:
                meta["progressToken"] = call.server_token
        self.send(message)
        self.calls[call.server_id] = call
        if self._has_invalid_output and not self._message_count:
            self._require_message(_NOT_JSONRPC)
        return call

    def end_call(self, call: Call, *, should_cancel: bool) -> None:
        """Stop routing messages to `call`. If it has no response yet, cancel it on request or after a timeout."""
        if self.calls.pop(call.server_id, None) is None:
            return
        call.channel.close()
        with contextlib.suppress(RequestError):
            if call.channel.has_timed_out:
                self._require_message("The server process stopped responding.")
                self.send(build_message("ping") | {"id": next(self._ids)})  # Even an error shows that it is alive.
            if (should_cancel or call.channel.has_timed_out) and call.method != "initialize":
                self.send(build_message(CANCELLED, {"requestId": call.server_id}))

    async def fetch_response(self, method: str, params: Any, timeout: float) -> ServerMessage:
        """Send the proxy's own request, and return its result or error. Raise `RequestError` if there is neither."""
        call = self.start_call(build_message(method, params), Channel(timeout))
        try:
            response = parse_line(await call.channel.read_response())
        finally:
            self.end_call(call, should_cancel=False)
        assert response is not None
        return response

    def reject_request(self, request: ServerMessage) -> None:
        """Respond to a request from the server that no client will see."""
        error = {"code": METHOD_NOT_FOUND, "message": "The client does not support this method."}
        outcome = {"result": {}} if request.method == "ping" else {"error": error}
        with contextlib.suppress(RequestError):
            self.send({"jsonrpc": "2.0", "id": request.id, **outcome})

    def close(self) -> None:
        """Stop the process, and fail its calls. They are not retried, because they may have had an effect."""
        if self.is_closed:
            return
        self.is_closed = True
        self.process.stop()
        if self._unresponsive_timer is not None:
            self._unresponsive_timer.cancel()
        while self.calls:
            self.calls.popitem()[1].channel.fail(self._build_error())
        on_close, self.on_close, self.on_message = self.on_close, None, _ignore_message
        if on_close is not None:
            on_close()

    def _handle_line(self, line: bytes) -> None:
        message = parse_line(line)
        if message is None:
            self._handle_invalid_line(line)
            return
        self._message_count += 1
        if message.method is None:
            self._route_response(message)
        elif message.id is not msgspec.UNSET or not self._route_notification(message):
            self.on_message(message)

    def _route_response(self, response: ServerMessage) -> None:
        if call := self.calls.pop(response.id, None):
            response.id = call.client_id
            if response.error and call.get_error_status is not None:
                call.channel.status = call.get_error_status(response)
            elif response.result and call.method == LISTEN:
                response.result = replace_member(response.result, _SUBSCRIPTION_PATH, call.client_id)
            call.channel.close(response.encode())

    def _route_notification(self, notification: ServerMessage) -> bool:
        """Pass `notification` to the call that it identifies. Return False if there is none."""
        if notification.method == PROGRESS:
            token = notification.get_param("progressToken")
            call = next(
                (call for call in self.calls.values() if token is not None and call.server_token == token), None
            )
            path, value = ["progressToken"], call and call.client_token
        else:
            call = self.calls.get(notification.get_param(*_SUBSCRIPTION_PATH))
            path, value = [*_SUBSCRIPTION_PATH], call and call.client_id
        if call is None or (call.client_id is None and call.method == LISTEN):  # The latter is the proxy's own.
            return False
        notification.params = replace_member(notification.params, path, value)
        call.channel.put(notification.encode())
        return True

    def _handle_invalid_line(self, line: bytes) -> None:
        """Skip a banner or a stray `print`, as clients do. A malformed message would leave its call waiting."""
        if b'"jsonrpc"' in line:
            self._handle_failure(Reason.UPSTREAM_FAILED, _NOT_JSONRPC)
        elif line.strip():
            if not self._has_invalid_output:
                logger.warning("%s The line is skipped.", _NOT_JSONRPC)
            self._has_invalid_output = True
            self.process.log_line("stdout", line)
            if self.calls and not self._message_count:
                self._require_message(_NOT_JSONRPC)

    def _require_message(self, description: str) -> None:
        """Fail with `description` unless the process sends a message within `UNRESPONSIVE_TIMEOUT` seconds."""

        def fail_if_silent(message_count: int) -> None:
            self._unresponsive_timer = None
            if self._message_count == message_count:
                self._handle_failure(Reason.UPSTREAM_FAILED, description)

        if self._unresponsive_timer is None:
            loop = asyncio.get_running_loop()
            self._unresponsive_timer = loop.call_later(UNRESPONSIVE_TIMEOUT, fail_if_silent, self._message_count)

    def _handle_failure(self, reason: Reason, description: str) -> None:
        if not self.is_closed:
            if self._has_invalid_output and not self._message_count and description != _NOT_JSONRPC:
                description = f"{description} Its output was not JSON-RPC."
            self._failure = reason, description
            logger.warning("%s", self._build_error())
            self.close()

    def _build_error(self) -> BadGateway:
        last_output = self.process.last_logged_line
        return BadGateway(*self._failure, log_fields={"last_output": last_output} if last_output else None)


def _ignore_message(message: ServerMessage) -> None:
    pass
