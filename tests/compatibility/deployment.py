"""The deployment that a release runs in to write fixtures, and that the current code runs in to read them.

The constants and policies are inputs of stored keys and digests: changing one invalidates the existing fixtures.
"""

import asyncio
import base64
import hashlib
import re
import secrets
import time
from contextlib import asynccontextmanager
from unittest import mock
from urllib.parse import parse_qsl

import httpx2
import jwt
from cryptography.hazmat.primitives.asymmetric import ec
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.responses import JSONResponse
from starlette.routing import Route

from mcpguard import Guard, InvalidHandle, open_handle, seal_handle
from mcpguard.client import Callback, ClientCredentials, OAuth, OAuthClient, StoredOnly, WebLogin

SECRET = "compatibility-tests-only-0123456789abcdef"
ISSUER = "https://id.example.com"
RESOURCE = "https://mcp.example.com/mcp"
BROKER_RESOURCE = "https://broker.example.com/mcp"
REMOTE_RESOURCE = "https://remote.example.com/mcp"
WEB_REDIRECT_URI = "https://app.example.com/callback"
CLIENT_REDIRECT_URI = "https://client.example.com/callback"
CODE_VERIFIER = "v" * 43
PROTOCOL_VERSION = "2026-07-28"
RATE_LIMIT = 20
RATE_LIMITED_TOOLS = ("subject", "client", "all")
"""Each of these tools has a limit with its own name as `per`."""
DELETE_PARAMS = {"name": "delete_file", "arguments": {"path": "/café.txt", "force": True}}
READ_PARAMS = {"uri": "file:///notes.txt"}

_ISSUER_KEY = ec.derive_private_key(1001, ec.SECP256R1())
_DPOP_KEY = ec.derive_private_key(1002, ec.SECP256R1())


def create_environment(*, has_secret=True):
    """Return the environment variables of the deployment."""
    return {"UPSTREAM_SECRET": "upstream-secret"} | ({"MCPGUARD_SECRET": SECRET} if has_secret else {})


def hash_base64url(text):
    return base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).rstrip(b"=").decode()


def export_public_jwk(key):
    return jwt.algorithms.ECAlgorithm.to_jwk(key.public_key(), as_dict=True)


def sign_jwt(claims, key=_ISSUER_KEY, **headers):
    return jwt.encode(claims, jwt.Key.load(key, "ES256"), headers=headers)


def create_access_token(subject="alice", **claims):
    now = int(time.time())
    standard = {"iss": ISSUER, "aud": RESOURCE, "sub": subject, "client_id": "agent", "iat": now, "exp": now + 3600}
    return sign_jwt(standard | {"scope": "mcp"} | claims, typ="at+jwt")


def create_dpop_headers():
    """Return the headers of a request with a DPoP-bound token for alice and a new proof."""
    jwk = export_public_jwk(_DPOP_KEY)
    thumbprint = hash_base64url('{{"crv":"{crv}","kty":"{kty}","x":"{x}","y":"{y}"}}'.format(**jwk))
    token = create_access_token(cnf={"jkt": thumbprint})
    claims = {"jti": secrets.token_hex(8), "htm": "POST", "htu": RESOURCE, "iat": int(time.time())}
    proof = sign_jwt(claims | {"ath": hash_base64url(token)}, _DPOP_KEY, typ="dpop+jwt", jwk=jwk)
    return {"authorization": f"DPoP {token}", "dpop": proof}


def parse_form(request):
    return dict(parse_qsl(request.content.decode()))


def parse_query(url):
    return dict(httpx2.URL(url).params)


