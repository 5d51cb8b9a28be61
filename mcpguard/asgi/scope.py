"""Functions that read or copy an ASGI scope."""

from starlette.types import Scope

WELL_KNOWN_ROUTED_KEY = "mcpguard.well_known_routed"
"""Present in the scope if the app that mounts the guard also routes the root well-known paths to it."""
RESOURCE_KEY = "mcpguard.resource"
"""The policy's `resource`, in the scope that the app receives."""


def replace_headers(scope: Scope, changes: dict[bytes, bytes | None]) -> Scope:
    """Return a copy of `scope` with the headers in `changes` set. A value of None removes the header."""
    headers = [header for header in scope["headers"] if header[0] not in changes]
    for name, value in changes.items():
        if value is not None:
            headers.append((name, value))
    return {**scope, "headers": headers}


def get_route_path(scope: Scope) -> str:
    """Return the path that the app's router sees: `path` without the mount's `root_path`."""
    path: str = scope["path"]
    root_path = scope.get("root_path", "")
    return path[len(root_path) :] if root_path and f"{path}/".startswith(f"{root_path}/") else path
