"""Roles that follow the tools' annotations. Run it with `uvicorn roles:app`."""

from mcp.server import MCPServer
from mcp.server.transport_security import TransportSecuritySettings
from mcp.types import ToolAnnotations

from mcpguard import Guard

server = MCPServer("notes")
notes = {"welcome": "Hello."}


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def read_note(title: str) -> str:
    return notes.get(title, "")


@server.tool(annotations=ToolAnnotations(destructive_hint=True))
def delete_note(title: str) -> str:
    return notes.pop(title, "")


app = Guard(
    server.streamable_http_app(transport_security=TransportSecuritySettings(allowed_hosts=["mcp.example.com"])),
    resource="https://mcp.example.com/mcp",
    issuer="https://id.example.com",
    unmatched="deny",
    roles=[
        {"name": "reader", "tools": ["*"], "when": "tool.annotations.readOnlyHint"},
        {"name": "editor", "tools": ["*"], "when": '"editors" in claims.groups'},
    ],
)
