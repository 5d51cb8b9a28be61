"""Routing of the host's messages, with cancellation and error responses."""

import asyncio
import contextlib
import logging
import threading
from collections.abc import Coroutine
from pathlib import Path
from typing import Any

import httpx2

from ...oauth.errors import OAuthError
from ...wire.constants import CANCELLED, INITIALIZED, VERSION_KEY
from ...wire.errors import INTERNAL_ERROR, INVALID_REQUEST, PARSE_ERROR
from ...wire.messages import replace_lone_surrogates
from ..client_options import describe_http_error
from ..mcp_client import MCPClientError
from .host import Host
from .legacy_host import InitializeError, LegacyHost
from .messages import MAX_MESSAGE_SIZE, JSONObject, build_message, decode_message, get_object
from .remote import BridgeError, RemoteServer
from .stateless import StatelessForwarder

logger = logging.getLogger("mcpguard")

MAX_CONCURRENT_REQUESTS = 90
"""Below the HTTP client's 100 connections, so that responses and cancellations can always be sent."""
MAX_BACKGROUND_TASKS = 256
SHUTDOWN_TIMEOUT = 2
"""Seconds for pending requests after the end of input, and then again for ending the session."""

_EXPECTED_ERRORS = BridgeError, MCPClientError, OAuthError, httpx2.HTTPError, ValueError


