"""Methods of obtaining the first token. The method for web apps is in `mcpguard.client.web`."""

from .base import LoginMethod, StoredOnly
from .browser import Browser
from .device import DeviceCode
from .machine import ClientCredentials, IdentityAssertion, JwtBearer

__all__ = ["Browser", "ClientCredentials", "DeviceCode", "IdentityAssertion", "JwtBearer", "LoginMethod", "StoredOnly"]
