"""Mounting a guarded server in a Starlette or FastAPI app."""

from collections.abc import Iterable

from starlette.applications import Starlette
from starlette.routing import Match, Mount, Route
from starlette.types import ASGIApp, Receive, Scope, Send

from .lifespan import combine_lifespans
from .scope import WELL_KNOWN_ROUTED_KEY, get_route_path


def mount_guard(
    guard: ASGIApp, host: Starlette, path: str, well_known_paths: Iterable[str], *, is_endpoint: bool
) -> None:
    """Mount `guard` at `path` in `host`, route `well_known_paths` to it, and run its lifespan with the host's.

    `is_endpoint` means that `path` itself is the MCP endpoint.
    """

    async def call_guard(scope: Scope, receive: Receive, send: Send) -> None:
        await guard({**scope, WELL_KNOWN_ROUTED_KEY: True}, receive, send)

    host.router.routes.append((_EndpointMount if is_endpoint else Mount)(path, call_guard))
    # These routes come first, so that a catch-all route of the host cannot shadow them.
    host.router.routes[:0] = [Route(route_path, guard, include_in_schema=False) for route_path in well_known_paths]
    host.router.lifespan_context = combine_lifespans(host.router.lifespan_context, guard)


class _EndpointMount(Mount):
    """A mount that serves both `/mcp` and `/mcp/`. Starlette's redirect has the wrong URL behind a proxy."""

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        if get_route_path(scope) != self.path:
            return super().matches(scope)
        path_with_slash = {"path": scope["path"] + "/"}
        match, child_scope = super().matches({**scope, **path_with_slash})
        return match, {**child_scope, **path_with_slash}
