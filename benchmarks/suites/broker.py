"""The broker's token endpoint. The development provider responds immediately, so only the broker is measured."""

import itertools
import json
import re
import secrets
from urllib.parse import urlencode

import jwt
from authlib.oauth2.rfc7636 import create_s256_code_challenge
from cryptography.hazmat.primitives.asymmetric import ec

from benchmarks.messages import call_app
from benchmarks.registry import Result, register_benchmark

GRANT_COUNT = 300


@register_benchmark("broker.refresh", "Token refresh at the broker, with SQLite")
async def measure_refresh(context):
    guard = context.create_guard(
        resource="http://127.0.0.1/mcp",
        scopes=["mcp"],
        broker={"upstream": "development"},
        store=await context.create_store_url("sqlite"),
    )
    await context.start_app(guard)
    clients = [BrokerClient(guard) for _ in range(20 if context.quick else GRANT_COUNT)]
    for index, client in enumerate(clients):
        await client.log_in(f"user{index}")
    key = jwt.Key.load(ec.generate_private_key(ec.SECP256R1()), "ES256")
    claims = jwt.decode(clients[0].tokens["access_token"], options={"verify_signature": False})

    async def sign_token():
        jwt.encode(claims, key)

    client_cycle = itertools.cycle(clients)
    times = await context.measure_cpu_times(measured=lambda: next(client_cycle).refresh_tokens(), baseline=sign_token)
    return Result(**times, baseline_name="one ES256 signature")


class BrokerClient:
    """An OAuth client and its user's browser. It calls the guard in process, so that no HTTP client is measured."""

    def __init__(self, guard):
        self._guard = guard
        self._cookies = b""

    async def log_in(self, username):
        """Register, consent, log in and redeem the authorization code."""
        metadata = {"redirect_uris": ["http://127.0.0.1/callback"], "token_endpoint_auth_method": "none"}
        self._client_id = json.loads(await self._send_request("register", body=json.dumps(metadata)))["client_id"]
        verifier = secrets.token_urlsafe(32)
        challenge = {"code_challenge": create_s256_code_challenge(verifier), "code_challenge_method": "S256"}
        query = {"client_id": self._client_id, "response_type": "code", **challenge}
        form = re.search('name="form" value="(.*?)"', await self._send_request("authorize", query))[1]
        provider_url = await self._send_request("consent", body=f"form={form}&decision=allow")
        state = re.search("state=([^&]+)", provider_url)[1]
        callback_url = await self._send_request("callback", {"state": state, "code": username})
        code = re.search("code=([^&]+)", callback_url)[1]
        await self._request_tokens(grant_type="authorization_code", code=code, code_verifier=verifier)

    async def refresh_tokens(self):
        await self._request_tokens(grant_type="refresh_token", refresh_token=self.tokens["refresh_token"])

    async def _request_tokens(self, **form):
        body = urlencode(form | {"client_id": self._client_id})
        self.tokens = json.loads(await self._send_request("token", body=body))

    async def _send_request(self, endpoint, query=(), body=""):
        """Return the response's `Location` header, or else its body."""
        scope = {
            "type": "http",
            "method": "POST" if body else "GET",
            "path": f"/mcp/oauth/{endpoint}",
            "query_string": urlencode(query).encode(),
            "headers": [(b"content-type", b"application/x-www-form-urlencoded"), (b"cookie", self._cookies)],
        }
        start_message, body_message, *_ = await call_app(self._guard, scope, body.encode())
        assert start_message["status"] < 400, (start_message, body_message)
        headers = start_message["headers"]
        self._cookies = b"; ".join(value.partition(b";")[0] for name, value in headers if name == b"set-cookie")
        return dict(headers).get(b"location", body_message["body"]).decode()
