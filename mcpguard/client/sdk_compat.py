"""Integration with the MCP SDK's client. It uses private names, so they are looked up and never imported."""

import functools
import sys
from contextlib import AbstractContextManager, nullcontext

import httpx2


def is_login_allowed(request: httpx2.Request) -> bool:
    """Return False if the SDK marked `request` as non-interactive, as it does when it ends a session on Ctrl-C."""
    return not request.extensions.get("mcp.no_interactive_login")


def pause_request_timeout() -> AbstractContextManager[None]:
    """Return a context manager that pauses the timeout of the SDK's current request.

    The SDK falls back to the legacy protocol if `server/discover` takes ten seconds, and a login often takes longer.
    """
    return getattr(sys.modules.get("mcp.shared._request_clock"), "waiting_on_a_person", nullcontext)()


def has_undetectable_connect_timeout() -> bool:
    """Return True if Strands is in use. When its timeout expires, it fails without cancelling the request."""
    return "strands.tools.mcp" in sys.modules


def get_httpx_compatible_class(auth_class: type) -> type:
    """Return a subclass of `auth_class` and `httpx.Auth`, which `mcp` 1.x requires, if httpx has been imported."""
    httpx_auth_class = getattr(sys.modules.get("httpx"), "Auth", auth_class)
    return auth_class if issubclass(auth_class, httpx_auth_class) else _create_subclass((auth_class, httpx_auth_class))


@functools.cache
def _create_subclass(bases: tuple[type, ...]) -> type:
    return type(bases[0].__name__, bases, {"__module__": bases[0].__module__})
