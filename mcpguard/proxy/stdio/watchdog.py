"""A process that kills the servers' process groups when the proxy exits, even by SIGKILL.

The proxy runs this file as a script, so it imports only the standard library. Each line of its input is a process
group ID to add, or a negated one to remove. The kernel closes that input when the proxy exits.
"""

import contextlib
import os
import signal
import subprocess
import sys


class Watchdog:
    """The proxy's handle on the watchdog process, which starts on first use and restarts if it was killed."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._group_ids: set[int] = set()

    def add_group(self, group_id: int) -> None:
        self._group_ids.add(group_id)
        if self._process is not None and self._process.poll() is None:
            self._write_ids(group_id)
            return
        self.close()
        # In its own session, it survives a signal to the proxy's process group.
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            bufsize=0,
            env={name: value for name, value in os.environ.items() if name == "LD_LIBRARY_PATH"},
            start_new_session=True,
        )
        self._write_ids(*self._group_ids)

    def remove_group(self, group_id: int) -> None:
        self._group_ids.discard(group_id)
        self._write_ids(-group_id)

    def close(self) -> None:
        """End the watchdog process without killing any group."""
        if self._process is not None:
            with self._process as process:
                process.kill()
            self._process = None

    def _write_ids(self, *group_ids: int) -> None:
        if self._process is not None and self._process.stdin is not None:
            with contextlib.suppress(BrokenPipeError):
                self._process.stdin.write(b"".join(b"%d\n" % group_id for group_id in group_ids))


def signal_group(group_id: int, signal_number: int) -> None:
    """Send a signal to a process group, which may no longer exist."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group_id, signal_number)


def _kill_groups_at_eof() -> None:
    group_ids = set()
    for group_id in map(int, sys.stdin.buffer):
        if group_id > 0:
            group_ids.add(group_id)
        else:
            group_ids.discard(-group_id)
    for group_id in group_ids:
        signal_group(group_id, signal.SIGKILL)


if __name__ == "__main__":
    _kill_groups_at_eof()
