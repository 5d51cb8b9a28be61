"""A web app whose users each connect their own account at an MCP server.

Set MCPGUARD_SECRET, MCP_URL, APP_URL and STORE (redis://... or sqlite:///...), and run any number of
`uvicorn client_web:app`.
"""

import os
import secrets

from mcp import Client
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.routing import Route

from mcpguard.client import Callback, WebLogin

MCP_URL = os.environ["MCP_URL"]

logins = WebLogin(f"{os.environ['APP_URL']}/callback", store=os.environ["STORE"], client_name="Example app")


def log_in() -> Response:
    """Replace this with the app's own login. Here each browser is one user with an unguessable id."""
    response = RedirectResponse("/")
    response.set_cookie("user", secrets.token_urlsafe(32), httponly=True)
    return response


async def list_tools(request: Request) -> Response:
    if not (user := request.cookies.get("user")):
        return log_in()
    # For a user without tokens this raises LoginRequired, which Callback turns into the redirect.
    async with Client(MCP_URL, auth=logins.auth(MCP_URL, user)) as client:
        return JSONResponse([tool.name for tool in (await client.list_tools()).tools])


async def handle_callback(request: Request) -> Response:
    # This runs only once the tokens are stored. request.state.login identifies the user.
    return RedirectResponse(request.state.login.return_to)


app = Starlette(
    routes=[Route("/", list_tools), Route("/callback", handle_callback)],
    middleware=[Middleware(Callback, logins, current_user=lambda request: request.cookies.get("user"))],
)
