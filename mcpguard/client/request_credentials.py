"""Add credentials to a request, and remove them if a redirect leaves their resource."""

import functools
import hashlib
from collections.abc import Callable
from typing import Any

import httpx2

from ..oauth.dpop_signer import DPoPSigner
from ..oauth.resource_metadata import is_within_resource
from .session import OAuthSession

LOGIN_ID_EXTENSION = "mcpguard.login_id"
"""The key in `request.extensions` of a value that identifies the login and its scopes, and survives a refresh."""

_CREDENTIAL_HEADERS = (b"authorization", b"dpop")
_HOOK_EXTENSION = "mcpguard.redirect_hook"
"""The key in `request.extensions` of the `_RedirectHook`. httpx2 copies extensions to the request for a redirect."""


def format_request_url(url: httpx2.URL) -> str:
    """Return `url` as the server receives it, without user information or fragment."""
    return f"{url.scheme}://{url.netloc.decode()}{url.raw_path.decode()}"


class RequestAuthenticator:
    """Set the `Authorization` and `DPoP` headers of requests, and track the server's DPoP nonce."""

    def __init__(self) -> None:
        self._dpop_signer: DPoPSigner | None = None

    def apply_credentials(self, request: httpx2.Request, session: OAuthSession | None, *, is_sync: bool) -> None:
        """Replace the credentials of `request` with those of `session`, if its resource includes the request's URL."""
        self.remove_credentials(request)
        url = format_request_url(request.url)
        if session is None or not is_within_resource(session.resource, url):
            return
        request.headers["authorization"] = f"{session.scheme} {session.access_token}"
        request.extensions[LOGIN_ID_EXTENSION] = _compute_login_digest(session.get_login_id(), session.scopes)
        create_proof = None
        if session.scheme == "DPoP" and session.dpop_key:
            if self._dpop_signer is None or self._dpop_signer.key != session.dpop_key:
                self._dpop_signer = DPoPSigner(session.dpop_key)
            create_proof = functools.partial(self._dpop_signer.create_proof, access_token=session.access_token)
            request.headers["dpop"] = create_proof(request.method, url)
        hook = _RedirectHook(session.resource, create_proof, request.extensions.get("trace"))
        request.extensions[_HOOK_EXTENSION] = hook
        request.extensions["trace"] = hook.trace if is_sync else hook.atrace

    def remove_credentials(self, request: httpx2.Request) -> None:
        """Undo an earlier `apply_credentials` on `request`, or on the request from which it was redirected."""
        hook = request.extensions.pop(_HOOK_EXTENSION, None)
        if hook is None:
            return
        request.extensions.pop(LOGIN_ID_EXTENSION, None)
        if request.extensions.get("trace") in (hook.trace, hook.atrace):
            request.extensions["trace"] = hook.inner_trace
        for name in _CREDENTIAL_HEADERS:
            request.headers.pop(name.decode(), None)

    def record_nonce(self, response: httpx2.Response, session: OAuthSession | None) -> None:
        """Save the `DPoP-Nonce` of `response` for later proofs."""
        if self._dpop_signer and session:
            url = format_request_url(response.request.url)
            self._dpop_signer.record_nonce(url, response.headers, session.access_token)


@functools.lru_cache(maxsize=256)
def _compute_login_digest(login_id: str, scopes: tuple[str, ...]) -> str:
    return hashlib.sha256(repr((login_id, sorted(set(scopes)))).encode()).hexdigest()[:32]


class _RedirectHook:
    """Restrict credentials to `resource` on each hop of a redirect chain.

    httpx2 follows redirects without calling the auth flow. It forwards `Authorization` to any URL of the same origin,
    and `DPoP` to any URL. Its `trace` extension is the only hook that runs before each hop is sent.
    """

    def __init__(self, resource: str, create_proof: Callable[[str, str], str] | None, inner_trace: Any) -> None:
        self._resource = resource
        self._create_proof = create_proof
        self._is_proof_used = False
        self.inner_trace = inner_trace

    def trace(self, event: str, info: dict[str, Any]) -> Any:
        if event.endswith(".send_request_headers.started"):
            self._update_credentials(info["request"])
        return self.inner_trace and self.inner_trace(event, info)

    async def atrace(self, event: str, info: dict[str, Any]) -> None:
        if awaitable := self.trace(event, info):
            await awaitable

    def _update_credentials(self, hop: Any) -> None:
        url = hop.url.target.decode("latin-1")  # The target of a request to a proxy is already an absolute URL.
        if url.startswith("/"):
            host = next(value for name, value in hop.headers if name.lower() == b"host")
            url = f"{hop.url.scheme.decode()}://{host.decode('latin-1')}{url}"
        if not is_within_resource(self._resource, url):
            hop.headers[:] = [(name, value) for name, value in hop.headers if name.lower() not in _CREDENTIAL_HEADERS]
            return
        if self._create_proof and self._is_proof_used:  # A DPoP proof is valid for one request to one URL.
            proof = self._create_proof(hop.method.decode(), url).encode()
            hop.headers[:] = [(name, proof if name.lower() == b"dpop" else value) for name, value in hop.headers]
        self._is_proof_used = True
