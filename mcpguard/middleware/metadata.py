"""Protected resource metadata (RFC 9728), from which clients learn where to get a token."""

import msgspec
from starlette.types import ASGIApp, Receive, Scope, Send

from ..asgi.responses import JSON_CONTENT_TYPE, send_response
from ..asgi.scope import get_route_path
from ..policy import Policy
from ..policy.issuers import expand_issuers
from ..tokens.jwks import ALGORITHMS
from .base import Middleware, Stage
from .challenges import BEARER, DPOP, get_advertised_schemes, get_advertised_scopes

WELL_KNOWN_PATH = "/.well-known/oauth-protected-resource"


class Metadata(Middleware):
    """Serve the protected resource metadata, and forward all other requests.

    Args:
        app: The next ASGI app.
        policy: Supplies the resource, the issuers and the scopes.
        local_issuer: The URL of an authorization server in this process. It is listed first.
    """

    stage = Stage.METADATA

    def __init__(self, app: ASGIApp, policy: Policy, *, local_issuer: str | None = None) -> None:
        super().__init__(app)
        # Clients fall back to the root path, and it is the only one that arrives under a mount or a proxy prefix.
        self._paths = {WELL_KNOWN_PATH, WELL_KNOWN_PATH + policy.resource_path}
        self._document = msgspec.json.encode(_build_document(policy, local_issuer))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") in ("GET", "HEAD") and get_route_path(scope).removesuffix("/") in self._paths:
            headers = [JSON_CONTENT_TYPE, (b"cache-control", b"max-age=300"), (b"vary", b"origin")]
            await send_response(send, 200, headers, (self._document,))
        else:
            await self.app(scope, receive, send)


def _build_document(policy: Policy, local_issuer: str | None) -> dict[str, object]:
    servers = (local_issuer, *(issuer.advertise or issuer.url for issuer in expand_issuers(policy.issuers)))
    schemes = get_advertised_schemes(policy)
    document = {
        "resource": policy.resource,
        "authorization_servers": list(dict.fromkeys(filter(None, servers))),
        "bearer_methods_supported": ["header"],
        "scopes_supported": get_advertised_scopes(policy),
        "dpop_signing_alg_values_supported": sorted(ALGORITHMS) if DPOP in schemes else None,
        "dpop_bound_access_tokens_required": BEARER not in schemes,
    }
    return {key: value for key, value in document.items() if value}
