"""A tool that calls another API as the user. Set ORDERS_SECRET, and run it with `uvicorn downstream_api:app`."""

from pathlib import Path

import httpx2
from mcp.server import MCPServer
from mcp.server.transport_security import TransportSecuritySettings

from mcpguard import Guard, get_downstream_token

server = MCPServer("orders")


@server.tool()
async def list_orders() -> str:
    token = await get_downstream_token("orders")
    async with httpx2.AsyncClient(headers={"authorization": f"Bearer {token}"}) as http:
        response = await http.get("https://api.example.com/orders")
    return response.raise_for_status().text


security = TransportSecuritySettings(allowed_hosts=["mcp.example.com"])
policy = Path(__file__).parents[1] / "policies/downstream.toml"

app = Guard(server.streamable_http_app(transport_security=security), policy)
