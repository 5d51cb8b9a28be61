"""Only the cache, inside the SDK's own authentication. Run it with `uvicorn cache_alone:app`."""

import asyncio

import jwt
from mcp.server import CacheHint, MCPServer
from mcp.server.auth.middleware.auth_context import get_access_token
from mcp.server.auth.provider import AccessToken
from mcp.server.auth.settings import AuthSettings
from mcp.server.transport_security import TransportSecuritySettings
from starlette.middleware import Middleware

from mcpguard.middleware import Cache

RESOURCE, ISSUER = "https://mcp.example.com/mcp", "https://id.example.com"


class Verifier:
    """Represents the token verifier that the server already has."""

    keys = jwt.PyJWKClient(f"{ISSUER}/jwks")

    async def verify_token(self, token: str) -> AccessToken | None:
        try:
            key = await asyncio.to_thread(self.keys.get_signing_key_from_jwt, token)
            claims = jwt.decode(token, key, ["RS256"], {"require": ["exp"]}, audience=RESOURCE, issuer=ISSUER)
        except jwt.PyJWTError:
            return None
        scopes = claims.get("scope", "").split()
        return AccessToken(token=token, client_id=claims["client_id"], subject=claims["sub"], scopes=scopes)


server = MCPServer(
    "orders",
    token_verifier=Verifier(),
    auth=AuthSettings(
        issuer_url=ISSUER, resource_server_url=RESOURCE, required_scopes=["mcp"], validate_token_resource=False
    ),
    cache_hints={"tools/list": CacheHint(ttl_ms=60_000, scope="public")},
)


@server.tool()
def whoami() -> str:
    return get_access_token().subject


app = server.streamable_http_app(transport_security=TransportSecuritySettings(allowed_hosts=["mcp.example.com"]))
# The last middleware is innermost. `add_middleware` would place Cache outside authentication, where it is inactive.
app.user_middleware.append(Middleware(Cache, max_size="16MB"))
