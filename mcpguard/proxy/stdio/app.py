"""The `StdioProxy` ASGI app."""

import asyncio
import contextlib
import os
import shutil
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path
from typing import override

from starlette.types import Receive, Scope, Send

from ...asgi.context import RequestContext
from ...wire.errors import NotFound, Reason
from ..base import DEFAULT_READ_TIMEOUT, BaseProxy, validate_seconds
from .legacy import LegacyEndpoint
from .pool import ProcessPool, Settings
from .process import Launcher
from .stateless import StatelessEndpoint

INHERITED_VARIABLES = "HOME", "LANG", "LC_ALL", "LC_CTYPE", "LOGNAME", "PATH", "SHELL", "TMPDIR", "TZ", "USER"
DEFAULT_MAX_PROCESSES = 32
DEFAULT_MAX_PROCESSES_PER_USER = 4
DEFAULT_IDLE_TIMEOUT = 600


class StdioProxy(BaseProxy):
    """Serve a stdio MCP server over HTTP. It must be wrapped in a `Guard`, or it forwards no request.

    Each legacy session gets its own process, and each principal gets one for all its stateless requests. A request is
    sent once, without retries.

    Args:
        command: The executable and its arguments. No shell is involved.
        env: Variables to add to the server's environment. It inherits only `PATH`, `HOME` and a few like them.
        cwd: The server's working directory.
        shared: Let all principals share one process. The server can then send no requests to clients.
        forward_roots: Let the server ask for the client's roots. Some servers let roots replace the directories that
            their command line allows, so this can give every user access to all files on this machine.
        max_processes: The maximum number of processes, including one spare.
        max_processes_per_user: The maximum number of processes for one subject.
        idle_timeout: Seconds after which an unused process stops and an unused session expires.
        timeout: Seconds to wait for the next message of a response. It does not apply to a subscription stream.

    Raises:
        TypeError: `command` is a single `str`.
        ValueError: The executable or `cwd` does not exist, a limit is invalid, or the platform is Windows.
    """

    def __init__(
        self,
        command: Sequence[str | os.PathLike[str]],
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        shared: bool = False,
        forward_roots: bool = False,
        max_processes: int = DEFAULT_MAX_PROCESSES,
        max_processes_per_user: int = DEFAULT_MAX_PROCESSES_PER_USER,
        idle_timeout: float = DEFAULT_IDLE_TIMEOUT,
        timeout: float = DEFAULT_READ_TIMEOUT,
    ) -> None:
        if sys.platform == "win32":
            raise ValueError("stdio servers need POSIX process groups; on Windows, use WSL or a container")
        if isinstance(command, str):
            raise TypeError('command must be a list of arguments, not a str: write ["executable", "argument"].')
        validate_seconds("timeout", timeout)
        validate_seconds("idle_timeout", idle_timeout)
        for name, limit in ("max_processes", max_processes), ("max_processes_per_user", max_processes_per_user):
            if not isinstance(limit, int) or limit < 1:
                raise ValueError(f"{name} must be an integer above 0, got {limit!r}")
        working_directory = Path(cwd or ".").absolute()
        if not working_directory.is_dir():
            raise ValueError(f"cwd must be a directory, got {str(working_directory)!r}")
        environment = _build_environment(env or {})
        arguments = _resolve_command([os.fspath(part) for part in command], environment.get("PATH"), working_directory)
        launcher = Launcher(arguments, environment, working_directory, asyncio.Semaphore(max_processes))
        settings = Settings(shared, forward_roots, max_processes, max_processes_per_user, idle_timeout, timeout)
        self._pool = ProcessPool(launcher, settings)
        self._legacy = LegacyEndpoint(self._pool)
        self._stateless = StatelessEndpoint(self._pool)

    @override
    async def is_reachable(self) -> bool:
        """Return True if the executable exists."""
        return os.access(self._pool.launcher.command[0], os.X_OK)

    @override
    async def aclose(self) -> None:
        """End all sessions and stop all processes. ASGI lifespan shutdown does this too."""
        self._legacy.end_sessions()
        await self._pool.aclose()

    @override
    @contextlib.asynccontextmanager
    async def _run_lifespan(self) -> AsyncIterator[None]:
        async with super()._run_lifespan():
            self._pool.start_spare()
            yield

    @override
    async def _forward_request(self, scope: Scope, receive: Receive, send: Send, context: RequestContext) -> None:
        if not context.is_mcp_request:
            raise NotFound(Reason.NOT_THE_ENDPOINT, "A stdio server has only the MCP endpoint, behind a Guard.")
        if context.request is not None and context.request.is_stateless:
            await self._stateless.handle_request(context.request, receive, send, context)
        else:
            await self._legacy.handle_request(scope, receive, send, context)


def _build_environment(env: Mapping[str, str]) -> dict[str, str]:
    for name, value in env.items():
        if not isinstance(value, str) or not name or "=" in name or "\0" in name + value:
            raise ValueError(f"env[{name!r}] must have a valid name and a str value without NUL characters")
    return {name: os.environ[name] for name in INHERITED_VARIABLES if name in os.environ} | dict(env)


def _resolve_command(command: list[str], search_path: str | None, working_directory: Path) -> list[str]:
    """Return `command` with the absolute path of its executable."""
    if not command or any("\0" in argument for argument in command):
        raise ValueError("command must begin with an executable, and must not contain NUL characters")
    name = command[0]
    executable = shutil.which(str(working_directory / name) if os.sep in name else name, path=search_path)
    if executable is None:
        hint = " Pass each argument separately." if " " in name else ""
        raise ValueError(f"the executable {name.partition(' ')[0]!r} was not found, or is not executable.{hint}")
    return [str(Path(executable).absolute()), *command[1:]]
