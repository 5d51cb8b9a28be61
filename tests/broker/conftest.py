import pytest

from mcpguard import Guard
from tests.broker.fakes import BROKER_SETTINGS, PROVIDER_SECRET, SECRET, Browser, Deployment, FakeProvider
from tests.broker.servers import create_sdk_app
from tests.support.oidc import run_oidc

RULES = {"unmatched": "allow", "rules": [{"tools": ["write"], "scopes": ["files:write"], "visible": True}]}


@pytest.fixture(autouse=True)
def environment_variables(monkeypatch, tmp_path):
    monkeypatch.setenv("MCPGUARD_SECRET", SECRET)
    monkeypatch.setenv("PROVIDER_SECRET", PROVIDER_SECRET)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


@pytest.fixture
def provider():
    return FakeProvider()


@pytest.fixture
async def deployment(provider):
    deployment = Deployment(provider)
    await deployment.start()
    yield deployment
    await deployment.stop()


@pytest.fixture
async def client(deployment):
    return await deployment.register_client()


@pytest.fixture(scope="session")
def plain_oidc(node):
    with run_oidc(node, registration=False, resource_indicators=False) as provider:
        yield provider


@pytest.fixture
def upstream(plain_oidc):
    plain_oidc.reset()
    return plain_oidc


@pytest.fixture
def create_brokered_guard(upstream):
    callbacks = []

    def create_guard(resource, path="/mcp", **settings):
        callbacks.append(f"{resource}/oauth/callback")
        upstream.add_client(f"broker {resource}", secret=PROVIDER_SECRET, redirect_uris=callbacks)
        scopes = {"mcp": True, "files:write": 'claims.sub == "alice"'}
        broker = BROKER_SETTINGS | {"upstream": upstream.url, "client_id": f"broker {resource}", "scopes": scopes}
        return Guard(create_sdk_app(path), resource=resource, scopes=["mcp"], broker=broker, **RULES | settings)

    return create_guard


@pytest.fixture
async def url(live_server, create_brokered_guard):
    await live_server.serve(create_brokered_guard(f"{live_server.url}/mcp"))
    return f"{live_server.url}/mcp"


class FakeUser:
    """A user who approves every authorization request and counts the requests."""

    def __init__(self, browser):
        self.browser = browser
        self.login_count = 0

    async def complete_login(self, url):
        """Complete the login that starts at `url` and return the client's redirect URL."""
        self.login_count += 1
        return (await self.browser.follow_login(await self.browser.get(url))).headers["location"]


@pytest.fixture
async def user():
    async with Browser() as browser:
        yield FakeUser(browser)
