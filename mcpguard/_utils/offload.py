"""Running pure, CPU-bound functions without blocking the event loop.

A function runs inline while it stays within a small time budget, and otherwise runs again in a worker process. A thread
would not help, because the native CEL, JSON Schema and regular expression libraries hold the GIL.
"""

import marshal
import pickle
import time
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from typing import Any

lazy from .worker_pool import Outcome, run_in_worker

INLINE_BUDGET = 0.010
"""The CPU time, in seconds, that one attempt may use on the event loop."""

_UNMETERED_TIME = 0.001
"""The elapsed time, in seconds, before `INLINE_BUDGET` starts."""


class BudgetExceeded(Exception):
    """The inline budget is spent. `call_or_offload` detects this even if a library discards the exception."""


class _OffloadRequest(BaseException):
    """Unwinds to `run_with_offloading`. It is not an `Exception`, so that no intermediate caller handles it."""


class _Attempt:
    __slots__ = ("cpu_deadline", "is_over_budget", "next_check_time", "outcomes", "results")

    def __init__(self, outcomes: dict[bytes, Outcome], results: dict[Hashable, Any]) -> None:
        self.outcomes = outcomes
        self.results = results
        self.next_check_time = time.perf_counter() + _UNMETERED_TIME
        self.cpu_deadline = 0.0
        self.is_over_budget = False


class _PlainData:
    """Pickles as `value`, a dict of built-in types. `marshal` is several times faster for a large one."""

    def __init__(self, value: dict[Any, Any]) -> None:
        self._value = value

    def __reduce__(self) -> tuple[Callable[[bytes], Any], tuple[bytes]]:
        # The output of later versions depends on reference counts, so a repeated job would not be recognized.
        return marshal.loads, (marshal.dumps(self._value, 2),)


_current_attempt = ContextVar[_Attempt | None]("mcpguard_offload_attempt", default=None)


async def run_with_offloading[T, *Arguments](
    function: Callable[[*Arguments], T], *arguments: *Arguments, owner: Hashable = None
) -> T:
    """Return `function(*arguments)`, and run each expensive `call_or_offload` within it in a worker process.

    `function` is called again after each offloaded call, so it must have no side effects. Calls with the same `owner`
    use one worker at a time, so that one user cannot occupy all workers.
    """
    outcomes: dict[bytes, Outcome] = {}
    results: dict[Hashable, Any] = {}
    while True:
        token = _current_attempt.set(_Attempt(outcomes, results))
        try:
            return function(*arguments)
        except _OffloadRequest as request:
            job = request.args[0]
        finally:
            _current_attempt.reset(token)
        outcomes[job] = await run_in_worker(job, owner)


async def run_inline_or_in_worker[T, *Arguments](
    function: Callable[[*Arguments], T], *arguments: *Arguments, owner: Hashable = None
) -> T:
    """Like `run_with_offloading` for a single `call_or_offload`, which need not be repeated after it is offloaded."""
    token = _current_attempt.set(_Attempt({}, {}))
    try:
        return call_or_offload(function, *arguments)
    except _OffloadRequest as request:
        job = request.args[0]
    finally:
        _current_attempt.reset(token)
    result: T = (await run_in_worker(job, owner)).unwrap()
    return result


def call_or_offload[T, *Arguments](function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    """Return `function(*arguments)`. `function` must be pure, picklable, and check `has_budget` before costly steps.

    A dict in `arguments` may contain only built-in types. Outside `run_with_offloading`, the budget is unlimited.

    Raises:
        WorkerTimeout: The call exceeded the time limit of a worker process.
        WorkerUnavailable: No worker process could run the call.
    """
    attempt = _current_attempt.get()
    if attempt is None:
        return function(*arguments)
    job = _serialize_job(function, arguments) if attempt.outcomes else None
    if job in attempt.outcomes:
        result: T = attempt.outcomes[job].unwrap()
        return result
    try:
        result = function(*arguments)
        if not attempt.is_over_budget:
            return result
    except Exception:
        if not attempt.is_over_budget:
            raise
    raise _OffloadRequest(job or _serialize_job(function, arguments))


def call_once[T, *Arguments](key: Hashable, function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    """Return `function(*arguments)`. A repetition by `run_with_offloading` reuses the result for `key`."""
    attempt = _current_attempt.get()
    if attempt is None:
        return function(*arguments)
    if key not in attempt.results:
        attempt.results[key] = function(*arguments)
    result: T = attempt.results[key]
    return result


def has_budget(estimated_seconds: float) -> bool:
    """Return whether a step of `estimated_seconds` may run. If not, the current function's result is discarded."""
    attempt = _current_attempt.get()
    if attempt is None:
        return True
    # Reading the CPU clock is a system call. CPU time cannot exceed elapsed time, so most steps need no reading.
    now = time.perf_counter()
    if now + estimated_seconds > attempt.next_check_time and not attempt.is_over_budget:
        cpu_time = time.thread_time()
        attempt.cpu_deadline = attempt.cpu_deadline or cpu_time + INLINE_BUDGET
        attempt.next_check_time = now + attempt.cpu_deadline - cpu_time
        attempt.is_over_budget = cpu_time + estimated_seconds > attempt.cpu_deadline
    return not attempt.is_over_budget


def require_budget(estimated_seconds: float) -> None:
    """Raise `BudgetExceeded` unless `has_budget(estimated_seconds)`."""
    if not has_budget(estimated_seconds):
        raise BudgetExceeded


def _serialize_job(function: Callable[..., Any], arguments: tuple[Any, ...]) -> bytes:
    return pickle.dumps((function, [_PlainData(item) if type(item) is dict else item for item in arguments]))
