"""API keys for scripts, alongside OAuth for users. The same rules apply to both.

API_KEYS='{"<sha256 of the key, in hex>": "nightly-report"}' uvicorn examples.api_keys:app
"""

import hashlib
import json
import os

from mcp.server import MCPServer
from mcp.server.transport_security import TransportSecuritySettings

from mcpguard import Guard, Principal, current_principal


class ApiKeys:
    prefix = "key_"

    def __init__(self, owners: dict[str, str]) -> None:
        # Indexed by digest, so that neither a copy of the table nor the lookup time reveals a key.
        self._owners = owners

    async def verify(self, token: str) -> Principal | None:
        owner = self._owners.get(hashlib.sha256(token.encode()).hexdigest())
        return Principal(issuer="api-keys", subject=owner, scopes=["mcp"]) if owner else None


server = MCPServer("reports")


@server.tool()
def whoami() -> str:
    principal = current_principal()
    return f"{principal.subject} of {principal.issuer}"


app = Guard(
    server.streamable_http_app(transport_security=TransportSecuritySettings(allowed_hosts=["mcp.example.com"])),
    resource="https://mcp.example.com/mcp",
    issuer="https://id.example.com",
    scopes=["mcp"],
    verifiers=[ApiKeys(json.loads(os.environ.get("API_KEYS", "{}")))],
)
