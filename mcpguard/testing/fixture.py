"""The pytest fixture for a sandbox."""

from collections.abc import Callable, Iterator
from typing import Any, Literal

import anyio.from_thread
from starlette.types import ASGIApp
lazy import pytest

from ..guard import Guard
from .guard_sandbox import Sandbox, sandbox


def create_sandbox_fixture(
    guard: Guard | Callable[[], Guard],
    app: ASGIApp | None = None,
    *,
    scope: Literal["function", "class", "module", "package", "session"] = "session",
) -> Any:
    """Create a pytest fixture that yields a `Sandbox`. The variable that it is assigned to names the fixture.

    The sandbox runs in a thread with its own event loop, so the fixture works under any asynchronous test plugin.

    Args:
        guard: The guard under test, or a function that creates one each time the fixture starts.
        app: The app that `guard` is mounted in, if any.
        scope: The scope of the fixture. An SDK app starts only once, so a narrower scope needs a function as `guard`.

    Returns:
        The fixture.
    """

    def run_sandbox() -> Iterator[Sandbox]:
        instance = guard if isinstance(guard, Guard) else guard()
        with (
            anyio.from_thread.start_blocking_portal() as portal,
            portal.wrap_async_context_manager(sandbox(instance, app)) as running_sandbox,
        ):
            yield running_sandbox

    return pytest.fixture(run_sandbox, scope=scope)
