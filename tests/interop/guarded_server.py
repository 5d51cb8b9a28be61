"""The same small server on each framework, behind a guard. Usage: guarded_server.py FRAMEWORK PORT ISSUER

Each factory imports its own framework, because `mcp` 1.x is installed in a separate environment.
"""

import json
import sys

import uvicorn

from mcpguard import Guard, current_principal


def add_tools(server, get_access_token):
    def describe_principal():
        principal, token = current_principal(), get_access_token()
        return json.dumps(
            {
                "principal": [principal.subject, principal.client, sorted(principal.scopes)],
                "access_token": [token.subject, token.client_id, sorted(token.scopes)],
            }
        )

    @server.tool()
    async def whoami() -> str:
        return describe_principal()

    @server.tool()
    def whoami_sync() -> str:
        return describe_principal()

    @server.resource("greeting://me")
    def greeting() -> str:
        return f"Hello, {current_principal().subject}"


def create_mcp_2_app():
    from mcp.server import CacheHint, MCPServer
    from mcp.server.auth.middleware.auth_context import get_access_token

    server = MCPServer("mcp-2", cache_hints={"resources/read": CacheHint(ttl_ms=60_000)})
    add_tools(server, get_access_token)
    return server.streamable_http_app()


def create_fastmcp_app():
    from fastmcp import FastMCP
    from fastmcp.server.dependencies import get_access_token

    server = FastMCP("fastmcp", cache_ttl=60)
    add_tools(server, get_access_token)
    return server.http_app()


def create_mcp_1_app(**options):
    from mcp.server.auth.middleware.auth_context import get_access_token
    from mcp.server.fastmcp import FastMCP

    server = FastMCP("mcp-1", **options)
    add_tools(server, get_access_token)
    return server.streamable_http_app()


def create_mcp_1_with_auth_app():
    """Return an app that still has its own verifier, which accepts any token and determines the SDK's access token."""
    from mcp.server.auth.provider import AccessToken
    from mcp.server.auth.settings import AuthSettings

    class Verifier:
        async def verify_token(self, token):
            return AccessToken(token=token, client_id="anyone", scopes=[])

    return create_mcp_1_app(token_verifier=Verifier(), auth=AuthSettings(issuer_url=issuer, resource_server_url=None))


if __name__ == "__main__":
    framework, port, issuer = sys.argv[1:]
    app = globals()[f"create_{framework}_app"]()
    guard = Guard(app, resource=f"http://127.0.0.1:{port}/mcp", issuer=issuer, scopes=["mcp"])
    uvicorn.run(guard, port=int(port), timeout_graceful_shutdown=1)
