import asyncio
import time
from urllib.parse import parse_qs

import httpx2
import pytest
from starlette.requests import Request
from starlette.responses import JSONResponse

from mcpguard import Policy, PolicyError
from mcpguard.tokens import introspection
from tests.support.asgi import send_rpc
from tests.support.guards import build_stack
from tests.support.issuer import RESOURCE
from tests.support.servers import wait_until

SETTINGS = {"client_id": "tests", "client_secret_env": "INTROSPECTION_SECRET"}


@pytest.fixture(autouse=True)
def introspection_secret(monkeypatch):
    monkeypatch.setenv("INTROSPECTION_SECRET", "the secret of the tests client")


def send_ping(guard, token, address="127.0.0.1"):
    return send_rpc(guard, "ping", token=token, client=(address, 1))


class TestWithOidcProvider:
    @pytest.fixture
    def guard(self, new_guard, oidc):
        oidc.configure_resource(RESOURCE, format="opaque")
        return new_guard(issuers=[{"url": oidc.url, "introspection": SETTINGS}], scopes=["mcp"])

    async def test_introspection_same_token_sends_one_request(self, guard, app, oidc):
        token = oidc.obtain_token(RESOURCE, scope="mcp files:read")
        replies = [*await asyncio.gather(*(send_ping(guard, token) for _ in range(30))), await send_ping(guard, token)]
        assert {reply.status for reply in replies} == {200}
        assert len(oidc.get_requests("introspection")) == 1
        principal = app.calls[0].principal
        assert (principal.identity, principal.scopes) == ((oidc.url, "alice", "tests"), {"mcp", "files:read"})

    async def test_introspection_machine_token_uses_client_as_subject(self, guard, app, oidc):
        assert (await send_ping(guard, oidc.obtain_machine_token(RESOURCE))).status == 200
        assert app.calls[0].principal.subject == "tests"

    async def test_introspection_revoked_token_is_rejected_after_cache_ttl(self, guard, oidc, clock):
        token = oidc.obtain_token(RESOURCE)
        assert (await send_ping(guard, token)).status == 200
        oidc.revoke(token)
        clock.shift(31)
        assert (await send_ping(guard, token)).status_and_reason == (401, "inactive_token")

    async def test_introspection_wrong_or_missing_audience_is_rejected(self, guard, app, oidc):
        oidc.configure_resource("https://other.example.com", format="opaque")
        other_audience_token = oidc.obtain_token("https://other.example.com")
        no_audience_token = oidc.obtain_token(None, scope="openid")
        for token in other_audience_token, no_audience_token, oidc.obtain_token_response(RESOURCE)["refresh_token"]:
            assert (await send_ping(guard, token)).status_and_reason == (401, "wrong_audience")
        assert not app.calls

    async def test_introspection_wrong_client_secret_returns_503(self, new_guard, app, oidc, monkeypatch, caplog):
        monkeypatch.setenv("INTROSPECTION_SECRET", "wrong-secret-value")
        guard = new_guard(issuers=[{"url": oidc.url, "introspection": SETTINGS}])
        assert (await send_ping(guard, "some-token")).status_and_reason == (503, "issuer_unreachable")
        assert "check client_id and the secret" in caplog.text
        assert "wrong-secret-value" not in caplog.text and "some-token" not in caplog.text and not app.calls


class MockIntrospectionEndpoint:
    """Report tokens that start with "valid" as active, and merge `overrides` into each response."""

    def __init__(self, issuer):
        self.received_tokens, self.ports, self.overrides, self.status = [], set(), {}, 200
        issuer.documents["/.well-known/oauth-authorization-server"]["introspection_endpoint"] = (
            f"{issuer.url}/introspect"
        )
        issuer.documents["/introspect"] = self

    async def __call__(self, scope, receive, send):
        [token] = parse_qs((await Request(scope, receive).body()).decode())["token"]
        self.received_tokens.append(token)
        self.ports.add(scope["client"][1])
        claims = {"active": token.startswith("valid"), "aud": RESOURCE, "sub": "alice", "scope": "mcp"}
        await JSONResponse(claims | self.overrides, self.status)(scope, receive, send)


@pytest.fixture
def endpoint(issuer):
    return MockIntrospectionEndpoint(issuer)


@pytest.fixture
def guard(new_guard, issuer, endpoint):
    return new_guard(issuers=[{"url": issuer.url, "introspection": SETTINGS}])


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"active": False}, (401, "inactive_token")),
        ({"active": "true"}, (503, "issuer_unreachable")),
        ({"aud": None}, (401, "wrong_audience")),
        ({"iss": "https://other.example.com"}, (401, "unknown_issuer")),
        ({"exp": 1}, (401, "token_expired")),
        ({"token_type": "refresh_token"}, (401, "not_an_access_token")),
        ({"token_type": "Bearer", "token_use": "refresh_token"}, (401, "not_an_access_token")),
        ({"cnf": {"jkt": "thumbprint"}}, (401, "sender_bound_token")),
        ({"token_type": "DPoP"}, (401, "sender_bound_token")),
    ],
)
async def test_introspection_invalid_response_is_rejected(guard, app, endpoint, overrides, expected):
    endpoint.overrides = overrides
    assert (await send_ping(guard, "valid")).status_and_reason == expected
    assert not app.calls


