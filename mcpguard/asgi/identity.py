"""Exposing the principal to the app: `current_principal()`, Starlette's `request.user`, and the MCP SDK."""

import contextlib
import functools
from contextvars import ContextVar
from typing import Any

from starlette.authentication import AuthCredentials, BaseUser, UnauthenticatedUser
from starlette.types import ASGIApp, Receive, Scope, Send

from ..oauth.principal import Principal
from . import sdk_compat
from .context import RequestContext, get_context
from .scope import RESOURCE_KEY

_context: ContextVar[RequestContext | None] = ContextVar("mcpguard_context", default=None)


def current_principal() -> Principal | None:
    """Return the authenticated identity of the request that is being served.

    Returns:
        The `Principal`, or None if the request is anonymous or no request is being served.
    """
    context = get_current_context()
    return None if context is None else context.principal


def get_current_context() -> RequestContext | None:
    """Return the context of the request that the app is serving, or None outside a request."""
    # `scope["user"]` is not used, because an app with its own authentication replaces it.
    return get_context(sdk_compat.get_session_request_scope()) or _context.get()


class User(BaseUser, AuthCredentials):
    """The value of `scope["user"]` and `scope["auth"]`, with the attributes that Starlette and the SDK read."""

    def __init__(self, principal: Principal, authorization_header: bytes, resource: str) -> None:
        self.principal = principal
        self._authorization_header = authorization_header
        self._resource = resource

    @property
    def is_authenticated(self) -> bool:
        return True

    @property
    def display_name(self) -> str:
        return self.principal.subject

    @property
    def identity(self) -> str:
        return self.principal.subject

    username = display_name

    @property
    def scopes(self) -> list[str]:  # type: ignore[override]
        return sorted(self.principal.scopes)

    @property
    def access_token(self) -> Any:
        user = sdk_compat.get_session_request_scope().get("user")
        return (user if isinstance(user, User) else self)._access_token

    @functools.cached_property
    def _access_token(self) -> Any:
        principal = self.principal
        return sdk_compat.create_access_token(
            token=self._authorization_header.partition(b" ")[2].strip().decode("latin-1"),
            client_id=principal.client or principal.subject,
            scopes=self.scopes,
            expires_at=None if principal.expiry is None else int(principal.expiry),
            resource=self._resource,
            subject=principal.subject,
            claims={"iss": principal.issuer, **principal.claims},
        )


class ExposePrincipal:
    """ASGI middleware that puts the principal in the scope and in context variables. The SDK reads both."""

    def __init__(self, app: ASGIApp, resource: str) -> None:
        self.app = app
        self._resource = resource

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[RESOURCE_KEY] = self._resource
        context = get_context(scope)
        authentication = context and context.authentication
        sdk_variable = sdk_compat.get_auth_context_var()
        user = None
        if authentication and authentication.token:
            principal = authentication.token.principal
            user_class = sdk_compat.derive_sdk_user_class(User) if sdk_variable else User
            user = user_class(principal, authentication.authorization_header, self._resource)
            scope["user"] = scope["auth"] = user
        elif authentication:
            scope["user"], scope["auth"] = UnauthenticatedUser(), AuthCredentials()
        # None is set too: a server may start a request in the context of the connection's previous request.
        with _context.set(context), sdk_variable.set(user) if sdk_variable else contextlib.nullcontext():
            await self.app(scope, receive, send)
