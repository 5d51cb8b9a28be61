"""An httpx2 transport that acts as an authorization server and as any number of protected MCP servers."""

import secrets

import httpx2

from benchmarks.messages import RESOURCE, create_tool_call
from mcpguard.client import ClientCredentials, OAuth, OAuthClient

ISSUER_URL = "https://id.example.com"
OAUTH_CLIENT = OAuthClient(issuer=ISSUER_URL, id="benchmark", secret="unused")

_ISSUER_METADATA = {
    "issuer": ISSUER_URL,
    "authorization_endpoint": f"{ISSUER_URL}/authorize",
    "token_endpoint": f"{ISSUER_URL}/token",
    "response_types_supported": ["code"],
    "code_challenge_methods_supported": ["S256"],
}
_REQUEST_BODY = create_tool_call("").body


def _handle_request(request):
    url = request.url
    if url.path == "/mcp":
        if "authorization" in request.headers:
            return httpx2.Response(200)
        return httpx2.Response(401, headers={"www-authenticate": "Bearer"})
    if url.path == "/token":
        document = {"access_token": secrets.token_urlsafe(600), "token_type": "Bearer", "expires_in": 3600}
    elif "oauth-protected-resource" in url.path:
        document = {"resource": f"https://{url.host}/mcp", "authorization_servers": [ISSUER_URL]}
    else:
        document = _ISSUER_METADATA
    return httpx2.Response(200, json=document)


TRANSPORT = httpx2.MockTransport(_handle_request)
_HTTP = httpx2.AsyncClient(transport=TRANSPORT)


def create_oauth(token_directory, server_url=RESOURCE):
    # `allow_private` skips the DNS lookup that the SSRF check would make for these mock hosts.
    options = {"tokens": str(token_directory), "transport": TRANSPORT, "allow_private": True}
    return OAuth(server_url, login=ClientCredentials(), client=OAUTH_CLIENT, **options)


async def send_authorized_request(auth, server_url=RESOURCE):
    response = await _HTTP.post(server_url, content=_REQUEST_BODY, auth=auth)
    response.raise_for_status()