class MockNetwork:
    """The issuer at `ISSUER` and the MCP server at `REMOTE_RESOURCE`. Tokens and codes name their user."""

    def __init__(self):
        self.requests = []
        self.rejected_tokens = set()
        self.token_error = None
        self.token_endpoint_enabled = asyncio.Event()
        """While this is clear, requests to the token endpoint block."""
        self.token_endpoint_enabled.set()
        self.transport = httpx2.MockTransport(self.handle_request)

    def patch_httpx(self):
        """Return a context manager that routes httpx2's network transport here, since `Guard` takes no transport."""
        return mock.patch.object(httpx2.AsyncHTTPTransport, "handle_async_request", self.handle_request)

    def get_requests(self, path):
        return [request for request in self.requests if request.url.path == path]

    async def handle_request(self, request):
        await request.aread()
        self.requests.append(request)
        token = request.headers.get("authorization", "").partition(" ")[2]
        match request.url.path:
            case "/.well-known/oauth-authorization-server" | "/.well-known/openid-configuration":
                return httpx2.Response(200, json=_ISSUER_METADATA)
            case "/.well-known/oauth-protected-resource/mcp":
                return httpx2.Response(200, json={"resource": REMOTE_RESOURCE, "authorization_servers": [ISSUER]})
            case "/jwks":
                return httpx2.Response(200, json={"keys": [export_public_jwk(_ISSUER_KEY)]})
            case "/register":
                client = {"client_id": "registered-client", "client_secret": "registered-secret"}
                return httpx2.Response(201, json=client | {"token_endpoint_auth_method": "client_secret_post"})
            case "/token":
                await self.token_endpoint_enabled.wait()
                if self.token_error:
                    return httpx2.Response(400, json={"error": self.token_error})
                return httpx2.Response(200, json=_create_token_response(request))
            case "/userinfo" if token:
                return httpx2.Response(200, json={"sub": token.rpartition("-")[2]})
            case "/revoke":
                return httpx2.Response(200, json={})
            case "/mcp" if token and token not in self.rejected_tokens:
                return httpx2.Response(200, json={"token": token})
            case "/mcp":
                return httpx2.Response(401, headers={"www-authenticate": 'Bearer scope="mcp", DPoP algs="ES256"'})
        return httpx2.Response(404)


_ISSUER_METADATA = {
    "issuer": ISSUER,
    "authorization_endpoint": f"{ISSUER}/authorize",
    "token_endpoint": f"{ISSUER}/token",
    "registration_endpoint": f"{ISSUER}/register",
    "revocation_endpoint": f"{ISSUER}/revoke",
    "userinfo_endpoint": f"{ISSUER}/userinfo",
    "jwks_uri": f"{ISSUER}/jwks",
    "scopes_supported": ["openid", "email", "profile", "offline_access", "mcp"],
    "grant_types_supported": ["authorization_code", "refresh_token", "client_credentials"],
    "token_endpoint_auth_methods_supported": ["client_secret_basic", "client_secret_post"],
    "code_challenge_methods_supported": ["S256"],
    "dpop_signing_alg_values_supported": ["ES256"],
    "authorization_response_iss_parameter_supported": True,
}


def _create_token_response(request):
    form = parse_form(request)
    response = {"token_type": "DPoP" if "dpop" in request.headers else "Bearer", "expires_in": 600}
    if form["grant_type"] == "client_credentials":
        return response | {"access_token": "access-service"}
    if form["grant_type"] == "refresh_token":
        return response | {"access_token": form["refresh_token"].replace("refresh", "renewed")}
    user, _, nonce = form["code"].partition(".")
    response["access_token"] = f"access-{user}"
    if user != "bob":  # Without a refresh token, the broker has to use the stored access token.
        response["refresh_token"] = f"refresh-{user}"
    if nonce:
        now = int(time.time())
        claims = {"iss": ISSUER, "aud": "broker", "sub": user, "name": user.title(), "nonce": nonce}
        response["id_token"] = sign_jwt(claims | {"iat": now, "exp": now + 600})
    return response


def create_callback_query(authorization_url, user):
    """Return the query with which the issuer redirects `user` back from `authorization_url`."""
    query = parse_query(authorization_url)
    return {"code": f"{user}.{query.get('nonce', '')}", "state": query["state"], "iss": ISSUER}


