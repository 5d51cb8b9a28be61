"""Client credentials, and client authentication at an issuer's endpoints (RFC 6749 §2.3, RFC 7523)."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec
lazy from authlib.oauth2.auth import ClientAuth
lazy from authlib.oauth2.rfc7523 import PrivateKeyJWT
lazy from cryptography.exceptions import UnsupportedAlgorithm
lazy from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
lazy from cryptography.hazmat.primitives.serialization import load_pem_private_key

from .errors import OAuthError
from .urls import get_origin

AUTH_METHODS = ("none", "client_secret_basic", "client_secret_post", "private_key_jwt")
ASSERTION_LIFETIME = 60

_CURVE_ALGORITHMS = {"secp256r1": "ES256", "secp384r1": "ES384", "secp521r1": "ES512"}


class OAuthClient(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The credentials of a client that is registered at one issuer. They are never sent to another issuer.

    Args:
        issuer: The URL of the issuer.
        id: The client id.
        secret: The client secret, for `client_secret_basic` and `client_secret_post`.
        private_key: An unencrypted RSA, P-256, P-384, P-521 or Ed25519 key in PEM format, for `private_key_jwt`.
        key_id: The `kid` header parameter of client assertions.
        auth_method: `none`, `client_secret_basic`, `client_secret_post` or `private_key_jwt`. By default it is
            selected from the credentials and the issuer's metadata.
        assertion_audience: The `aud` of client assertions: `issuer`, or `token_endpoint` for Okta and Entra. With
            `token_endpoint`, it is the URL of the endpoint that is called, which must have the origin of `issuer`.

    Raises:
        ValueError: `auth_method` is unknown or lacks its credential, `assertion_audience` is unknown, or
            `private_key` is unusable.
    """

    issuer: str
    id: str
    secret: str | None = None
    private_key: str | None = None
    key_id: str | None = None
    auth_method: str | None = None
    assertion_audience: str = "issuer"

    def __post_init__(self) -> None:
        if self.assertion_audience not in ("issuer", "token_endpoint"):
            raise ValueError(
                f"assertion_audience must be 'issuer' or 'token_endpoint', got {self.assertion_audience!r:.100}"
            )
        if self.auth_method not in (None, *AUTH_METHODS):
            raise ValueError(f"auth_method must be one of {', '.join(AUTH_METHODS)}, got {self.auth_method!r:.100}")
        if self.auth_method == "private_key_jwt" and not self.private_key:
            raise ValueError("auth_method 'private_key_jwt' needs a private_key")
        if self.auth_method in ("client_secret_basic", "client_secret_post") and not self.secret:
            raise ValueError(f"auth_method {self.auth_method!r} needs a secret")
        if self.private_key:
            _get_signing_algorithm(self.private_key)

    def __repr__(self) -> str:
        return f"OAuthClient(issuer={self.issuer!r}, id={self.id!r})"

    def authenticate_request(self, url: str, body: str, supported_methods: Sequence[str]) -> tuple[dict[str, str], str]:
        """Return the headers and the body of an authenticated POST of the form `body` to `url`.

        `supported_methods` are the authentication methods that the issuer advertises.
        """
        method = self.auth_method or self._select_auth_method(supported_methods)
        auth = (
            ClientAuth(self.id, self.secret, method)
            if method != "private_key_jwt"
            else self._create_assertion_auth(url)
        )
        headers = {"content-type": "application/x-www-form-urlencoded"}
        _, _, body = auth.prepare("POST", url, headers, body)
        return headers, body

    def _select_auth_method(self, supported_methods: Sequence[str]) -> str:
        if self.private_key:
            return "private_key_jwt"
        if not self.secret:
            return "none"
        is_post_only = "client_secret_post" in supported_methods and "client_secret_basic" not in supported_methods
        return "client_secret_post" if is_post_only else "client_secret_basic"

    def _get_assertion_audience(self, url: str) -> str:
        # A malicious issuer could advertise another issuer's endpoint, to obtain an assertion that is valid there.
        if self.assertion_audience == "issuer":
            return self.issuer
        with suppress(ValueError):
            if get_origin(url) == get_origin(self.issuer):
                return url
        message = f"assertion_audience='token_endpoint' requires an endpoint on the origin of {self.issuer!r}"
        raise OAuthError("unsafe_url", f"{message}, got {url!r:.300}.")

    def _create_assertion_auth(self, url: str) -> ClientAuth:
        options: dict[str, Any] = {
            "alg": _get_signing_algorithm(self.private_key or ""),
            "expires_in": ASSERTION_LIFETIME,
        }
        signer = PrivateKeyJWT(
            self._get_assertion_audience(url), headers={"kid": self.key_id} if self.key_id else None, **options
        )
        return ClientAuth(self.id, self.private_key, signer)


def _get_signing_algorithm(pem: str) -> str:
    try:
        key = load_pem_private_key(pem.encode(), password=None)
    except ValueError, TypeError, UnsupportedAlgorithm:
        raise ValueError("private_key must be an unencrypted private key in PEM format") from None
    if isinstance(key, rsa.RSAPrivateKey):
        return "RS256"
    if isinstance(key, ed25519.Ed25519PrivateKey):
        return "Ed25519"
    if isinstance(key, ec.EllipticCurvePrivateKey) and key.curve.name in _CURVE_ALGORITHMS:
        return _CURVE_ALGORITHMS[key.curve.name]
    raise ValueError("private_key must be an RSA, P-256, P-384, P-521 or Ed25519 key")