class Bridge:
    """Forward messages between `host` and `server`. `token_path` is as in `LegacyHost`."""

    def __init__(self, host: Host, server: RemoteServer, token_path: Path | None) -> None:
        self._host = host
        self._server = server
        self._token_path = token_path
        self._stateless_forwarder = StatelessForwarder(server)
        self._legacy_host: LegacyHost | None = None
        self._request_tasks: dict[int | str, asyncio.Task[None]] = {}
        self._background_tasks: set[asyncio.Task[None]] = set()
        self._revalidation: asyncio.Task[None] | None = None

    async def run(self) -> None:
        """Serve the host until its input ends or this task is cancelled."""
        inbox = asyncio.Queue[JSONObject | bytes | None](1)
        threading.Thread(target=self._move_messages, args=[inbox, asyncio.get_running_loop()], daemon=True).start()
        try:
            while (message := await inbox.get()) is not None:
                self._dispatch_message(message)
                if len(self._background_tasks) >= MAX_BACKGROUND_TASKS:
                    await asyncio.wait(self._background_tasks, return_when=asyncio.FIRST_COMPLETED)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(SHUTDOWN_TIMEOUT):
                    while tasks := self._get_unfinished_tasks():
                        await asyncio.wait(tasks)
        finally:
            await self._shut_down()

    def _move_messages(self, inbox: asyncio.Queue[JSONObject | bytes | None], loop: asyncio.AbstractEventLoop) -> None:
        """Move messages from the host's thread to the event loop, until the input ends or the loop closes."""
        with contextlib.suppress(Exception):
            while True:
                message = self._host.inbox.get()
                asyncio.run_coroutine_threadsafe(inbox.put(message), loop).result()
                if message is None:
                    return

    def _get_unfinished_tasks(self) -> list[asyncio.Task[None]]:
        return [task for task in (*self._request_tasks.values(), *self._background_tasks) if not task.done()]

    async def _shut_down(self) -> None:
        while tasks := self._get_unfinished_tasks():
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        if self._legacy_host is not None and self._legacy_host.session is not None:
            with contextlib.suppress(TimeoutError, *_EXPECTED_ERRORS):
                await asyncio.wait_for(self._legacy_host.session.aclose(), SHUTDOWN_TIMEOUT)

    def _dispatch_message(self, item: JSONObject | bytes) -> None:
        message = decode_message(replace_lone_surrogates(item)) if isinstance(item, bytes) else item
        if message is None:
            self._send_error(None, PARSE_ERROR, f"Each line must be one JSON object of under {MAX_MESSAGE_SIZE} bytes.")
        elif "method" not in message or "id" not in message:
            self._dispatch_notification(message)
        elif type(message["id"]) not in (int, str) or not isinstance(message["method"], str):
            self._send_error(None, INVALID_REQUEST, "`id` must be a string or an integer, and `method` a string.")
        elif message["id"] in self._request_tasks:
            self._send_error(message["id"], INVALID_REQUEST, "A request with this `id` is still pending.")
        elif len(self._request_tasks) >= MAX_CONCURRENT_REQUESTS:
            self._send_error(message["id"], INTERNAL_ERROR, f"{MAX_CONCURRENT_REQUESTS} requests are already pending.")
        else:
            self._dispatch_request(message)

    def _dispatch_request(self, request: JSONObject) -> None:
        if request["method"] == "initialize":
            if self._legacy_host is not None:
                self._send_error(request["id"], INVALID_REQUEST, "The session has already been initialized.")
                return
            self._legacy_host = LegacyHost(self._host, self._server, get_object(request, "params"), self._token_path)
            if "initialize" in self._host.snapshot.results:  # The host has its result.
                self._revalidation = self._start_background_task(self._legacy_host.revalidate_snapshot())
                return
        self._request_tasks[request["id"]] = asyncio.create_task(self._respond_to_request(request))

    def _dispatch_notification(self, message: JSONObject) -> None:
        """Forward a notification or a response."""
        request_id = get_object(message, "params").get("requestId")
        is_cancellation = message.get("method") == CANCELLED
        if (
            is_cancellation
            and isinstance(request_id, int | str)
            and (task := self._request_tasks.pop(request_id, None))
        ):
            task.cancel()
        session = self._legacy_host.session if self._legacy_host else None
        if session is not None and message.get("method") != INITIALIZED:  # The session sends its own.
            self._start_background_task(session.send_message(message))

    async def _respond_to_request(self, request: JSONObject) -> None:
        try:
            response = await self._fetch_response(request)
        except Exception as error:
            _log_error(request["method"], error)
            details = error.error if isinstance(error, InitializeError) else {}
            response = build_message(error={"code": INTERNAL_ERROR, "message": _describe_error(error)} | details)
            if request["method"] == "initialize":
                self._legacy_host = None  # The host may try again.
        self._request_tasks.pop(request["id"], None)
        self._host.send_message(response | {"id": request["id"]})
        is_revalidating = self._revalidation is not None and not self._revalidation.done()
        if self._legacy_host is not None and not is_revalidating and self._legacy_host.needs_revalidation:
            self._revalidation = self._start_background_task(self._legacy_host.revalidate_snapshot())

    async def _fetch_response(self, request: JSONObject) -> JSONObject:
        if VERSION_KEY in get_object(request, "params", "_meta") and request["method"] != "initialize":
            return await self._stateless_forwarder.send_request(request, self._host.send_message)
        if request["method"] == "ping":
            return build_message(result={})
        if self._legacy_host is None:
            message = f"Send `initialize` first, or put {VERSION_KEY!r} in `_meta`."
            return build_message(error={"code": INVALID_REQUEST, "message": message})
        if request["method"] == "initialize":
            return build_message(result=await self._legacy_host.open_session())
        return await self._legacy_host.send_request(request)

    def _start_background_task(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        def finish_task(task: asyncio.Task[None]) -> None:
            self._background_tasks.discard(task)
            if not task.cancelled() and (error := task.exception()):
                _log_error("A background request", error)

        task = asyncio.create_task(coroutine)
        self._background_tasks.add(task)
        task.add_done_callback(finish_task)
        return task

    def _send_error(self, request_id: int | str | None, code: int, message: str) -> None:
        members = {} if request_id is None else {"id": request_id}
        self._host.send_message(build_message(**members, error={"code": code, "message": message}))


def _describe_error(error: BaseException) -> str:
    if isinstance(error, OAuthError):
        return f"{error} ({error.reason})"
    if isinstance(error, BridgeError | MCPClientError):
        return str(error)
    if isinstance(error, httpx2.HTTPError):
        return describe_http_error(error)
    # Other messages may quote a URL or a header, and so a credential.
    return f"The request to the server failed with {type(error).__name__}."


def _log_error(subject: str, error: BaseException) -> None:
    exception = None if isinstance(error, _EXPECTED_ERRORS) else error
    logger.warning("%.100a failed: %.1000a", subject, _describe_error(error), exc_info=exception)