def create_mcp_app(*, ttl_ms=0, label="current"):
    """Return an MCP app. Each result has `label`, and under `received` the values that reached the app."""

    async def handle_message(request):
        message = await request.json()
        params, headers = message.get("params", {}), {}
        received = {key: params[key] for key in ("taskId", "requestState") if key in params}
        if "mcp-session-id" in request.headers:
            received["session"] = request.headers["mcp-session-id"]
        result = {"resultType": "complete", "label": label, "received": [*received.values()]}
        cache_hints = {"ttlMs": ttl_ms, "cacheScope": "private"}
        match message["method"], params.get("name"):
            case "initialize", _:
                headers["mcp-session-id"] = "session-1"
            case "tools/list" | "prompts/list" as method, _:
                result |= cache_hints | {method.partition("/")[0]: []}
            case "resources/read", _:
                result |= cache_hints | {"contents": []}
                headers["vary"] = "accept-language"
            case "tasks/list", _:
                result["tasks"] = [{"taskId": "task-1"}, {"taskId": "task-of-another-user"}]
            case "tools/call", "start_task":
                result["task"] = {"taskId": "task-1"}
            case "tools/call", "request_input" | "confirm_and_request_input" if "requestState" not in params:
                result |= {"resultType": "input_required", "requestState": "state-1"}
            case "tools/call", "seal_handle":
                result["handle"] = seal_handle("basket-1", kind="basket", ttl=600)
            case "tools/call", "open_handle":
                try:
                    result["value"] = open_handle(params["arguments"]["handle"], kind="basket")
                except InvalidHandle:
                    result["value"] = None
        return JSONResponse({"jsonrpc": "2.0", "id": message["id"], "result": result}, headers=headers)

    return Starlette(routes=[Route("/mcp", handle_message, methods=["POST"])])


def create_guard(store=None, *, has_secret=True, **app_options):
    rules = [{"tools": ["delete_file", "confirm_and_request_input"], "confirm": "Continue?"}]
    return Guard(
        create_mcp_app(**app_options),
        resource=RESOURCE,
        issuer=ISSUER,
        scopes=["mcp"],
        store=store,
        unmatched="allow",
        rules=rules if has_secret else [],
        limits=[{"tools": [per], "rate": f"{RATE_LIMIT}/hour", "per": per} for per in RATE_LIMITED_TOOLS],
    )


def create_broker(store=None):
    settings = {"upstream": ISSUER, "client_id": "broker", "client_secret_env": "UPSTREAM_SECRET"}
    broker = settings | {"allow": True, "scopes": {"mcp": True}}
    return Guard(create_mcp_app(), resource=BROKER_RESOURCE, scopes=["mcp"], store=store, broker=broker)


def create_http_client(app, url, cookies=None):
    return httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url=url, cookies=cookies)


@asynccontextmanager
async def connect_guard(guard):
    """Run the lifespan of `guard`, and yield an HTTP client whose base URL is its resource."""
    inbound, outbound = asyncio.Queue(), asyncio.Queue()
    scope = {"type": "lifespan", "asgi": {"version": "3.0"}, "state": {}}
    lifespan = asyncio.create_task(guard(scope, inbound.get, outbound.put))
    await inbound.put({"type": "lifespan.startup"})
    assert await outbound.get() == {"type": "lifespan.startup.complete"}
    try:
        async with create_http_client(guard, guard.policy.resource) as http:
            yield http
    finally:
        await inbound.put({"type": "lifespan.shutdown"})
        await lifespan


async def send_request(http, method, params=None, *, token=None, headers=None, is_legacy=False):
    """Send a JSON-RPC request to the base URL of `http`. `token` defaults to a new one for alice."""
    params = dict(params or {})
    standard = {
        "accept": "application/json, text/event-stream",
        "authorization": f"Bearer {token or create_access_token()}",
        "mcp-protocol-version": "2025-11-25" if is_legacy else PROTOCOL_VERSION,
    }
    if not is_legacy:
        standard["mcp-method"] = method
        if name := params.get("name") or params.get("uri") or params.get("taskId"):
            standard["mcp-name"] = name
        params["_meta"] = {
            "io.modelcontextprotocol/protocolVersion": PROTOCOL_VERSION,
            "io.modelcontextprotocol/clientCapabilities": {"elicitation": {"form": {}}},
            "io.modelcontextprotocol/clientInfo": {"name": "compatibility", "version": "1"},
        }
    message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
    return await http.post(str(http.base_url).rstrip("/"), json=message, headers=standard | (headers or {}))


