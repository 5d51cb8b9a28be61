"""A guard with rules and fixed principals. It needs no issuer, so each Hypothesis example can create its own."""

from mcpguard import Guard, Principal
from tests.support.issuer import RESOURCE

START_TIME = 1_800_000_000
PRINCIPALS = {
    None: None,
    "key-alice": Principal(issuer="one", subject="alice", scopes=["read"]),
    "key-alice-expiring": Principal(issuer="one", subject="alice", scopes=["read"], expiry=START_TIME + 15),
    "key-alice-admin": Principal(issuer="one", subject="alice", scopes=["read", "admin"]),
    "key-alice-other-issuer": Principal(issuer="two", subject="alice", scopes=["read"]),
    "key-bo": Principal(issuer="one", subject="bo", scopes=["read"]),
    "key-bo-editor": Principal(issuer="one", subject="bo", scopes=["read"], claims={"roles": ["editor"]}),
}
TOOLS = [{"name": name} for name in ("open", "read", "admin", "never")]
RULES = [
    {"tools": ["open"], "resources": ["doc://open*"], "anonymous": True},
    {"tools": ["read"], "resources": ["doc://read"], "scopes": ["read"]},
    {"tools": ["admin"], "resources": ["doc://admin"], "scopes": ["admin"]},
]


class ApiKeyVerifier:
    prefix = "key-"

    async def verify(self, token):
        return PRINCIPALS.get(token)


def create_guard(app, **settings):
    return Guard(app, resource=RESOURCE, verifiers=[ApiKeyVerifier()], rules=RULES, unmatched="deny", **settings)


def get_visible_tools(token):
    return [tool for tool in TOOLS if tool["name"] == "open" or (token and tool["name"] in PRINCIPALS[token].scopes)]
