"""A mock issuer on loopback that signs arbitrary claims and records its requests."""

import asyncio
import functools
import itertools
import time

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import rsa
from jwt.utils import base64url_encode
from starlette.responses import JSONResponse, Response

RESOURCE = "https://mcp.example.com/mcp"

_token_ids = itertools.count()


@functools.cache
def get_rsa_key(name, size=2048):
    return rsa.generate_private_key(65537, size)


def build_public_jwk(private_key, kid, algorithm="RS256", **members):
    jwk = jwt.get_algorithm_by_name(algorithm).to_jwk(private_key.public_key(), as_dict=True)
    return {**jwk, "kid": kid, **members}


def sign_jwt(claims, key, algorithm, headers):
    """Return a signed JWT, even one that PyJWT would reject. A claim or header whose value is None is omitted."""
    parts = ({"typ": "JWT", "alg": algorithm} | headers, claims)
    filtered_parts = ({name: value for name, value in part.items() if value is not None} for part in parts)
    content = b".".join(base64url_encode(JSONResponse(part).body) for part in filtered_parts)
    signer = jwt.get_algorithm_by_name(algorithm)
    return (content + b"." + base64url_encode(signer.sign(content, signer.prepare_key(key)))).decode()


class MockIssuer:
    """Serves `documents` by path. Set `down` to simulate an outage, or clear `gate` to delay responses."""

    def __init__(self, url, name):
        self.url = url
        self.name = name
        self.keys = []
        self.documents = {
            "/.well-known/oauth-authorization-server": {"issuer": url, "jwks_uri": f"{url}/jwks"},
            "/jwks": {"keys": self.keys},
        }
        self.requests = []
        self.down = False
        self.gate = asyncio.Event()
        self.gate.set()
        self.rotate_key("first")

    def rotate_key(self, kid):
        """Publish a new key with the id `kid`, and sign subsequent tokens with it."""
        self.kid, self.key = kid, get_rsa_key(f"{self.name} {kid}")
        self.keys.append(build_public_jwk(self.key, kid))

    def create_token(self, *, key=None, algorithm="RS256", headers=None, **claims):
        """Return a token with a unique `jti`. A claim or header whose value is None is omitted."""
        default_claims = {"iss": self.url, "aud": RESOURCE, "sub": "alice", "client_id": "app", "scope": "mcp"}
        claims = default_claims | {"exp": int(time.time()) + 3600, "jti": str(next(_token_ids))} | claims
        headers = {"kid": self.kid} | (headers or {})
        return sign_jwt(claims, key or self.key, algorithm, headers)

    async def __call__(self, scope, receive, send):
        self.requests.append(scope["path"])
        await self.gate.wait()
        document = self.documents.get(scope["path"])
        if self.down or document is None:
            document = Response(status_code=503 if self.down else 404)
        await (document if callable(document) else JSONResponse(document))(scope, receive, send)


@pytest.fixture
def new_issuer(new_live_server):
    names = itertools.count()

    async def create_issuer():
        live_server = new_live_server()
        issuer = MockIssuer(live_server.url, next(names))
        await live_server.serve(issuer, lifespan="off")
        return issuer

    return create_issuer


@pytest.fixture
async def issuer(new_issuer):
    return await new_issuer()


@pytest.fixture
def clock(time_machine):
    """`clock.shift(seconds)` advances `time.time()`. The event loop's clock is not affected."""
    time_machine.move_to(time.time())
    return time_machine
