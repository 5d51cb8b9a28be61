"""One worker process of `mcpguard serve`: the guard, the health probes and the signal handlers."""

import asyncio
import gc
import logging
import math
import multiprocessing
import signal
import sys
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any

from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.config import STARTUP_FAILURE
from uvicorn.importer import ImportFromStringError

from ..._utils.single_flight import SingleFlight
from ...asgi.context import RequestContext, attach_context, may_open_stream
from ...guard import Guard
from ...policy import Policy, PolicyError
from ...policy.base import format_suggestion, locate_errors
from ...proxy import Proxy, StdioProxy
from ...proxy.base import BaseProxy
from ...wire.sse import is_event_stream
from .allocator import configure_allocator
from .app_loader import import_app
from .host_rewrite import HostRewriter
lazy from .metrics import Prometheus

logger = logging.getLogger("mcpguard")

REACHABILITY_TTL = 1
"""Time, in seconds, for which the upstream's reachability is cached. Readiness probes are not authenticated."""

RELOAD_FAILED_MESSAGE = "Kept the old policy."


@dataclass(frozen=True)
class ServeOptions:
    """The parsed options of `mcpguard serve`."""

    app: str | None
    is_factory: bool
    policy_path: Path
    upstream_url: str | None
    upstream_headers: dict[str, str] = field(repr=False)
    upstream_token_name: str | None
    upstream_claims: tuple[str, ...]
    upstream_timeout: float
    command: tuple[str, ...] = field(repr=False)
    stdio_env: dict[str, str] = field(repr=False)
    stdio_shared: bool
    stdio_forward_roots: bool
    stdio_max_processes: int
    stdio_max_processes_per_user: int
    stdio_idle_timeout: float
    host: str
    port: int
    worker_count: int
    health_path: str
    ready_path: str
    drain_period: int
    grace_period: int
    metrics_port: int | None
    metrics_host: str
    log_level: str


class _UpstreamMonitor:
    """Checks whether the upstream is reachable, with at most one check in flight, and caches the result."""

    def __init__(self, proxy: BaseProxy) -> None:
        self._proxy = proxy
        self._checks = SingleFlight[None, bool]()
        self._cached_result = False
        self._expires_at = -math.inf

    async def is_reachable(self) -> bool:
        if time.monotonic() < self._expires_at:
            return self._cached_result
        return await self._checks.get_result(None, self._check_upstream)

    async def _check_upstream(self) -> bool:
        self._cached_result = await self._proxy.is_reachable()
        self._expires_at = time.monotonic() + REACHABILITY_TTL
        return self._cached_result


