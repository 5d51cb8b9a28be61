"""A real SDK server, whose tools return the principal's email address and scopes."""

from mcp.server import MCPServer

from mcpguard import current_principal


def create_sdk_app(path="/mcp"):
    def describe_principal() -> str:
        principal = current_principal()
        return " ".join([principal.claims["email"], *sorted(principal.scopes)])

    server = MCPServer("files", log_level="ERROR")
    for name in "read", "write":
        server.tool(name=name)(describe_principal)
    return server.streamable_http_app(streamable_http_path=path)
