"""A mock authorization server."""

import asyncio
import json
import time
import uuid

import jwt
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from benchmarks.messages import RESOURCE


class MockIssuer:
    """Signs RS256 tokens, and serves its metadata and key set on loopback inside an `async with` block."""

    def __init__(self):
        self.keys = []
        self.is_available = True
        self.rotate_key()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._handle_connection, "127.0.0.1")
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *exc_info):
        self._server.close()

    def rotate_key(self):
        """Sign with a new key. The previous keys stay in the key set."""
        private_key = rsa.generate_private_key(65537, 2048)
        public_key = private_key.public_key()
        self._signing_key = jwt.Key.load(private_key, "RS256")
        self._key_id = uuid.uuid4().hex[:8]
        self.keys.append(jwt.algorithms.RSAAlgorithm.to_jwk(public_key, as_dict=True) | {"kid": self._key_id})
        pem = public_key.public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo)
        self.public_key_pem = pem.decode()

    def create_token(self, **claims):
        now = int(time.time())
        defaults = {"iss": self.url, "aud": RESOURCE, "sub": "alice", "client_id": "benchmark", "scope": "mcp"}
        defaults |= {"iat": now, "exp": now + 3600, "jti": uuid.uuid4().hex}
        return jwt.encode(defaults | claims, self._signing_key, "RS256", {"kid": self._key_id, "typ": "at+jwt"})

    async def _handle_connection(self, reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        if self.is_available:
            # One document serves as both the metadata and the key set.
            body = json.dumps({"issuer": self.url, "jwks_uri": f"{self.url}/jwks", "keys": self.keys}).encode()
            writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\nconnection: close\r\n\r\n%b" % (len(body), body))
        writer.close()
