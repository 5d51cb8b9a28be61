"""Detection of the features in the MCP specification's registry of deprecated features (2026-07-28)."""

from starlette.types import Scope

from ...asgi.context import RequestContext
from ...wire.constants import CAPABILITIES_KEY, LOG_LEVEL_KEY
from ...wire.legacy_sse import has_session_id
from ...wire.requests import JSONRPCRequest

_FEATURE_BY_METHOD = {"logging/setLevel": "logging", "notifications/roots/list_changed": "roots"}


def find_deprecated_features(scope: Scope, context: RequestContext) -> list[str]:
    """Return the names of the deprecated features that the request uses or declares."""
    request = context.request
    if request is None:
        return ["dynamic_client_registration"] if context.outcome.is_client_registration else []
    features = _find_deprecated_capabilities(request)
    if request.method in _FEATURE_BY_METHOD:
        features.append(_FEATURE_BY_METHOD[request.method])
    elif LOG_LEVEL_KEY in request.meta:
        features.append("logging")
    if (query := scope.get("query_string")) and has_session_id(query):
        features.append("http_sse")
    return features


def _find_deprecated_capabilities(request: JSONRPCRequest) -> list[str]:
    """A server may request roots or sampling only from a client that declares them, so declaring counts as use."""
    is_handshake = request.method == "initialize"
    capabilities = request.params.get("capabilities") if is_handshake else request.meta.get(CAPABILITIES_KEY)
    if type(capabilities) is not dict:
        return []
    features = ["roots"] if "roots" in capabilities else []
    if "sampling" in capabilities:
        features.append("sampling")
        if type(sampling := capabilities["sampling"]) is dict and "context" in sampling:
            features.append("include_context")
    return features
