"""The guard in a Starlette app's list of middleware. Run it with `uvicorn as_middleware:app`."""

from mcp.server import CacheHint, MCPServer
from mcp.server.transport_security import TransportSecuritySettings
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.routing import Mount

from mcpguard import Guard, Policy, current_principal

server = MCPServer("orders", cache_hints={"tools/list": CacheHint(ttl_ms=60_000)})


@server.tool()
def whoami() -> str:
    return current_principal().subject


# Starlette instantiates middleware lazily. Creating the Policy here validates it at import time.
policy = Policy(resource="https://mcp.example.com/mcp", issuers=[{"url": "https://id.example.com"}], scopes=["mcp"])
security = TransportSecuritySettings(allowed_hosts=["mcp.example.com"])

app = Starlette(
    routes=[Mount("/", server.streamable_http_app(transport_security=security))],
    middleware=[Middleware(GZipMiddleware), Middleware(Guard, policy=policy)],
    lifespan=lambda app: server.session_manager.run(),
)