async def test_introspection_listed_client_does_not_replace_audience(new_guard, app, issuer, endpoint):
    entry = {"url": issuer.url, "introspection": SETTINGS, "clients": ["app"], "clients_as_audience": True}
    issuer.documents["/introspect"] = {"active": True, "client_id": "app", "scope": "mcp"}
    assert (await send_ping(new_guard(issuers=[entry]), "valid")).status_and_reason == (401, "wrong_audience")
    assert not app.calls


async def test_introspection_malformed_token_is_not_sent(guard, endpoint):
    assert (await send_ping(guard, "valid é")).status_and_reason == (
        401,
        "malformed_token",
    ) and not endpoint.received_tokens


async def test_introspection_over_pending_limit_returns_503(guard, monkeypatch):
    monkeypatch.setattr(introspection, "MAX_PENDING_REQUESTS", 3)
    replies = await asyncio.gather(*(send_ping(guard, f"valid-{n}") for n in range(5)))
    assert [reply.status for reply in replies] == [200, 200, 200, 503, 503]


async def test_introspection_revoked_token_loses_throttling_exemption(guard, endpoint, clock, monkeypatch):
    await send_ping(guard, "valid")
    endpoint.overrides = {"active": False}
    clock.shift(31)
    assert (await send_ping(guard, "valid")).status_and_reason == (401, "inactive_token")
    clock.shift(31)
    monkeypatch.setattr(introspection, "MAX_PENDING_REQUESTS", 0)
    assert (await send_ping(guard, "valid")).status_and_reason == (503, "introspection_busy")


async def test_introspection_cached_result_ends_at_token_expiry(guard, endpoint, clock):
    endpoint.overrides = {"exp": time.time() + 5}
    assert (await send_ping(guard, "valid")).status == 200
    clock.shift(20)
    assert (await send_ping(guard, "valid")).status_and_reason == (401, "token_expired")


async def test_introspection_rejection_is_cached_until_ttl(guard, endpoint, clock):
    for _ in range(3):
        assert (await send_ping(guard, "invalid")).status_and_reason == (401, "inactive_token")
    assert len(endpoint.received_tokens) == 1
    clock.shift(31)
    await send_ping(guard, "invalid")
    assert len(endpoint.received_tokens) == 2


async def test_introspection_outage_returns_uncached_503(guard, app, issuer, endpoint, clock):
    issuer.down = True
    reply = await send_ping(guard, "valid")
    assert reply.status_and_reason == (503, "issuer_unreachable") and not app.calls
    assert "retry-after" in reply.headers and "www-authenticate" not in reply.headers
    issuer.down = False
    clock.shift(int(reply.headers["retry-after"]))
    assert (await send_ping(guard, "valid")).status == 200


async def test_introspection_error_status_does_not_open_circuit_breaker(guard, endpoint):
    endpoint.status = 500
    assert (await send_ping(guard, "invalid")).status == 503
    endpoint.status = 200
    assert (await send_ping(guard, "valid")).status == 200


async def test_introspection_request_survives_cancellation_of_first_waiter(guard, issuer, endpoint):
    issuer.gate.clear()
    first, second = (asyncio.create_task(send_ping(guard, "valid")) for _ in range(2))
    await wait_until(lambda: issuer.requests)
    first.cancel()
    issuer.gate.set()
    assert (await second).status == 200 and endpoint.received_tokens == ["valid"]


async def test_introspection_sequential_requests_reuse_connection(guard, endpoint):
    assert [(await send_ping(guard, f"valid-{n}")).status for n in range(5)] == [200] * 5
    assert len(endpoint.ports) == 1


class TestWithAMockTransport:
    """The transport raises each exception in `errors` before it returns a response."""

    @pytest.fixture
    def guard(self, app):
        self.clients, self.errors, self.request_count = [], [], 0

        def handle_request(request):
            self.request_count += 1
            if self.errors:
                raise self.errors.pop()
            return httpx2.Response(200, json={"active": True, "aud": RESOURCE, "sub": "alice"})

        async def create_http_client():
            self.clients.append(httpx2.AsyncClient(transport=httpx2.MockTransport(handle_request)))
            return self.clients[-1]

        issuer = {
            "url": "https://id.example.com",
            "introspection": SETTINGS | {"url": "https://id.example.com/introspect"},
        }
        return build_stack(app, Policy(resource=RESOURCE, issuers=[issuer]), create_http_client)

    async def test_introspection_closed_connection_is_retried(self, guard):
        self.errors = [httpx2.RemoteProtocolError("Server disconnected")]
        assert (await send_ping(guard, "valid")).status == 200

    async def test_introspection_connect_error_opens_circuit_breaker(self, guard, time_machine):
        time_machine.move_to(time.time(), tick=False)
        self.errors = [httpx2.ConnectError("refused")]
        assert [(await send_ping(guard, f"valid-{n}")).status for n in range(3)] == [
            503
        ] * 3 and self.request_count == 1
        time_machine.shift(introspection.OUTAGE_COOLDOWN)
        assert (await send_ping(guard, "valid")).status == 200

    async def test_introspection_idle_client_is_closed_and_reopened(self, guard, monkeypatch):
        monkeypatch.setattr("mcpguard.tokens.introspection_client.IDLE_TIMEOUT", 0.01)
        await send_ping(guard, "valid-1")
        await wait_until(lambda: self.clients[0].is_closed)
        assert (await send_ping(guard, "valid-2")).status == 200

    def test_introspection_works_across_event_loops(self, guard):
        assert [asyncio.run(send_ping(guard, f"valid-{n}")).status for n in range(2)] == [200, 200]
        assert [client.is_closed for client in self.clients] == [True, True]


