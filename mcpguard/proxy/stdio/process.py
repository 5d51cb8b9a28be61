"""One child process: its start and shutdown, and its output as lines."""

import asyncio
import contextvars
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, override

from ...wire.errors import BadGateway, Reason
from ..base import logger
from ..batching import BatchingTransport
from .watchdog import Watchdog, signal_group

MAX_LINE_SIZE = 64 * 2**20
MAX_UNREAD_INPUT_SIZE = 16 * 2**20
MAX_LOGGED_LINE_LENGTH = 2000
MAX_LOGGED_LINES_PER_SECOND = 200
STOP_TIMEOUT = 1
"""Seconds between closing the input and SIGTERM, and between SIGTERM and SIGKILL."""

_STDIN, _STDOUT = 0, 1


@dataclass(frozen=True)
class Launcher:
    """What starts a process. `slots` bounds the live processes, including those that are shutting down."""

    command: Sequence[str]
    env: Mapping[str, str] = field(repr=False)
    cwd: Path
    slots: asyncio.Semaphore
    watchdog: Watchdog = field(default_factory=Watchdog)


class ChildProcess(asyncio.SubprocessProtocol):
    """A process that starts in the background, in its own process group.

    Args:
        launcher: The command and its environment.
        on_line: Called with each line of the standard output.
        on_failure: Called with a reason and a description if the process ends, or must end, before `stop` is called.
    """

    def __init__(
        self, launcher: Launcher, on_line: Callable[[bytes], None], on_failure: Callable[[Reason, str], None]
    ) -> None:
        self.last_logged_line = ""
        self._on_line = on_line
        self._on_failure = on_failure
        self._pid: int | None = None
        self._stdin: BatchingTransport | None = None
        self._early_input = bytearray()
        self._partial_output = bytearray()
        self._partial_log_line = b""
        self._log_second = self._log_line_count = 0
        self._is_stop_requested = False
        self._is_ending = asyncio.Event()
        self._has_exited = asyncio.Event()
        self._is_output_closed = asyncio.Event()
        # With an empty context, the task and the callbacks keep no reference to the request that caused the start.
        self.task = asyncio.create_task(self._run_process(launcher), context=contextvars.Context())

    def write(self, line: bytes) -> None:
        """Queue `line` for the standard input. Raise `BadGateway` if too much earlier input is unread."""
        unread_size = len(self._early_input) if self._stdin is None else self._stdin.transport.get_write_buffer_size()
        if unread_size > MAX_UNREAD_INPUT_SIZE:
            raise BadGateway(Reason.UPSTREAM_FAILED, "The server process is not reading its input.")
        if self._stdin is None:
            self._early_input += line
        elif not self._stdin.is_closing():
            self._stdin.write(line)

    def stop(self) -> None:
        """Start the shutdown. `task` finishes when the process has exited."""
        self._is_stop_requested = True
        self._is_ending.set()

    def log_line(self, source: str, line: bytes) -> None:
        """Log a line of output, with control characters escaped. A flood of lines is dropped."""
        if (second := int(time.monotonic())) != self._log_second:
            self._log_second, self._log_line_count = second, 0
        self._log_line_count += 1
        if self._log_line_count <= MAX_LOGGED_LINES_PER_SECOND:
            text = line[:MAX_LOGGED_LINE_LENGTH].decode(errors="backslashreplace").rstrip()
            self.last_logged_line = text if text.isprintable() else repr(text)[1:-1]
            logger.info("Server process %s, %s: %s", self._pid, source, self.last_logged_line)
        elif self._log_line_count == MAX_LOGGED_LINES_PER_SECOND + 1:
            logger.warning("Server process %s wrote too many lines in one second. The rest are dropped.", self._pid)

    @override
    def connection_made(self, transport: Any) -> None:
        self._pid = transport.get_pid()

    @override
    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if fd != _STDOUT:
            *lines, partial_line = (self._partial_log_line + data).split(b"\n")
            self._partial_log_line = partial_line[:MAX_LOGGED_LINE_LENGTH]
            for line in filter(bytes.strip, lines):
                self.log_line("stderr", line)
        elif not self._is_stop_requested:
            self._split_output(data)

    @override
    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd == _STDOUT:
            self._is_output_closed.set()
            self._is_ending.set()
        elif fd != _STDIN and self._partial_log_line:
            self.log_line("stderr", self._partial_log_line)

    @override
    def process_exited(self) -> None:
        self._has_exited.set()
        self._is_ending.set()

    def _split_output(self, data: bytes) -> None:
        *lines, partial_line = data.split(b"\n")
        if lines and self._partial_output:
            lines[0] = b"".join((self._partial_output, lines[0]))
            self._partial_output.clear()
        self._partial_output += partial_line
        for line in lines:
            self._on_line(line)
        if len(self._partial_output) > MAX_LINE_SIZE:
            self._partial_output.clear()
            self._on_failure(Reason.UPSTREAM_FAILED, f"The server process wrote a line over {MAX_LINE_SIZE} bytes.")

    async def _run_process(self, launcher: Launcher) -> None:
        async with launcher.slots:
            if self._is_stop_requested:
                return
            try:
                transport, _ = await asyncio.get_running_loop().subprocess_exec(
                    lambda: self, *launcher.command, env=launcher.env, cwd=launcher.cwd, start_new_session=True
                )
            except OSError as error:
                self._on_failure(Reason.UPSTREAM_UNREACHABLE, f"The server process cannot start: {error.strerror}.")
                return
            group_id = transport.get_pid()
            try:
                launcher.watchdog.add_group(group_id)
                await self._supervise_process(transport, group_id)
            finally:
                signal_group(group_id, signal.SIGKILL)  # This includes processes that the server left behind.
                launcher.watchdog.remove_group(group_id)
                if not self._is_stop_requested:
                    self._on_failure(Reason.UPSTREAM_FAILED, _describe_exit(transport.get_returncode()))
                await _wait_briefly(self._has_exited)
                transport.close()

    async def _supervise_process(self, transport: asyncio.SubprocessTransport, group_id: int) -> None:
        pipe: Any = transport.get_pipe_transport(_STDIN)
        stdin = self._stdin = BatchingTransport(pipe, asyncio.get_running_loop())
        self.write(self._early_input.take_bytes())
        await self._is_ending.wait()
        stdin.close()
        if not await _wait_briefly(self._has_exited):
            signal_group(group_id, signal.SIGTERM)
            await _wait_briefly(self._has_exited)
        if not self._is_stop_requested:
            await _wait_briefly(self._is_output_closed)  # A response may still be in the pipe.


async def _wait_briefly(event: asyncio.Event) -> bool:
    """Return True if `event` is set within `STOP_TIMEOUT` seconds."""
    try:
        return await asyncio.wait_for(event.wait(), STOP_TIMEOUT)
    except TimeoutError:
        return False


def _describe_exit(return_code: int | None) -> str:
    if return_code is None:
        return "The server process closed its output."
    if return_code < 0:
        return f"The server process was killed by signal {-return_code}."
    return f"The server process exited with status {return_code}."
