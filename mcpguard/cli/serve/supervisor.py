"""Process management for `mcpguard serve`. All workers share one secret, one policy and one set of metrics."""

import asyncio
import contextlib
import copy
import functools
import logging
import os
import secrets
import signal
import sys
import tempfile
from pathlib import Path
from typing import Any, override

import click
import uvicorn
from uvicorn.config import STARTUP_FAILURE
from uvicorn.supervisors import Multiprocess

from ...crypto import RUN_SECRET_ENV_VAR
from ...middleware.observability import NonBlockingHandler
from ...policy import Policy, PolicyError
from ...proxy.filters import SSE_UPSTREAM_FIX
from ...resources import GuardResources
from ...stack import create_services
from .http_protocol import HTTPProtocol
from .transport_check import is_sse_only_server
from .worker import RELOAD_FAILED_MESSAGE, ServeOptions, Worker
lazy from .metrics import start_metrics_server

logger = logging.getLogger("mcpguard")

KEEP_ALIVE_TIMEOUT = 75
"""In seconds. It exceeds the 60-second idle timeout of common load balancers, so that they close connections first."""


def run_server(options: ServeOptions) -> None:
    """Serve until SIGINT or SIGTERM. Exit with status 1 if the server cannot start."""
    if sys.platform != "win32":
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # The reload handler replaces this after startup.
    with tempfile.TemporaryDirectory(prefix="mcpguard-") as runtime_directory, contextlib.suppress(KeyboardInterrupt):
        if options.upstream_url and asyncio.run(is_sse_only_server(options.upstream_url, options.upstream_headers)):
            raise click.ClickException(f"--upstream is an HTTP+SSE endpoint. {SSE_UPSTREAM_FIX}")
        if options.metrics_port:
            # This makes all workers write to shared files. prometheus_client reads the variable when it is imported,
            # so every import of `.metrics` must be lazy.
            os.environ["PROMETHEUS_MULTIPROC_DIR"] = runtime_directory
            start_metrics_server(options.metrics_host, options.metrics_port)
        try:
            if options.worker_count == 1:
                uvicorn.Server(_build_uvicorn_config(options)).run()
            else:
                os.environ[RUN_SECRET_ENV_VAR] = secrets.token_urlsafe(32)
                _Supervisor(options, Path(runtime_directory, "policy.toml")).run()
        except SystemExit as error:
            sys.exit(1 if error.code == STARTUP_FAILURE else error.code)


class _Supervisor(Multiprocess):
    """Runs the workers on a snapshot of the last valid policy, so that a restarted worker matches the others."""

    def __init__(self, options: ServeOptions, snapshot_path: Path) -> None:
        self._source_path = options.policy_path
        self._snapshot_path = snapshot_path
        self._policy = self._update_snapshot(active_policy=None)
        config = _build_uvicorn_config(copy.replace(options, policy_path=snapshot_path))
        super().__init__(config, [config.bind_socket()])
        if self._policy.store == "memory":
            logger.warning('With store = "memory", each worker has its own cache, rate limits and replay cache.')

    @override
    def run(self) -> None:
        super().run()
        if any(process.exitcode == STARTUP_FAILURE for process in self.processes):
            sys.exit(STARTUP_FAILURE)

    @override
    def terminate_all(self) -> None:
        for listener in self.sockets:  # An open socket would queue connections that no worker accepts.
            listener.close()
        super().terminate_all()

    @override
    def handle_hup(self) -> None:
        """Make each worker reload the policy. uvicorn's handler restarts them, which ends streams and sessions."""
        try:
            self._policy = self._update_snapshot(self._policy)
        except PolicyError as error:
            logger.error("%s %s", RELOAD_FAILED_MESSAGE, error)
            return
        except Exception:  # Propagating it would leave the workers without a supervisor.
            logger.exception(RELOAD_FAILED_MESSAGE)
            return
        for process in self.processes:
            if process.pid is not None and process.exitcode is None:
                os.kill(process.pid, signal.SIGHUP)

    def _update_snapshot(self, active_policy: Policy | None) -> Policy:
        """Replace the snapshot with the source file. Raise `PolicyError` instead if the workers could not load it.

        A staged copy is validated, because the source file may change at any time.
        """
        staged_path = self._snapshot_path.with_suffix(".staged")
        try:
            staged_path.write_bytes(self._source_path.read_bytes())
            policy = Policy.load(staged_path)
            create_services(policy, GuardResources(policy))
            policy.validate_reload(active_policy or policy)
        except OSError as error:
            raise PolicyError(f"cannot be read: {error.strerror}", str(self._source_path)) from None
        except PolicyError as error:
            key_path = (part for part in error.location if part != str(staged_path))
            raise PolicyError(error.message, str(self._source_path), *key_path) from None
        staged_path.replace(self._snapshot_path)
        return policy


def _build_uvicorn_config(options: ServeOptions) -> uvicorn.Config:
    return uvicorn.Config(
        functools.partial(Worker, options),
        factory=True,
        http=HTTPProtocol,
        host=options.host,
        port=options.port,
        workers=options.worker_count,
        timeout_lame_duck=options.drain_period,
        timeout_graceful_shutdown=options.grace_period,
        timeout_keep_alive=KEEP_ALIVE_TIMEOUT,
        server_header=False,
        access_log=False,  # It would log query strings. Audit records replace it.
        log_config=_build_log_config(options.log_level.upper()),
    )


def _build_log_config(level: str) -> dict[str, Any]:
    """Return a `dictConfig` that writes audit records to stdout without a prefix, and all other logs to stderr."""
    stderr_logger = {"handlers": ["stderr"], "level": level, "propagate": False}
    return {
        "version": 1,
        "disable_existing_loggers": False,
        "formatters": {"text": {"format": "%(asctime)s %(levelname)s [%(process)d] %(message)s"}},
        "handlers": {
            "stderr": {"()": NonBlockingHandler, "stream": "ext://sys.stderr", "formatter": "text"},
            "stdout": {"()": NonBlockingHandler, "stream": "ext://sys.stdout"},
        },
        "loggers": {
            "uvicorn": stderr_logger,
            "mcpguard": stderr_logger,
            "mcpguard.audit": {"handlers": ["stdout"], "level": "INFO", "propagate": False},
        },
    }