async def test_introspection_burst_of_valid_tokens_is_not_throttled(guard):
    replies = await asyncio.gather(*(send_ping(guard, f"valid-{n}") for n in range(60)))
    assert {reply.status for reply in replies} == {200}


@pytest.mark.parametrize("address", ["192.0.2.1", "2001:db8::{}"])
async def test_introspection_flood_from_one_network_throttles_only_that_network(
    guard, app, endpoint, time_machine, address
):
    time_machine.move_to(time.time(), tick=False)
    replies = await asyncio.gather(*(send_ping(guard, f"invalid-{n}", address.format(n)) for n in range(1500)))
    assert {reply.status_and_reason for reply in replies} == {(401, "inactive_token"), (503, "introspection_busy")}
    assert (
        len(endpoint.received_tokens) <= introspection.MAX_FAILURES_PER_ADDRESS + introspection.MAX_CONCURRENT_REQUESTS
    )
    assert not app.calls
    assert (await send_ping(guard, "valid", "192.0.2.2")).status == 200


async def test_introspection_distributed_flood_is_bounded_and_exempts_verified_tokens(guard, endpoint, time_machine):
    time_machine.move_to(time.time(), tick=False)
    await send_ping(guard, "valid")
    time_machine.shift(31)
    await asyncio.gather(*(send_ping(guard, f"invalid-{n}", f"192.0.2.{n}") for n in range(250)))
    assert (
        len(endpoint.received_tokens)
        <= 1 + introspection.MAX_FAILURES_PER_SECOND + introspection.MAX_CONCURRENT_REQUESTS
    )
    assert (await send_ping(guard, "valid-but-new")).status_and_reason == (503, "introspection_busy")
    assert (await send_ping(guard, "valid")).status == 200
    time_machine.shift(1)
    assert (await send_ping(guard, "valid-but-new")).status == 200


async def test_introspection_jwt_is_not_sent(guard, issuer, endpoint):
    assert (await send_ping(guard, issuer.create_token())).status == 200
    assert (await send_ping(guard, issuer.create_token(iss="https://other.example.com"))).status_and_reason == (
        401,
        "unknown_issuer",
    )
    assert (await send_ping(guard, "eyJbroken.broken.broken")).status_and_reason == (401, "malformed_token")
    assert not endpoint.received_tokens


async def test_introspection_token_is_sent_only_to_issuer_with_matching_prefix(new_guard, issuer, endpoint, new_issuer):
    other_issuer = await new_issuer()
    other_endpoint = MockIntrospectionEndpoint(other_issuer)
    guard = new_guard(
        issuers=[
            {"url": issuer.url, "introspection": SETTINGS | {"token_prefix": "valid-a"}},
            {"url": other_issuer.url, "introspection": SETTINGS | {"token_prefix": "valid-b"}},
        ]
    )
    assert [(await send_ping(guard, token)).status for token in ("valid-a1", "valid-b1", "valid-c1")] == [200, 200, 401]
    assert (endpoint.received_tokens, other_endpoint.received_tokens) == (["valid-a1"], ["valid-b1"])


async def test_introspection_missing_secret_raises_policy_error(new_guard, issuer, monkeypatch):
    monkeypatch.delenv("INTROSPECTION_SECRET")
    with pytest.raises(PolicyError, match="INTROSPECTION_SECRET is not set"):
        new_guard(issuers=[{"url": issuer.url, "introspection": SETTINGS}])


async def test_introspection_missing_endpoint_returns_503(new_guard, app, issuer, monkeypatch, caplog):
    monkeypatch.setenv("INTROSPECTION_SECRET", "secret")
    settings = {"client_id": "tests", "client_secret_env": "INTROSPECTION_SECRET"}
    guard = new_guard(issuers=[{"url": issuer.url, "introspection": settings}])
    assert (await send_rpc(guard, "ping", token="opaque")).status_and_reason == (503, "issuer_unreachable")
    assert "has no introspection_endpoint" in caplog.text and not app.calls
