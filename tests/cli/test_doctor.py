import httpx2
import pytest
from mcp.server import MCPServer
from mcp.server.caching import CacheHint
from mcp.server.transport_security import TransportSecuritySettings
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse, RedirectResponse, Response

from mcpguard import Guard
from mcpguard.client.network import NetworkPolicy
from tests.support.findings import collect_findings, run_command
from tests.support.issuer import MockIssuer

METADATA_PATH = "/.well-known/oauth-protected-resource"
BROWSER_ORIGIN = "https://app.example.com"


def create_sdk_app(**options):
    server = MCPServer("orders", cache_hints={"tools/list": CacheHint(ttl_ms=60_000)})
    server.tool(name="order")(lambda: pytest.fail("a tool was called"))
    return server.streamable_http_app(**options)


def run_doctor(url, *options, token=None):
    return collect_findings("doctor", url, *options, *["--with-token"] * bool(token), input=token)


@pytest.fixture
def url(live_server):
    return f"{live_server.url}/mcp"


@pytest.fixture
def serve_guard(live_server, url, oidc):
    def start_server(app=None, **settings):
        return live_server.serve(Guard(app or create_sdk_app(), **{"resource": url, "issuer": oidc.url} | settings))

    return start_server


@pytest.fixture
async def mock_server(live_server, url, oidc):
    """A mock protected resource. Tests modify its `documents` to introduce configuration errors."""
    server = MockIssuer(live_server.url, "mock-server")
    challenge = {"www-authenticate": f'Bearer resource_metadata="{live_server.url}{METADATA_PATH}/mcp"'}
    server.metadata = {"resource": url, "authorization_servers": [oidc.url]}
    server.documents = {"/mcp": Response(status_code=401, headers=challenge), f"{METADATA_PATH}/mcp": server.metadata}
    await live_server.serve(server, lifespan="off")
    return server


async def test_doctor_valid_server_without_token_passes(serve_guard, url):
    await serve_guard(scopes=["mcp"])
    findings = await run_doctor(url, "--strict")
    assert findings.get_codes("ok") == {
        "challenge",
        "metadata",
        "resource",
        "discovery",
        "pkce",
        "rfc9207",
        "registration",
    }
    assert (findings.status, findings.get_codes("note")) == (0, {"cors_closed", "no_token"})


async def test_doctor_valid_server_with_token_passes(serve_guard, live_server, url, oidc):
    security = TransportSecuritySettings(
        allowed_hosts=[f"127.0.0.1:{live_server.port}"], allowed_origins=[BROWSER_ORIGIN]
    )
    await serve_guard(create_sdk_app(transport_security=security), origins=[BROWSER_ORIGIN])
    token = oidc.obtain_token(url)
    oidc.reset()
    findings = await run_doctor(url, "--strict", "--origin", BROWSER_ORIGIN, token=token)
    assert findings.status == 0 and {"cors", "token", "stateless", "legacy"} <= findings.get_codes("ok")
    assert "tools/list may be cached for 60000 ms" in findings.get_text("hints")
    assert "prompts/list" in findings.get_text("not_cached")
    details = findings.get_text("cache_detail")
    assert "detail=no-ttl" in details and "tools/list" not in details
    assert "For stateless clients" in details and "For legacy clients" in details
    assert not oidc.get_requests("registration") and not oidc.get_requests("token")
    assert {"authorization" in request["headers"] for request in oidc.get_requests("discovery")} == {False}


async def test_doctor_sdk_transport_security_reports_host_and_origin(serve_guard, url, oidc):
    await serve_guard(create_sdk_app(transport_security=TransportSecuritySettings(allowed_hosts=["other.example.com"])))
    findings = await run_doctor(url, token=oidc.obtain_token(url))
    assert (findings.status, findings.get_codes("error")) == (1, {"host_refused"})
    assert "transport_security" in findings.get_text("host_refused")
    await serve_guard(origins=[BROWSER_ORIGIN])
    assert (await run_doctor(url, "--origin", BROWSER_ORIGIN, token=oidc.obtain_token(url))).get_codes("error") == {
        "origin_refused"
    }


async def test_doctor_server_without_authentication_warns(live_server, url):
    await live_server.serve(create_sdk_app())
    findings = await run_doctor(url)
    assert (findings.status, findings.get_codes("warning")) == (0, {"open"}) and {
        "stateless",
        "legacy",
    } <= findings.get_codes("ok")
    assert (await run_doctor(live_server.url)).get_codes("error") == {"not_found"}
    assert "only difference is a trailing slash" in (await run_doctor(f"{url}/")).get_text("redirect")


async def test_doctor_typescript_server_reports_both_eras(typescript_server):
    assert {"stateless", "legacy"} <= (await run_doctor(typescript_server)).get_codes("ok")


async def test_doctor_legacy_server_warns_and_deletes_session(run_program, legacy_python, live_server):
    port = live_server.port
    await live_server.close()
    source = f"from mcp.server.fastmcp import FastMCP; FastMCP(port={port}).run('streamable-http')"
    server = run_program(legacy_python, "-c", source, port=port)
    findings = await run_doctor(f"{server.url}/mcp")
    assert "legacy" in findings.get_codes("ok") and findings.get_codes("warning") == {"open", "no_stateless"}
    assert "DELETE /mcp" in server.output


