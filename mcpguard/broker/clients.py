"""OAuth clients: listed in the policy, dynamically registered, or identified by a metadata document URL.

A dynamic registration is not stored: it is encoded in the client ID. It is not sealed, because anyone can register
any metadata, so forging an ID gains nothing. The ID therefore stays valid when the secret changes.
"""

import base64
import copy
import hmac
import secrets
import time
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
from authlib.oauth2.rfc6749 import ClientMixin

from ..oauth.urls import split_url
from ..policy.base import locate_errors
from ..policy.broker import BrokerSettings, RegisteredClient
from ..policy.field_types import read_secret_from_env
from .errors import InvalidClientMetadata, InvalidRedirectURI, add_log_detail
from .keys import compute_digest
from .redirect_uris import filter_allowed_uris, is_registered_uri, is_secure_url

AUTH_METHODS = ["none", "client_secret_basic", "client_secret_post"]
GRANT_TYPES = ["authorization_code", "refresh_token"]
MAX_CLIENT_ID_LENGTH = 2048
MAX_NAME_LENGTH = 80

_CLIENT_ID_PREFIX = "mcpguard1."
_REDIRECT_URI_REQUIREMENTS = (
    "A redirect URI must use https or be on loopback, and have no fragment. "
    "A URI with a custom scheme must be in this server's app_redirect_uris."
)

_EncodedRegistration = tuple[bytes, str, list[str], str | None]
"""The content of a client ID: a random nonce, the name, the redirect URIs and the digest of the client secret."""


class ClientMetadata(msgspec.Struct):
    """The fields of a client's metadata (RFC 7591 §2) that the broker reads."""

    redirect_uris: list[str]
    client_id: str | None = None
    client_name: str | None = None
    token_endpoint_auth_method: str | None = None
    token_endpoint_auth_methods_supported: list[str] | None = None

    @property
    def display_name(self) -> str:
        return sanitize_name(self.client_name or "")


@dataclass(frozen=True)
class BrokerClient(ClientMixin):
    """An OAuth client of the broker. The methods implement Authlib's `ClientMixin`."""

    id: str
    source: Literal["policy", "registration", "document"]
    name: str = ""
    redirect_uris: tuple[str, ...] = ()
    secret_digest: str | None = None
    settings: RegisteredClient | None = None
    """The policy's entry, if `source` is `policy`."""

    def get_client_id(self) -> str:
        return self.id

    def get_default_redirect_uri(self) -> str | None:
        return self.redirect_uris[0] if len(self.redirect_uris) == 1 else None

    def get_allowed_scope(self, scope: str | None) -> str:
        return scope or ""

    def check_redirect_uri(self, redirect_uri: str) -> bool:
        return is_registered_uri(redirect_uri, self.redirect_uris)

    def check_client_secret(self, client_secret: str) -> bool:
        return hmac.compare_digest(compute_digest(client_secret).encode(), (self.secret_digest or "").encode())

    def check_endpoint_auth_method(self, method: str, endpoint: str) -> bool:
        return (method == "none") == (self.secret_digest is None)

    def check_response_type(self, response_type: str) -> bool:
        return response_type == "code"

    def check_grant_type(self, grant_type: str) -> bool:
        allowed_types = self.settings.grant_types if self.settings else ("authorization_code",)
        return ("authorization_code" if grant_type == "refresh_token" else grant_type) in allowed_types


