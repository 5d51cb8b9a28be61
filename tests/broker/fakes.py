"""In-process fakes for a brokered login: a provider with fault injection, a browser and a client."""

import asyncio
import html
import itertools
import re
import secrets
import time
from urllib.parse import parse_qsl

import httpx2
import jwt
from authlib.oauth2.rfc7636 import create_s256_code_challenge

from mcpguard import Policy
from tests.support.asgi import RecordingApp, send_rpc
from tests.support.guards import build_stack
from tests.support.issuer import RESOURCE, build_public_jwk, get_rsa_key, sign_jwt

REDIRECT_URI = "http://127.0.0.1:7000/callback"
WEB_REDIRECT_URI = "https://notes.example.net/callback"
PUBLIC_ADDRESS = "2600::{}:0:0:0:1"
"""A public IPv6 address; the field is a network number. It appears only in ASGI scopes and is never contacted."""
SECRET = "the first secret of over thirty-two characters"
PROVIDER_SECRET = "what the provider gave the broker"
INVALID_GRANT = 400, "invalid_grant"
BROKER_SETTINGS = {
    "client_id": "broker",
    "client_secret_env": "PROVIDER_SECRET",
    "allow": 'claims.email.endsWith("@example.com")',
    "scopes": {"mcp": True, "files:read": True, "files:write": '"editors" in claims.groups'},
}


class FakeProvider:
    """An OpenID provider with single-use refresh tokens. It logs in `current_user` without showing a page."""

    def __init__(self, issuer="https://id.example.com"):
        self.issuer = issuer
        self.metadata = {
            "issuer": issuer,
            **{f"{name}_endpoint": f"{issuer}/{name}" for name in ("authorization", "token", "userinfo")},
            "jwks_uri": f"{issuer}/keys",
            "scopes_supported": ["openid", "email", "profile", "offline_access"],
            "authorization_response_iss_parameter_supported": True,
        }
        self.users = {
            name: {"sub": name, "name": name.title(), "email": email, "email_verified": True, "groups": groups}
            for name, email, groups in (
                ("alice", "alice@example.com", ["editors"]),
                ("bob", "bob@example.com", []),
                ("carol", "carol@example.org", ["editors"]),
            )
        }
        self.current_user = "alice"
        self.key = get_rsa_key("provider")
        self.id_token_changes = {}
        self.token_changes = {}
        self.callback_changes = {}
        self.response_overrides = {}
        """Responses to return or exceptions to raise instead of the default response, by last path segment."""
        self.delays = {}
        self.request_log = []
        self.issued_tokens = {}
        self._serial = itertools.count()

    async def __call__(self, request):
        name = request.url.path.rpartition("/")[2]
        await asyncio.sleep(self.delays.get(name, 0))
        parameters = dict(request.url.params) | dict(parse_qsl(request.content.decode()))
        self.request_log.append((name, parameters))
        response = self.response_overrides.get(name) or getattr(self, f"handle_{name.replace('-', '_')}")(
            request, parameters
        )
        if isinstance(response, Exception):
            raise response
        return response if isinstance(response, httpx2.Response) else httpx2.Response(200, json=response)

    def get_requests(self, name):
        return [parameters for endpoint, parameters in self.request_log if endpoint == name]

    def handle_openid_configuration(self, request, parameters):
        return self.metadata

    def handle_keys(self, request, parameters):
        return {"keys": [build_public_jwk(get_rsa_key("provider"), "one")]}

    def handle_authorization(self, request, parameters):
        query = {
            "code": self._issue_token(self.current_user, parameters),
            "state": parameters["state"],
            "iss": self.issuer,
        }
        location = httpx2.URL(parameters["redirect_uri"], params=omit_none(query | self.callback_changes))
        return httpx2.Response(302, headers={"location": str(location)})

    def handle_token(self, request, parameters):
        username, authorization_params = self.issued_tokens.pop(
            parameters.get("code") or parameters["refresh_token"], (None, None)
        )
        if username not in self.users:
            return httpx2.Response(400, json={"error": "invalid_grant"})
        if "code" in parameters:
            assert create_s256_code_challenge(parameters["code_verifier"]) == authorization_params["code_challenge"]
        claims = {
            "iss": self.issuer,
            "aud": "broker",
            "exp": int(time.time()) + 60,
            "nonce": authorization_params.get("nonce"),
        }
        claims = omit_none(self.users[username] | claims | self.id_token_changes)
        tokens = {"access_token": self._issue_token(username), "refresh_token": self._issue_token(username)}
        return omit_none(
            tokens | {"id_token": sign_jwt(claims, self.key, "RS256", {"kid": "one"})} | self.token_changes
        )

    def handle_userinfo(self, request, parameters):
        username, _ = self.issued_tokens.get(request.headers["authorization"].removeprefix("Bearer "), (None, None))
        return self.users.get(username) or httpx2.Response(401)

    def _issue_token(self, username, authorization_params=None):
        value = f"upstream-{next(self._serial)}-{secrets.token_hex(8)}"
        self.issued_tokens[value] = username, authorization_params or {}
        return value


