"""Fixtures for `oidc-provider`, a certified authorization server, with automatic login and consent."""

import json
import secrets
from contextlib import ExitStack, contextmanager

import httpx2
import pytest
from authlib.oauth2.rfc7636 import create_s256_code_challenge

from tests.support.node import INTEROP
from tests.support.ports import reserve_port
from tests.support.programs import Program

SCOPES = ["mcp", "files:read", "files:write", "files:admin"]


class OidcProvider:
    """Controls the provider whose issuer is `url`. The built-in client may use every grant type and introspection."""

    client_id = "tests"
    client_secret = "the secret of the tests client"
    redirect_uri = "http://127.0.0.1/callback"

    def __init__(self, program, http):
        self.program = program
        self.url = program.url
        self._http = http
        self.add_client(self.client_id, secret=self.client_secret)

    def add_client(self, client_id, *, secret=None, redirect_uris=(redirect_uri,), **metadata):
        """Pre-register a client, which is public if `secret` is None. `metadata` is RFC 7591 client metadata."""
        grants = ["authorization_code", "refresh_token"]
        client = {"client_id": client_id, "redirect_uris": redirect_uris}
        if secret:
            client |= {"client_secret": secret, "grant_types": [*grants, "client_credentials"]}
        else:
            client |= {"token_endpoint_auth_method": "none", "grant_types": grants}
        self._control("addClient", client | metadata)

    def configure_resource(self, resource, *, format="jwt", lifetime=None):
        """Set the `format` ("jwt" or "opaque") and the `lifetime` in seconds of the tokens for `resource`."""
        self._control("configureResource", resource, format, lifetime)

    def log_in_as(self, account):
        """Use `account` for subsequent logins that have no `login_hint`. None makes the user deny access."""
        self._control("logInAs", account)

    def disable(self, account):
        """Reject subsequent logins and token refreshes for `account`."""
        self._control("disable", account)

    def get_requests(self, route="token"):
        """Return the requests to `route` (token, authorization, registration, introspection or jwks), oldest first.

        Each item has the keys `params`, `headers`, `status` and `response` (the body).
        """
        return self._control("requests", route)

    def reset(self):
        """Clear the recorded requests, the resource settings and the disabled accounts, and log in as alice."""
        self._control("reset")

    def authorize(self, url):
        """Follow an authorization `url` without cookies from earlier logins, and return the callback URL."""
        self._http.cookies.clear()
        while str(url).startswith(f"{self.url}/"):
            response = self._http.get(url)
            assert response.next_request, response.text
            url = response.next_request.url
        return str(url)

    def obtain_token_response(self, resource, *, account="alice", scope="mcp"):
        """Run the authorization code flow and return the token response."""
        verifier = secrets.token_urlsafe(32)
        common_params = {"redirect_uri": self.redirect_uri} | ({"resource": resource} if resource else {})
        query = {"client_id": self.client_id, "response_type": "code", "scope": scope, "login_hint": account}
        pkce = {"code_challenge": create_s256_code_challenge(verifier), "code_challenge_method": "S256"}
        callback = httpx2.URL(self.authorize(httpx2.URL(f"{self.url}/auth", params=query | pkce | common_params)))
        assert "code" in callback.params, callback
        return self.grant("authorization_code", code=callback.params["code"], code_verifier=verifier, **common_params)

    def obtain_token(self, resource, **options):
        """Run the authorization code flow and return the access token."""
        return self.obtain_token_response(resource, **options)["access_token"]

    def obtain_machine_token(self, resource, *, scope="mcp"):
        return self.grant("client_credentials", resource=resource, scope=scope)["access_token"]

    def grant(self, grant_type, **params):
        return self._post("/token", grant_type=grant_type, **params).json()

    def revoke(self, token):
        self._post("/token/revocation", token=token)

    def _post(self, path, **form):
        response = self._http.post(path, data=form, auth=(self.client_id, self.client_secret))
        assert response.is_success, response.text
        return response

    def _control(self, command, *arguments):
        return self._http.post(f"/control/{command}", json=arguments).raise_for_status().json()


@contextmanager
def run_oidc(
    node,
    *,
    scopes=SCOPES,
    lifetime=3600,
    registration=True,
    resource_indicators=True,
    rotate_refresh_tokens=True,
    dpop=False,
    dpop_nonces=False,
):
    """Run a provider. If `resource_indicators` is false, every access token is opaque and has no audience."""
    port = reserve_port()
    options = {
        "port": port,
        "scopes": scopes,
        "lifetime": lifetime,
        "registration": registration,
        "resourceIndicators": resource_indicators,
        "rotateRefreshTokens": rotate_refresh_tokens,
        "dpop": dpop or dpop_nonces,
        "dpopNonces": dpop_nonces,
    }
    with (
        Program(node, INTEROP / "oidc-provider.mjs", json.dumps(options), port=port) as program,
        httpx2.Client(base_url=program.url, timeout=30) as http,
    ):
        yield OidcProvider(program, http)


@pytest.fixture(scope="session")
def shared_oidc(node):
    with run_oidc(node) as provider:
        yield provider


@pytest.fixture
def oidc(shared_oidc):
    """A provider with the default options. Tests share its process, so they must not stop it."""
    shared_oidc.reset()
    return shared_oidc


@pytest.fixture
def start_oidc(node):
    """A factory of providers that run until the test ends. It takes the options of `run_oidc`."""
    with ExitStack() as providers:
        yield lambda **options: providers.enter_context(run_oidc(node, **options))
