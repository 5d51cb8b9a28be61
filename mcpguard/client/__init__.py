"""OAuth and caching for httpx2 clients, including the MCP SDK's client and FastMCP's.

`OAuth` adds a token to each request, and obtains another if the server rejects it. The first token comes from a login
method such as `Browser`, or from `WebLogin` in an app with many users. `CachingTransport` reuses results, and is
independent of `OAuth`. `create_http_client` combines the two.
"""

from ..oauth.client_auth import OAuthClient
from ..oauth.errors import OAuthError
from ..oauth.token_endpoint import DeviceAuthorization
from ..stores import StoreError
from .auth import OAuth
from .caching import CachingTransport
from .caching.transport import CachedResult
from .http_client import create_http_client
from .logins import Browser, ClientCredentials, DeviceCode, IdentityAssertion, JwtBearer, StoredOnly
lazy from .web import Callback, LoggedIn, LoginRequired, WebLogin

__all__ = [
    "Browser",
    "CachedResult",
    "CachingTransport",
    "Callback",
    "ClientCredentials",
    "DeviceAuthorization",
    "DeviceCode",
    "IdentityAssertion",
    "JwtBearer",
    "LoggedIn",
    "LoginRequired",
    "OAuth",
    "OAuthClient",
    "OAuthError",
    "StoreError",
    "StoredOnly",
    "WebLogin",
    "create_http_client",
]