class Deployment:
    """An ASGI app that distributes requests round-robin over `replicas`, which are brokered servers at RESOURCE."""

    def __init__(self, provider):
        self.provider = provider
        self.app = RecordingApp()
        self.replicas = []
        self.responses = []
        """Every response that the broker has sent to a browser."""
        self._request_counter = itertools.count()

    def create_stack(self, broker=None, **settings):
        async def create_http_client():
            return httpx2.AsyncClient(transport=httpx2.MockTransport(self.provider))

        broker = omit_none({"upstream": self.provider.issuer} | BROKER_SETTINGS | (broker or {}))
        policy = Policy(**{"resource": RESOURCE, "scopes": ["mcp"], "broker": broker} | settings)
        return build_stack(self.app, policy, create_http_client)

    async def start(self, broker=None, *, replicas=1, **settings):
        """Stop the running replicas and start new ones."""
        await self.stop()
        self.replicas = [self.create_stack(broker, **settings) for _ in range(replicas)]

    async def stop(self):
        for replica in self.replicas:
            await replica.services.resources.aclose()

    async def __call__(self, scope, receive, send):
        await self.replicas[next(self._request_counter) % len(self.replicas)](scope, receive, send)

    def create_browser(self, address="127.0.0.1"):
        async def record_response(response):
            if response.url.host == "mcp.example.com":
                await response.aread()
                self.responses.append(response)

        return Browser(
            transport=httpx2.MockTransport(self.provider),
            mounts={"all://mcp.example.com": httpx2.ASGITransport(self, client=(address, 1))},
            event_hooks={"response": [record_response]},
        )

    async def register_client(self, address="127.0.0.1", **metadata):
        return await Client(self.create_browser(address), RESOURCE).register(**metadata)

    async def call_tool(self, tokens):
        """Return the HTTP status of a tool call made with the access token in `tokens`."""
        return (await send_rpc(self, "tools/call", {"name": "work"}, token=tokens["access_token"])).status


class Browser(httpx2.AsyncClient):
    async def submit_form(self, page, headers=None, **fields):
        action, form = parse_form(page)
        return await self.post(action, data=form | fields, headers=headers)

    async def click_button(self, page, label):
        """Submit the form of `page` whose only button has `label`."""
        (form,) = [form for form in page.text.split("<form")[1:] if f">{label}</button>" in form]
        return await self.submit_form(httpx2.Response(200, text=form))

    async def follow_login(self, response, until=r"(?<!/oauth)/callback\?", name="alice"):
        """Consent, log in and follow redirects. Return the first redirect whose location matches `until`.

        By default that is the redirect to the client. A user who has no access follows the link to the client.
        """
        while not re.search(until, response.headers.get("location", "")):
            if response.next_request:
                response = await self.send(response.next_request)
            elif response.status_code == 403 and "Use another account" in response.text:
                return httpx2.Response(303, headers={"location": parse_link(response)})
            elif 'name="decision"' in response.text:
                response = await self.submit_form(response, decision="allow")
            else:
                action, form = parse_form(response)
                response = await self.get(action, params=form | {"code": name})
        return response


