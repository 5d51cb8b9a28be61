"""Test a guard offline under its production policy, with tokens that have any claims and a connected client."""

from .fixture import create_sandbox_fixture
from .guard_sandbox import Sandbox, sandbox
from .scripted_browser import ScriptedBrowser
from .server import loopback_socket, serving

__all__ = ["Sandbox", "ScriptedBrowser", "create_sandbox_fixture", "loopback_socket", "sandbox", "serving"]