class ClientRegistry:
    """Look up and register clients, without I/O."""

    def __init__(self, settings: BrokerSettings) -> None:
        self._allows_unlisted_clients = settings.unlisted_clients
        self._app_redirect_uris = settings.app_redirect_uris
        self._listed_clients = {}
        for number, client in enumerate(settings.clients, 1):
            with locate_errors(f"clients #{number}"):
                secret_digest = client.secret_env and compute_digest(read_secret_from_env(client.secret_env))
            self._listed_clients[client.id] = BrokerClient(
                client.id, "policy", client.name or client.id, client.redirect_uris, secret_digest, client
            )

    def find_client(self, client_id: str) -> BrokerClient | None:
        """Return the client that `client_id` identifies, or None.

        If `client_id` is a metadata document URL, the client has no name or redirect URIs until `apply_metadata`
        adds them. The token endpoint needs neither.
        """
        if client_id in self._listed_clients:
            return self._listed_clients[client_id]
        if not self._allows_unlisted_clients or len(client_id) > MAX_CLIENT_ID_LENGTH:
            return None
        if _is_document_url(client_id):
            return BrokerClient(client_id, "document")
        return self._decode_client_id(client_id)

    def apply_metadata(self, client: BrokerClient, metadata: ClientMetadata) -> BrokerClient:
        """Return a copy of `client` with the display name and the allowed redirect URIs of `metadata`."""
        redirect_uris = filter_allowed_uris(metadata.redirect_uris, self._app_redirect_uris)
        return copy.replace(client, name=metadata.display_name, redirect_uris=redirect_uris)

    def register_client(self, body: bytes) -> dict[str, Any]:
        """Return the response (RFC 7591 §3.2.1) to the registration request in `body`.

        Raises:
            InvalidClientMetadata: `body` is malformed or names an unsupported authentication method.
            InvalidRedirectURI: No redirect URI is allowed, or together they do not fit in a client ID.
        """
        try:
            metadata = msgspec.json.decode(body, type=ClientMetadata)
        except (ValueError, RecursionError) as error:
            message = "The body must be a JSON object with a list of redirect_uris."
            raise add_log_detail(InvalidClientMetadata(message), error) from None
        auth_method = metadata.token_endpoint_auth_method or "client_secret_basic"
        if auth_method not in AUTH_METHODS:
            message = f"token_endpoint_auth_method must be one of: {', '.join(AUTH_METHODS)}."
            raise add_log_detail(InvalidClientMetadata(message), f"received {auth_method}")
        redirect_uris = filter_allowed_uris(metadata.redirect_uris, self._app_redirect_uris)
        if not redirect_uris:
            raise add_log_detail(InvalidRedirectURI(_REDIRECT_URI_REQUIREMENTS), f"received {metadata.redirect_uris}")
        secret = None if auth_method == "none" else secrets.token_urlsafe(32)
        client_id = _encode_client_id(metadata.display_name, redirect_uris, secret)
        if len(client_id) > MAX_CLIENT_ID_LENGTH:
            length = sum(map(len, redirect_uris))
            raise InvalidRedirectURI(f"redirect_uris may total about 1,300 characters, got {length}.")

        response = {
            "client_id": client_id,
            "client_id_issued_at": int(time.time()),
            "redirect_uris": redirect_uris,
            "token_endpoint_auth_method": auth_method,
            "grant_types": GRANT_TYPES,
            "response_types": ["code"],
        }
        if secret:
            response |= {"client_secret": secret, "client_secret_expires_at": 0}
        if metadata.display_name:
            response["client_name"] = metadata.display_name
        return response

    def _decode_client_id(self, client_id: str) -> BrokerClient | None:
        if not client_id.startswith(_CLIENT_ID_PREFIX):
            return None
        encoded = client_id.removeprefix(_CLIENT_ID_PREFIX)
        try:
            # The ID is copied into tokens, so only the canonical encoding is accepted.
            data = base64.b64decode(encoded, altchars=b"-_", padded=False, canonical=True, ignorechars=b"")
            _, name, redirect_uris, secret_digest = msgspec.msgpack.decode(data, type=_EncodedRegistration)
        except ValueError:
            return None
        # Anyone can construct an ID, so its name and redirect URIs are filtered again.
        client = BrokerClient(client_id, "registration", secret_digest=secret_digest)
        return self.apply_metadata(client, ClientMetadata(redirect_uris, client_name=name))


def sanitize_name(name: str) -> str:
    """Return `name` truncated, and without control or bidirectional characters, which could spoof page text."""
    words = "".join(char if char.isprintable() else " " for char in name).split()
    return " ".join(words)[:MAX_NAME_LENGTH]


def _encode_client_id(name: str, redirect_uris: tuple[str, ...], secret: str | None) -> str:
    data = msgspec.msgpack.encode((secrets.token_bytes(9), name, redirect_uris, secret and compute_digest(secret)))
    return _CLIENT_ID_PREFIX + base64.urlsafe_b64encode(data, padded=False).decode()


def _is_document_url(client_id: str) -> bool:
    """Return True if `client_id` is an https URL that has a path without dot segments."""
    if not client_id.startswith("https://") or not is_secure_url(client_id):
        return False
    path = split_url(client_id).path
    return path not in ("", "/") and {".", ".."}.isdisjoint(path.lower().replace("%2e", ".").split("/"))
