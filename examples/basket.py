"""A shopping basket on the stateless protocol: its id is a handle that only its owner can use.

Set MCPGUARD_SECRET, put in your own URLs, and run: uvicorn examples.basket:app
"""

import secrets

from cachetools import TTLCache
from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.server.transport_security import TransportSecuritySettings

from mcpguard import Guard, InvalidHandle, open_handle, seal_handle

HOUR = 3600

server = MCPServer("shop")
baskets = TTLCache(maxsize=10_000, ttl=HOUR)  # Replaces a database. It needs no owner column.


@server.tool()
async def create_basket() -> str:
    """Start an empty basket, which lasts an hour. Returns the basket_id that the other tools take."""
    key = secrets.token_urlsafe(9)
    baskets[key] = []
    return seal_handle(key, kind="basket", ttl=HOUR)


@server.tool()
async def add_item(basket_id: str, item: str) -> str:
    """Put an item in a basket."""
    get_items(basket_id).append(item)
    return f"Added {item}."


@server.tool()
async def show_basket(basket_id: str) -> list[str]:
    """List the items in a basket."""
    return get_items(basket_id)


def get_items(basket_id: str) -> list[str]:
    try:
        return baskets[open_handle(basket_id, kind="basket")]
    except InvalidHandle as error:
        raise ToolError(str(error)) from None  # The SDK hides the messages of other exceptions from the model.
    except KeyError:
        raise ToolError("This basket no longer exists. Create a new one.") from None


security = TransportSecuritySettings(allowed_hosts=["shop.example.com"])
app = Guard(
    server.streamable_http_app(transport_security=security),
    resource="https://shop.example.com/mcp",
    issuer="https://id.example.com",
)
