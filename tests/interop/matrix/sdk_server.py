"""A server on the Python SDK with a cache hint. It is served with and without legacy sessions."""

from mcp.server import CacheHint, MCPServer


def create_server():
    server = MCPServer("notes", cache_hints={"tools/list": CacheHint(ttl_ms=600_000, scope="public")})

    @server.tool()
    def read_note(title: str) -> str:
        return f"Read {title}"

    @server.tool()
    def delete_note(title: str) -> str:
        return f"Deleted {title}"

    @server.tool()
    def delete_all_notes() -> str:
        return "Deleted all notes"

    return server


app = create_server().streamable_http_app()
sessionless_app = create_server().streamable_http_app(stateless_http=True, json_response=True)