async def test_doctor_server_with_anonymous_tools_passes(serve_guard, url):
    await serve_guard(rules=[{"tools": ["order"], "anonymous": True}], unmatched="deny")
    findings = await run_doctor(url)
    assert findings.status == 0 and {"metadata", "resource", "discovery", "stateless"} <= findings.get_codes("ok")


async def test_doctor_unreachable_server_exits_with_3(url):
    findings = await run_doctor(url)
    assert (findings.status, findings.get_codes("error")) == (3, {"no_answer"})


@pytest.mark.parametrize(
    ("transform_url", "level", "code", "expected_text"),
    [
        (lambda url: f"{url}/", "warning", "resource_spelling", "a trailing slash"),
        (lambda url: url.replace("http:", "https:"), "error", "resource_mismatch", "http for https"),
        (lambda url: url.replace("127.0.0.1", "localhost"), "error", "resource_mismatch", "localhost for 127.0.0.1"),
        (lambda url: url.removesuffix("/mcp"), "note", "resource_is_broader", "other servers"),
        (lambda url: f"{url}/v2", "error", "resource_mismatch", "the endpoint's complete URL"),
        (lambda url: "api://orders", "error", "resource_mismatch", "the public URL"),
    ],
)
async def test_doctor_different_resource_reports_difference(
    mock_server, url, transform_url, level, code, expected_text
):
    mock_server.metadata["resource"] = transform_url(url)
    findings = await run_doctor(url)
    assert code in findings.get_codes(level) and expected_text in findings.get_text(code)


@pytest.mark.parametrize(
    ("build_servers", "code", "expected_text"),
    [
        (lambda issuer: [f"{issuer}/"], "issuer_mismatch", "a trailing slash"),
        (lambda issuer: [f"{issuer}/unknown"], "no_discovery", "404"),
        (lambda issuer: ["not a URL"], "no_discovery", "spaces"),
        (lambda issuer: [], "no_authorization_server", "cannot log in"),
    ],
)
async def test_doctor_invalid_authorization_servers_is_error(
    mock_server, url, oidc, build_servers, code, expected_text
):
    mock_server.metadata["authorization_servers"] = build_servers(oidc.url)
    findings = await run_doctor(url)
    assert (findings.status, findings.get_codes("error")) == (1, {code}) and expected_text in findings.get_text(code)


async def test_doctor_issuer_without_pkce_is_error(mock_server, url, issuer):
    mock_server.metadata["authorization_servers"] = [issuer.url]
    assert "no_pkce" in (await run_doctor(url)).get_codes("error")


@pytest.mark.parametrize(
    ("headers", "level", "code", "expected_text"),
    [
        ({}, "error", "no_challenge", "resource_metadata="),
        ({"x-amzn-remapped-www-authenticate": "Bearer"}, "error", "no_challenge", "renamed"),
        ({"www-authenticate": "Bearer"}, "warning", "no_resource_metadata", "resource_metadata="),
        ({"www-authenticate": 'Bearer resource_metadata="SERVER_URL/x"'}, "error", "wrong_metadata_url", "which works"),
    ],
)
async def test_doctor_invalid_challenge_is_reported(mock_server, url, headers, level, code, expected_text):
    headers = {name: value.replace("SERVER_URL", mock_server.url) for name, value in headers.items()}
    mock_server.documents["/mcp"] = Response(status_code=401, headers=headers)
    findings = await run_doctor(url)
    assert findings.get_codes(level) == {code} and expected_text in findings.get_text(code)


async def test_doctor_missing_or_nonstandard_metadata_url_is_reported(mock_server, url):
    del mock_server.documents[f"{METADATA_PATH}/mcp"]
    assert (await run_doctor(url)).get_codes("error") == {"no_metadata"}
    mock_server.documents["/custom-metadata"] = mock_server.metadata
    mock_server.documents["/mcp"].headers["www-authenticate"] = (
        f'Bearer resource_metadata="{mock_server.url}/custom-metadata"'
    )
    findings = await run_doctor(url)
    assert (findings.status, findings.get_codes("warning")) == (0, {"metadata_not_well_known"})


async def test_doctor_incomplete_cors_is_reported(mock_server, live_server, url):
    assert "before authentication" in (await run_doctor(url, "--origin", BROWSER_ORIGIN)).get_text("cors_closed")
    await live_server.serve(CORSMiddleware(mock_server, [BROWSER_ORIGIN], ["*"], ["*"]), lifespan="off")
    assert (await run_doctor(url, "--origin", BROWSER_ORIGIN)).get_codes("error") == {"cors_challenge"}

    async def preflight_only_app(scope, receive, send):
        response = Response(headers={"access-control-allow-origin": "*", "access-control-allow-headers": "*"})
        await (response if scope["method"] == "OPTIONS" else mock_server)(scope, receive, send)

    await live_server.serve(preflight_only_app, lifespan="off")
    assert (await run_doctor(url)).get_codes("warning") == {"cors_headers", "cors_answer", "cors_metadata"}


