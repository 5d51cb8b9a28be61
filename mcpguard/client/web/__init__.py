"""Logins for a web app with many users: `WebLogin` starts them, and `Callback` completes them."""

from .callback import Callback
from .logins import LoggedIn, LoginRequired, WebLogin

__all__ = ["Callback", "LoggedIn", "LoginRequired", "WebLogin"]
