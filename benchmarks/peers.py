"""The same MCP server on the SDK and on FastMCP, with and without their own authentication."""

import jwt
from mcp.server import CacheHint, MCPServer
from mcp.server.auth.middleware.auth_context import AuthContextMiddleware
from mcp.server.auth.middleware.bearer_auth import BearerAuthBackend, RequireAuthMiddleware
from mcp.server.auth.provider import AccessToken
from mcp.server.auth.settings import AuthSettings
from mcp.server.transport_security import TransportSecuritySettings
from starlette.middleware.authentication import AuthenticationMiddleware
lazy from fastmcp import FastMCP
lazy from fastmcp.server.auth.providers.jwt import JWTVerifier
lazy from fastmcp.server.middleware.caching import ResponseCachingMiddleware

from benchmarks.apps import noop_app
from benchmarks.messages import DOCUMENT_URI, HOST, RESOURCE, TTL_MS

TOOL_COUNT = 50
DOCUMENT_SIZE = 2**20
LIST_METHODS = "tools/list", "prompts/list", "resources/list"


class PyJWTVerifier:
    """A token verifier for the SDK, which does not include one."""

    def __init__(self, issuer_url, public_key_pem):
        self._issuer_url = issuer_url
        self._key = jwt.Key.load(public_key_pem, "RS256")

    async def verify_token(self, token):
        claims = jwt.decode(token, self._key, ["RS256"], audience=RESOURCE, issuer=self._issuer_url)
        scopes = claims["scope"].split()
        return AccessToken(token=token, client_id=claims["client_id"], scopes=scopes, expires_at=claims["exp"])


def create_sdk_app(*, cache_scope="private", json_response=True, **server_options):
    """Return the SDK's server with cache hints, and without authentication unless `server_options` configure it."""
    hint = CacheHint(ttl_ms=TTL_MS, scope=cache_scope)
    hints = dict.fromkeys(("server/discover", *LIST_METHODS, "resources/read"), hint)
    server = MCPServer("benchmark", log_level="ERROR", cache_hints=hints, **server_options)
    _register_handlers(server)
    security = TransportSecuritySettings(allowed_hosts=[HOST, "127.0.0.1:*"])
    return server.streamable_http_app(json_response=json_response, transport_security=security)


def create_authenticated_sdk_app(issuer_url, public_key_pem):
    auth = AuthSettings(issuer_url=issuer_url, resource_server_url=RESOURCE, validate_token_resource=False)
    return create_sdk_app(token_verifier=PyJWTVerifier(issuer_url, public_key_pem), auth=auth)


def create_authenticated_fastmcp_app(issuer_url, public_key_pem):
    cache = ResponseCachingMiddleware(max_item_size=4 * DOCUMENT_SIZE)
    server = FastMCP("benchmark", auth=_create_fastmcp_verifier(issuer_url, public_key_pem), middleware=[cache])
    _register_handlers(server)
    return server.http_app(json_response=True, host_origin_protection=False)


PEER_FACTORIES = {"SDK": create_authenticated_sdk_app, "FastMCP": create_authenticated_fastmcp_app}


def create_authentication_only_apps(issuer):
    """Return each peer's authentication middleware around `noop_app`, by the peer's name."""
    protected_app = AuthContextMiddleware(RequireAuthMiddleware(noop_app, []))
    verifier_factories = {"SDK": PyJWTVerifier, "FastMCP": _create_fastmcp_verifier}
    return {
        name: AuthenticationMiddleware(protected_app, BearerAuthBackend(factory(issuer.url, issuer.public_key_pem)))
        for name, factory in verifier_factories.items()
    }


def _create_fastmcp_verifier(issuer_url, public_key_pem):
    return JWTVerifier(public_key=public_key_pem, issuer=issuer_url, audience=RESOURCE)


def _register_handlers(server):
    async def search_records(
        query: str, limit: int = 10, offset: int = 0, order: str = "newest", include_archived: bool = False
    ) -> str:
        return query

    for index in range(TOOL_COUNT):
        description = f"Search collection {index} for the records that match a query, and return one page of them."
        server.tool(name=f"search_{index}", description=description)(search_records)
    document = "0123456789abcdef" * (DOCUMENT_SIZE // 16)
    server.resource(DOCUMENT_URI, name="document")(lambda: document)