async def fetch_result(http, method, params=None, **options):
    """Like `send_request`, but return the result, which must exist."""
    response = await send_request(http, method, params, **options)
    assert "result" in response.json(), response.text
    return response.json()["result"]


def get_reason(response):
    return response.json()["error"]["data"]["reason"]


def add_confirmation(params, state):
    """Return `params` with the user's acceptance of the confirmation prompt that came with `state`."""
    return params | {"requestState": state, "inputResponses": {"mcpguard/confirm": {"action": "accept"}}}


class BrokerClient:
    """An OAuth client of the broker, and its user's browser. `registration` has `client_id` and `client_secret`."""

    def __init__(self, http, registration):
        self.http = http
        self.credentials = {key: registration[key] for key in ("client_id", "client_secret")}

    async def request_authorization(self):
        query = {
            "response_type": "code",
            "client_id": self.credentials["client_id"],
            "redirect_uri": CLIENT_REDIRECT_URI,
            "state": "client-state",
            "scope": "mcp",
            "resource": BROKER_RESOURCE,
            "code_challenge": hash_base64url(CODE_VERIFIER),
            "code_challenge_method": "S256",
        }
        return await self.http.get("oauth/authorize", params=query)

    async def fetch_consent_form(self):
        return re.search(r'name="form" value="([^"]+)"', (await self.request_authorization()).text)[1]

    async def submit_consent(self, form):
        return await self.http.post("oauth/consent", data={"form": form, "decision": "allow"})

    async def send_callback(self, query):
        """Return the query of the broker's redirect to the client."""
        response = await self.http.get("oauth/callback", params=query)
        assert response.status_code == 303, response.text
        return parse_query(response.headers["location"])

    async def fetch_code(self, user):
        """Log `user` in. The browser must have the consent cookie."""
        upstream_url = (await self.request_authorization()).headers["location"]
        return (await self.send_callback(create_callback_query(upstream_url, user)))["code"]

    async def redeem_code(self, code):
        form = {"code": code, "code_verifier": CODE_VERIFIER, "redirect_uri": CLIENT_REDIRECT_URI}
        return await self._request_token(grant_type="authorization_code", **form)

    async def refresh_token(self, token):
        return await self._request_token(grant_type="refresh_token", refresh_token=token)

    async def _request_token(self, **form):
        return (await self.http.post("oauth/token", data=form | self.credentials)).json()


def create_oauth(network, tokens, login=None):
    options = {"tokens": tokens, "allow_private": True, "transport": network.transport}
    return OAuth(REMOTE_RESOURCE, login=login or StoredOnly(), account="work", **options)


def create_service_oauth(network, tokens):
    client = OAuthClient(issuer=ISSUER, id="service", secret="service-secret")
    options = {"tokens": tokens, "allow_private": True, "transport": network.transport}
    return OAuth(REMOTE_RESOURCE, login=ClientCredentials(), client=client, **options)


async def fetch_accepted_token(network, auth):
    """Call the remote server with `auth`, and return the access token that it accepted."""
    async with httpx2.AsyncClient(transport=network.transport, auth=auth) as http:
        return (await http.post(REMOTE_RESOURCE, json={})).json()["token"]


def create_web_login(network, store):
    return WebLogin(WEB_REDIRECT_URI, store=store, allow_private=True, transport=network.transport)


def create_web_client(logins, cookies=None):
    """Return a browser for an app whose `/login?user=` starts a login and whose `/callback` shows the result."""

    async def start_login(request):
        await logins.auth(REMOTE_RESOURCE, request.query_params["user"]).login()

    async def show_login(request):
        return JSONResponse({key: getattr(request.state.login, key) for key in ("user", "server", "issuer", "scopes")})

    routes = [Route("/login", start_login), Route("/callback", show_login)]
    app = Starlette(routes=routes, middleware=[Middleware(Callback, logins)])
    return create_http_client(app, "https://app.example.com", cookies)
