"""An OAuth 2.1 authorization server in front of an identity provider that MCP clients cannot use directly."""

from .routes import Broker
from .server import BrokerServer, ProviderToken

__all__ = ["Broker", "BrokerServer", "ProviderToken"]