@pytest.mark.parametrize(
    ("build_claims", "code", "expected_text"),
    [
        (lambda url, issuer: {"aud": url.replace("http:", "https:")}, "token_refused", "http for https"),
        (lambda url, issuer: {"aud": url, "iss": f"{issuer}/"}, "token_refused", "a trailing slash"),
        (lambda url, issuer: {"aud": url, "exp": 1}, "token_refused", "It has expired"),
        (lambda url, issuer: {"aud": url, "cnf": {"jkt": "key"}}, "token_refused", "this command sends bearer"),
        (lambda url, issuer: {"aud": url, "scope": "other"}, "insufficient_scope", "the scopes 'mcp'"),
    ],
)
async def test_doctor_rejected_token_reports_cause(serve_guard, url, issuer, build_claims, code, expected_text):
    await serve_guard(issuer=issuer.url, scopes=["mcp"])
    findings = await run_doctor(url, token=issuer.create_token(**build_claims(url, issuer.url)))
    assert code in findings.get_codes("error") and expected_text in findings.get_text(code)


async def test_doctor_invalid_cache_hints_are_reported(mock_server, url):
    mock_server.documents["/mcp"] = JSONResponse({"id": 1, "result": {"capabilities": {"tools": {}}, "ttlMs": "soon"}})
    assert "tools/list has ttlMs 'soon' and cacheScope None" in (await run_doctor(url)).get_text("bad_hints")


async def test_doctor_with_token_does_not_follow_redirect(mock_server, url, issuer):
    mock_server.documents["/mcp"] = RedirectResponse(f"{issuer.url}/mcp")
    assert (await run_doctor(url, token="secret")).get_codes("error") == {"redirect"} and not issuer.requests


async def test_doctor_plain_http_does_not_send_token(monkeypatch):
    monkeypatch.setattr(httpx2.AsyncClient, "send", lambda *_, **__: pytest.fail("a request was sent"))
    result = await run_command("doctor", "http://mcp.example.com/mcp", "--with-token", input="secret")
    assert result.exit_code == 2 and "plain http" in result.stderr


async def test_doctor_plain_http_is_reported(mock_server, url, monkeypatch):
    monkeypatch.setattr("mcpguard.cli.doctor.command.is_loopback", lambda url: False)
    assert "http instead of https" in (await run_doctor(url)).get_text("plain_http")


async def test_doctor_public_server_cannot_reference_private_address(mock_server, url, monkeypatch):
    async def deny_private_addresses(*_):
        return False

    monkeypatch.setattr(NetworkPolicy, "is_private_access_allowed", deny_private_addresses)
    assert "private or reserved" in (await run_doctor(url)).get_text("no_metadata")
    assert set(mock_server.requests) == {"/mcp"}


async def test_doctor_checks_at_most_five_issuers(mock_server, url):
    mock_server.metadata["authorization_servers"] = [f"{mock_server.url}/{index}" for index in range(7)]
    assert [finding["code"] for finding in (await run_doctor(url)).all].count("no_discovery") == 5


async def test_doctor_oversized_response_is_reported(mock_server, url, monkeypatch):
    monkeypatch.setattr("mcpguard.cli.doctor.probe.MAX_RESPONSE_SIZE", 1000)
    mock_server.documents["/mcp"] = Response("x" * 1001)
    assert "is over 1000 bytes" in (await run_doctor(url)).get_text("no_answer")


async def test_doctor_token_in_metadata_is_redacted(mock_server, url):
    mock_server.metadata["resource"] = f"{url}?token=the-secret"
    output = (await run_command("doctor", url, "--with-token", input="the-secret")).output
    assert "<the token>" in output and "the-secret" not in output


async def test_doctor_server_text_is_escaped_and_redacted(mock_server, url):
    token, escapes = "t" * 300, "\x1b]0;title\x07\x9b2J\u202e\n"
    mock_server.metadata.update(resource=escapes, authorization_servers=[escapes])
    headers = mock_server.documents["/mcp"].headers["www-authenticate"]
    error_body = {"error": {"message": f"{escapes} bad token {token}"}}
    mock_server.documents["/mcp"] = JSONResponse(error_body, 401, {"www-authenticate": headers})
    output = (await run_command("doctor", url, "--with-token", input=token)).output
    assert "bad token <the token>" in output and "t" * 10 not in output
    assert "\\x1b]0;title" in output and not any(escape in output for escape in ("\x1b]", "\x07", "\x9b", "\u202e"))


@pytest.mark.parametrize("token", ["", "t" * (16 * 1024 + 1), "two words", "caf\u00e9", "a\x1bb"], ids=len)
async def test_doctor_malformed_token_is_not_sent(mock_server, url, token):
    result = await run_command("doctor", url, "--with-token", input=token)
    assert result.exit_code == 2 and "one access token" in result.output
    assert mock_server.requests == []


async def test_doctor_url_without_scheme_is_usage_error(url):
    result = await run_command("doctor", url.removeprefix("http://"))
    assert result.exit_code == 2 and "must begin with" in result.output
