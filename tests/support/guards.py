"""Guards whose requests to issuers go through a mock HTTP client."""

from mcpguard.middleware.cache import InvalidationListener
from mcpguard.resources import GuardResources
from mcpguard.stack import build_middleware_stack, create_services


def build_stack(app, policy, http_client_factory):
    """Return the ASGI app that `Guard` would build. Its `services` attribute is like a guard's."""
    services = create_services(policy, GuardResources(policy, http_client_factory))
    stack = build_middleware_stack(app, services, InvalidationListener(app, services.resources.result_cache, policy))
    stack.services = services
    return stack