class Client:
    def __init__(self, browser, resource, client_id=None, redirect_uri=REDIRECT_URI):
        self.browser = browser
        self.resource = resource
        self.id = client_id
        self.redirect_uri = redirect_uri
        self.secret = None
        self.verifier = secrets.token_urlsafe(32)

    async def register(self, **metadata):
        defaults = {"client_name": "Notes", "redirect_uris": [self.redirect_uri], "token_endpoint_auth_method": "none"}
        response = await self.browser.post(f"{self.resource}/oauth/register", json=defaults | metadata)
        assert response.status_code == 201, response.text
        registration = response.json()
        self.id, self.secret = registration["client_id"], registration.get("client_secret")
        self.redirect_uri = registration["redirect_uris"][0]
        return self

    def build_authorization_url(self, **changes):
        defaults = {"client_id": self.id, "redirect_uri": self.redirect_uri, "response_type": "code", "state": "mine"}
        defaults |= {"code_challenge": create_s256_code_challenge(self.verifier), "code_challenge_method": "S256"}
        defaults |= {"resource": self.resource, "scope": "mcp"}
        return str(httpx2.URL(f"{self.resource}/oauth/authorize", params=omit_none(defaults | changes)))

    async def request_authorization(self, **changes):
        return await self.browser.get(self.build_authorization_url(**changes))

    async def authorize(self, **changes):
        """Complete an authorization request and return the parameters sent to the redirect URI."""
        return parse_redirect_params(await self.browser.follow_login(await self.request_authorization(**changes)))

    async def post(self, endpoint, auth=None, **form):
        form = omit_none({"client_id": self.id, "client_secret": self.secret} | form)
        return await self.browser.post(f"{self.resource}/oauth/{endpoint}", data=form, auth=auth)

    async def redeem_code(self, code, **changes):
        defaults = {"code_verifier": self.verifier, "redirect_uri": self.redirect_uri, "resource": self.resource}
        return await self.post("token", grant_type="authorization_code", code=code, **defaults | changes)

    async def refresh(self, tokens, **changes):
        return await self.post("token", grant_type="refresh_token", refresh_token=tokens["refresh_token"], **changes)

    async def login(self, **changes):
        return parse_success_response(await self.redeem_code((await self.authorize(**changes))["code"]))


def omit_none(values):
    return {name: value for name, value in values.items() if value is not None}


def parse_form(page):
    assert page.status_code == 200, page.text
    (action,) = re.findall('action="([^"]+)"', page.text)
    return html.unescape(action), dict(re.findall('type="hidden" name="([^"]+)" value="([^"]+)"', page.text))


def parse_link(page):
    return html.unescape(re.search('href="([^"]+)"', page.text)[1])


def parse_redirect_params(response):
    assert response.status_code == 303, response.text
    return dict(httpx2.URL(response.headers["location"]).params)


async def is_login_denied(client):
    params = await client.authorize()
    return "code" not in params and (params["error"], params["iss"]) == ("access_denied", RESOURCE)


def parse_success_response(response):
    assert response.status_code == 200, response.text
    return response.json()


def get_oauth_error(response):
    return response.status_code, response.json()["error"]


def parse_error_page(response):
    """Return the status and error code of an error page, and assert that it does not redirect."""
    assert "location" not in response.headers
    return response.status_code, re.search("<code>(.*?)</code>", response.text)[1]


def decode_claims(tokens):
    return jwt.decode(tokens["access_token"], options={"verify_signature": False})
