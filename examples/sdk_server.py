"""A server on the MCP SDK, behind a guard. Run it with `uvicorn sdk_server:app`."""

from mcp.server import CacheHint, MCPServer
from mcp.server.transport_security import TransportSecuritySettings

from mcpguard import Guard, current_principal

server = MCPServer("orders", cache_hints={"tools/list": CacheHint(ttl_ms=60_000, scope="public")})


@server.tool()
def whoami() -> str:
    return current_principal().subject


# The SDK accepts only localhost unless the public host name is allowed.
security = TransportSecuritySettings(allowed_hosts=["mcp.example.com"])

app = Guard(
    server.streamable_http_app(transport_security=security),
    resource="https://mcp.example.com/mcp",
    issuer="https://id.example.com",
    scopes=["mcp"],
)
