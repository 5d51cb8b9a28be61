"""Access to the internals of the MCP SDK's server.

The SDK is looked up in `sys.modules` and never imported, because the app may not use it.
"""

import functools
import sys
from contextvars import ContextVar
from typing import Any

from starlette.types import Scope

_AUTH_CONTEXT_MODULE = "mcp.server.auth.middleware.auth_context"
_TOOL_ERROR_MODULES = ("fastmcp.exceptions", "mcp.server.mcpserver.exceptions")


def get_auth_context_var() -> ContextVar[Any] | None:
    """Return the variable that the SDK's `get_access_token()` reads, or None if the SDK is not loaded."""
    return getattr(sys.modules.get(_AUTH_CONTEXT_MODULE), "auth_context_var", None)


@functools.cache
def derive_sdk_user_class[T](user_class: type[T]) -> type[T]:
    """Return a subclass of `user_class` that passes the SDK's `isinstance(user, AuthenticatedUser)` checks."""
    return type(user_class.__name__, (user_class, sys.modules[_AUTH_CONTEXT_MODULE].AuthenticatedUser), {})


def derive_tool_error_class(error_class: type[Exception]) -> type[Exception]:
    """Return a subclass of `error_class` that is also the `ToolError` of each server framework that is loaded."""
    tool_errors = (getattr(sys.modules.get(name), "ToolError", None) for name in _TOOL_ERROR_MODULES)
    bases: Any = (error_class, *filter(None, tool_errors))
    return _derive_class(bases)


@functools.cache
def _derive_class(bases: tuple[type[Exception], ...]) -> type[Exception]:
    base, *other_bases = bases
    missing_bases = tuple(other for other in dict.fromkeys(other_bases) if not issubclass(base, other))
    return type(base.__name__, (base, *missing_bases), {"__module__": base.__module__}) if missing_bases else base


def create_access_token(**fields: Any) -> Any:
    """Return the SDK's `AccessToken` with these fields."""
    return sys.modules["mcp.server.auth.provider"].AccessToken(**fields)


def get_session_request_scope() -> Scope:
    """Return the scope of the request that an `mcp` 1.x session is serving, or an empty scope.

    `mcp` 1.x runs a whole session in the `contextvars` context of its first request, so our own context variables
    hold that request's principal there.
    """
    request_context = getattr(sys.modules.get("mcp.server.lowlevel.server"), "request_ctx", None)
    request = getattr(request_context and request_context.get(None), "request", None)
    return getattr(request, "scope", {})
