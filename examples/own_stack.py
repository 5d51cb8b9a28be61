"""A manually built stack that includes a custom middleware. Run it with `uvicorn own_stack:app`."""

from mcp.server import CacheHint, MCPServer
from mcp.server.transport_security import TransportSecuritySettings
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from mcpguard import Policy, current_principal
from mcpguard.middleware import Authenticate, Bind, Cache, Metadata, Origin, Protocol

server = MCPServer("orders", cache_hints={"tools/list": CacheHint(ttl_ms=60_000, scope="public")})
suspended = {"mallory"}


@server.tool()
def whoami() -> str:
    return current_principal().subject


class RejectSuspendedUsers:
    """Wrapped by Authenticate, which sets the principal. Wraps Cache, so that it also runs on a cache hit."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        principal = current_principal()
        if principal and principal.subject in suspended:
            await PlainTextResponse("This account is suspended.", 403)(scope, receive, send)
        else:
            await self.app(scope, receive, send)


policy = Policy(resource="https://mcp.example.com/mcp", issuers=[{"url": "https://id.example.com"}], scopes=["mcp"])

# From innermost to outermost.
app = server.streamable_http_app(transport_security=TransportSecuritySettings(allowed_hosts=["mcp.example.com"]))
app = Cache(app, max_size="16MB")
app = Bind(app, policy)
app = Protocol(app, policy)
app = RejectSuspendedUsers(app)
app = Authenticate(app, policy)
app = Metadata(app, policy)
app = Origin(app, policy)
