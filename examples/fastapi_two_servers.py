"""A FastAPI app with REST routes and two MCP servers. Run it with `uvicorn fastapi_two_servers:app`.

Each server is a separate resource, so a token for one is rejected by the other.
"""

from fastapi import FastAPI
from mcp.server import MCPServer
from mcp.server.transport_security import TransportSecuritySettings

from mcpguard import Guard, current_principal

app = FastAPI()
orders, billing = MCPServer("orders"), MCPServer("billing")


# Each guard covers only its mount. The app's other routes are unaffected.
@app.get("/products")
def list_products() -> list[str]:
    return ["tea", "coffee"]


@orders.tool()
def order(product: str) -> str:
    return f"Ordered {product} for {current_principal().subject}"


@billing.tool()
def balance() -> str:
    return f"{current_principal().subject} owes nothing"


security = TransportSecuritySettings(allowed_hosts=["mcp.example.com"])

for path, server in {"/orders": orders, "/billing": billing}.items():
    guard = Guard(
        server.streamable_http_app(transport_security=security),
        resource=f"https://mcp.example.com{path}/mcp",
        issuer="https://id.example.com",
        scopes=["mcp"],
    )
    guard.mount(app, path)
