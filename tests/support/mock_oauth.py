"""A server and an issuer with public host names, which exist only in a mock transport and a stubbed resolver."""

import httpx2
import pytest

from mcpguard.client import Browser, ClientCredentials, OAuthClient
from mcpguard.oauth import ssrf
from tests.support.logins import create_http_client

SERVER = "https://mcp.test/mcp"
ISSUER = "https://id.test"
ADDRESSES = {
    "mcp.test": "93.184.216.34",
    "id.test": "93.184.216.35",
    "id2.test": "93.184.216.36",
    "intranet.test": "10.0.0.1",
}
MACHINE_AUTH_OPTIONS = {"login": ClientCredentials(), "client": OAuthClient(issuer=ISSUER, id="robot", secret="hush")}


class MockOAuthEnvironment:
    """A mock server and its issuer. Tests override the attributes to change the responses."""

    def __init__(self):
        self.transport = httpx2.MockTransport(self.handle_request)
        self.resource = {"resource": SERVER, "authorization_servers": [ISSUER]}
        self.issuer = {
            "issuer": ISSUER,
            "authorization_endpoint": f"{ISSUER}/authorize",
            "token_endpoint": f"{ISSUER}/token",
            "registration_endpoint": f"{ISSUER}/register",
            "code_challenge_methods_supported": ["S256"],
        }
        self.challenge = "Bearer"
        self.serve = lambda request: httpx2.Response(200)
        self.token = lambda: httpx2.Response(200, json={"access_token": f"token-{len(self.requests)}"})
        self.register = lambda: httpx2.Response(201, json={"client_id": "new"})
        self.connection = {}
        self.requests = []
        self.logins = []

    def handle_request(self, request):
        self.requests.append(request)
        path = request.url.path
        if path == "/mcp" and "authorization" not in request.headers:
            return httpx2.Response(401, headers={"www-authenticate": self.challenge}, extensions=self.connection)
        if "oauth-protected-resource" in path:
            return httpx2.Response(200, json=self.resource)
        if "oauth-authorization-server" in path:
            return httpx2.Response(200, json=self.issuer)
        if path == "/register":
            return self.register()
        return self.token() if path == "/token" else self.serve(request)

    def get_requests(self, path):
        return [request for request in self.requests if request.url.path == path]

    def get_forms(self, path="/token"):
        return [dict(httpx2.QueryParams(request.content.decode())) for request in self.get_requests(path)]

    async def consent(self, url):
        self.logins.append(query := httpx2.URL(url).params)
        async with create_http_client() as browser:
            await browser.get(query["redirect_uri"], params={"code": "code", "state": query["state"]})

    async def post(self, auth, url=SERVER, **options):
        return await httpx2.AsyncClient(transport=self.transport, auth=auth).post(url, **options)


@pytest.fixture
def mock_oauth(monkeypatch):
    async def resolve(host):
        return [ADDRESSES.get(host, host)]

    monkeypatch.setattr(ssrf, "resolve_host", resolve)
    return MockOAuthEnvironment()


@pytest.fixture
def create_machine_auth(mock_oauth, new_auth):
    return lambda server=SERVER, **options: new_auth(
        server, transport=mock_oauth.transport, **MACHINE_AUTH_OPTIONS | options
    )


@pytest.fixture
def create_browser_auth(mock_oauth, new_auth):
    return lambda **options: new_auth(
        SERVER, transport=mock_oauth.transport, login=Browser(mock_oauth.consent), **options
    )
