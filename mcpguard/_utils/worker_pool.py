"""Worker processes that run pickled function calls with a timeout. A process starts when it is first needed.

`multiprocessing` and `anyio.to_process` are unsuitable, because their workers import the application's main module.
"""

import asyncio
import atexit
import contextlib
import functools
import os
import pickle
import subprocess
import sys
import threading
import weakref
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

MAX_WORKERS = 2
JOB_TIMEOUT = 10.0
"""Seconds after which a running job's process is killed."""
QUEUE_TIMEOUT = 20.0
"""Seconds for which a job may wait for a worker."""

_WORKER_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve_jobs; serve_jobs()"


class WorkerTimeout(Exception):
    """A job ran for more than `JOB_TIMEOUT` seconds."""


class WorkerUnavailable(Exception):
    """All workers are busy, or a worker process could not start or exited unexpectedly."""


class Outcome(NamedTuple):
    """A job's return value or exception. An exception is stored in parts, because not all of them can be unpickled."""

    value: Any = None
    error_parts: tuple[type[Exception], tuple[Any, ...], dict[str, Any]] | None = None

    @classmethod
    def from_error(cls, error: Exception) -> Outcome:
        return cls(None, (type(error), error.args, vars(error)))

    def unwrap(self) -> Any:
        """Return the job's return value, or raise its exception."""
        if self.error_parts is None:
            return self.value
        error_type, arguments, attributes = self.error_parts
        error = error_type.__new__(error_type, *arguments)
        vars(error).update(attributes)
        raise error


class _Pool:
    """Each thread owns one process and does its blocking I/O, so the pool is not tied to an event loop."""

    def __init__(self) -> None:
        self.executor = ThreadPoolExecutor(MAX_WORKERS, thread_name_prefix="mcpguard-worker")
        self.owner_locks = weakref.WeakValueDictionary[Hashable, asyncio.Lock]()
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        atexit.register(self.close)

    def run_job(self, job: bytes) -> Outcome:
        thread_id, has_timed_out = threading.get_ident(), threading.Event()
        try:
            process = self._get_process(thread_id)
        except OSError as error:
            return Outcome.from_error(WorkerUnavailable(f"a worker process could not start: {error}"))

        def kill_process() -> None:
            has_timed_out.set()
            process.kill()

        timer = threading.Timer(JOB_TIMEOUT, kill_process)
        timer.start()
        try:
            assert process.stdin and process.stdout
            pickle.dump(job, process.stdin)
            process.stdin.flush()
            outcome: Outcome = pickle.load(process.stdout)
        except OSError, EOFError, pickle.UnpicklingError:
            _stop_process(self._processes.pop(thread_id))
            if has_timed_out.is_set():
                return Outcome.from_error(WorkerTimeout())
            return Outcome.from_error(WorkerUnavailable(f"a worker process exited with status {process.returncode}"))
        finally:
            timer.cancel()
        return outcome

    def _get_process(self, thread_id: int) -> subprocess.Popen[bytes]:
        if thread_id in self._processes and self._processes[thread_id].poll() is not None:
            _stop_process(self._processes.pop(thread_id))
        if thread_id not in self._processes:
            command = [sys.executable, "-c", _WORKER_PROGRAM, *map(str, sys.path)]
            # A new session keeps Ctrl-C from reaching the worker, which exits when its standard input closes.
            self._processes[thread_id] = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
            )
        return self._processes[thread_id]

    def close(self) -> None:
        self.executor.shutdown(cancel_futures=True)
        while self._processes:
            _stop_process(self._processes.popitem()[1])


@functools.cache
def _get_pool(process_id: int) -> _Pool:
    """Return the pool of `process_id`. A forked process cannot use its parent's threads or pipes."""
    return _Pool()


def _stop_process(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(OSError), process:
        process.kill()
    process.wait()


async def run_in_worker(job: bytes, owner: Hashable) -> Outcome:
    """Run `job`, a pickled `(function, arguments)` tuple. Jobs with the same `owner` run one at a time."""
    pool = _get_pool(os.getpid())
    lock = pool.owner_locks.setdefault((asyncio.get_running_loop(), owner), asyncio.Lock())
    try:
        async with asyncio.timeout(QUEUE_TIMEOUT + JOB_TIMEOUT):
            await lock.acquire()
            future = pool.executor.submit(pool.run_job, job)
            result = asyncio.wrap_future(future)
            # The lock is held until the job ends, even if the request is cancelled first.
            result.add_done_callback(lambda _: lock.release())
            try:
                return await asyncio.shield(result)
            finally:
                future.cancel()
    except TimeoutError:
        return Outcome.from_error(WorkerUnavailable("all worker processes are busy"))


def serve_jobs() -> None:
    """Run the jobs on standard input until it closes. This is a worker process's entry point."""
    output, sys.stdout = sys.stdout.buffer, sys.stderr
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            pickle.dump(_execute_job(pickle.load(sys.stdin.buffer)), output)
            output.flush()


def _execute_job(job: bytes) -> Outcome:
    try:
        function, arguments = pickle.loads(job)
        return Outcome(function(*arguments))
    except Exception as error:
        return Outcome.from_error(error)