class Worker:
    """The ASGI app that uvicorn runs. Create it inside the event loop, after uvicorn has set its signal handlers."""

    def __init__(self, options: ServeOptions) -> None:
        self._options = options
        self._loop = asyncio.get_running_loop()
        self._is_stopping = False
        self._is_drained = False
        self._stream_deadlines: set[asyncio.Timeout] = set()
        self._reload_task: asyncio.Task[None] | None = None
        self._install_signal_handlers()
        if options.worker_count > 1:
            threading.Thread(target=_stop_after_supervisor, name="mcpguard-supervisor-watch", daemon=True).start()
        try:
            self._guard = _create_guard(options)
        except (ImportFromStringError, PolicyError) as error:
            logger.error("%s", error)
            sys.exit(STARTUP_FAILURE)
        except Exception, SystemExit:  # After any other exit status, the supervisor would restart the worker forever.
            logger.exception("The app could not be loaded.")
            sys.exit(STARTUP_FAILURE)
        self._upstream_monitor = _UpstreamMonitor(self._guard.app) if isinstance(self._guard.app, BaseProxy) else None
        self._app: ASGIApp = Prometheus(self._guard) if options.metrics_port else self._guard
        configure_allocator()
        gc.freeze()  # Exclude the imported modules from every later garbage collection.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
        elif self._is_probe(scope):
            is_healthy = scope["path"] == self._options.health_path or await self._is_ready()
            response = PlainTextResponse("ok") if is_healthy else PlainTextResponse("not ready", 503)
            response.headers["cache-control"] = "no-store"
            await response(scope, receive, send)
        else:
            context = RequestContext()
            app = self._serve_until_drained if may_open_stream(scope, context) else self._app
            await app(attach_context(scope, context), receive, send)

    def _is_probe(self, scope: Scope) -> bool:
        """Return True for a liveness or readiness probe. If its path is in `public_paths`, the app handles it."""
        path = scope["path"]
        is_probe_path = path in (self._options.health_path, self._options.ready_path)
        return is_probe_path and scope["method"] in ("GET", "HEAD") and path not in self._guard.policy.public_paths

    async def _is_ready(self) -> bool:
        if self._is_stopping or not await self._guard.services.resources.revocations.check_usability():
            return False
        return self._upstream_monitor is None or await self._upstream_monitor.is_reachable()

    async def _serve_until_drained(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Call the app, and end an event stream when the drain period ends.

        A subscription would outlast any grace period. Closing it makes the client reconnect to another replica.
        """
        # Unlike an anyio cancel scope, this cancels only once, so the app can still await in its cleanup code.
        deadline = asyncio.timeout(None)

        async def send_and_track_stream(message: Message) -> None:
            await send(message)
            if message["type"] == "http.response.start" and _starts_event_stream(message):
                if self._is_drained:
                    deadline.reschedule(0)
                else:
                    self._stream_deadlines.add(deadline)
            elif message["type"] == "http.response.body" and not message.get("more_body"):
                self._stream_deadlines.discard(deadline)

        try:
            async with deadline:
                await self._app(scope, receive, send_and_track_stream)
        except TimeoutError:
            if not deadline.expired():
                raise
            await send({"type": "http.response.body", "body": b""})
        finally:
            self._stream_deadlines.discard(deadline)

    def _install_signal_handlers(self) -> None:
        def handle_stop_signal(signal_number: int, frame: FrameType | None) -> None:
            if self._is_stopping and signal_number == signal.SIGTERM:
                return
            self._is_stopping = True
            self._loop.call_soon_threadsafe(self._loop.call_later, self._options.drain_period, self._close_streams)
            # uvicorn re-raises the signal after shutdown. SIGTERM would skip the exit handlers, which flush telemetry.
            uvicorn_handler(signal.SIGINT, frame)

        uvicorn_handler: Any = signal.signal(signal.SIGINT, handle_stop_signal)
        signal.signal(signal.SIGTERM, handle_stop_signal)
        if sys.platform != "win32":
            self._loop.add_signal_handler(signal.SIGHUP, self._schedule_reload)

    def _close_streams(self) -> None:
        self._is_drained = True
        while self._stream_deadlines:
            self._stream_deadlines.pop().reschedule(0)

    def _schedule_reload(self) -> None:
        self._reload_task = asyncio.create_task(self._reload_policy(previous_task=self._reload_task))

    async def _reload_policy(self, previous_task: asyncio.Task[None] | None) -> None:
        if previous_task is not None:
            await asyncio.wait([previous_task])
        try:
            await self._guard.reload(self._options.policy_path)
        except PolicyError as error:
            logger.error("%s %s", RELOAD_FAILED_MESSAGE, error)
        except Exception:
            logger.exception(RELOAD_FAILED_MESSAGE)
        else:
            logger.info("Reloaded the policy.")


def _stop_after_supervisor() -> None:
    """Wait for the supervisor to exit, even by SIGKILL, and then shut down. An orphan would keep the port."""
    if (supervisor := multiprocessing.parent_process()) is not None:
        supervisor.join()
        signal.raise_signal(signal.SIGTERM)


def _create_guard(options: ServeOptions) -> Guard:
    policy = Policy.load(options.policy_path)
    if options.app is not None:
        app = import_app(options.app, is_factory=options.is_factory)
        return Guard(HostRewriter(app, policy.resource, options.port), policy)
    if options.upstream_url is None:
        return Guard(_create_stdio_proxy(options), policy)
    if options.upstream_token_name is not None:
        _validate_token_name(options.upstream_token_name, policy)
    with locate_errors("--upstream"):
        proxy = Proxy(
            options.upstream_url,
            headers=options.upstream_headers,
            downstream_token=options.upstream_token_name,
            claims=options.upstream_claims,
            timeout=options.upstream_timeout,
        )
    return Guard(proxy, policy)


def _validate_token_name(name: str, policy: Policy) -> None:
    if name not in policy.downstream:
        message = f"the policy has no [downstream.{name}]. {format_suggestion(name, policy.downstream)}"
        raise PolicyError(message.strip(), "--upstream-token")
    if policy.downstream[name].tools:
        message = f"remove `tools` from [downstream.{name}], because lists and sessions need the token too"
        raise PolicyError(message, "--upstream-token")


def _create_stdio_proxy(options: ServeOptions) -> StdioProxy:
    with locate_errors("COMMAND"):
        return StdioProxy(
            options.command,
            env=options.stdio_env,
            shared=options.stdio_shared,
            forward_roots=options.stdio_forward_roots,
            max_processes=options.stdio_max_processes,
            max_processes_per_user=options.stdio_max_processes_per_user,
            idle_timeout=options.stdio_idle_timeout,
            timeout=options.upstream_timeout,
        )


def _starts_event_stream(response_start: Message) -> bool:
    headers = response_start.get("headers", ())
    return any(name.lower() == b"content-type" and is_event_stream(value) for name, value in headers)
