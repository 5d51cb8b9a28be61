import copy
import sys

import pytest

from mcpguard import Guard, Policy, PolicyError
from tests.support.asgi import send_rpc

RESOURCE = 'resource = "https://mcp.example.com/mcp"\n'
ISSUER = '[[issuers]]\nurl = "https://id.example.com"\n'


@pytest.fixture
def load_policy(tmp_path):
    def write_and_load(content):
        path = tmp_path / "policy.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return Policy.load(path)

    return write_and_load


def test_load_equals_policy_built_in_code(load_policy):
    from_file = load_policy(
        RESOURCE + ISSUER + '[cache]\nmax_size = "1.5 MiB"\n[cache.hints."tools/list"]\nttl = "2m"\n'
    )
    cache = {"max_size": 1_572_864, "hints": {"tools/list": {"ttl": 120}}}
    issuers = [{"url": "https://id.example.com"}]
    assert from_file == Policy(resource="https://mcp.example.com/mcp", issuers=issuers, cache=cache)
    assert from_file.replace(scopes=["a"]).cache.hints["tools/list"].ttl == 120


def test_load_accepts_bom_and_crlf(load_policy):
    assert load_policy((RESOURCE + ISSUER).replace("\n", "\r\n").encode("utf-8-sig")) == load_policy(RESOURCE + ISSUER)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ((RESOURCE + ISSUER).encode("utf-16"), "save the file as UTF-8"),
        ("resource = “https://mcp.example.com”\n", "not valid TOML: Invalid value (at line 1, column 12)"),
        (ISSUER, "the key 'resource' is required"),
        (RESOURCE + 'scope = ["a"]\n' + ISSUER, "unknown key 'scope'. Did you mean 'scopes'?"),
        (RESOURCE + ISSUER + 'audience = ["a"]\n', "issuers #1: unknown key 'audience'. Did you mean 'audiences'?"),
        (RESOURCE + ISSUER + 'origins = ["a"]\n', "issuers #1: unknown key 'origins'. If it is a top-level key, move"),
        (RESOURCE + '[issuers]\nurl = "https://id.example.com"\n', "write [[issuers]], with double brackets"),
        (RESOURCE + 'issuers = "https://id.example.com"\n', "write [[issuers]], with double brackets"),
        (RESOURCE + 'scopes = "mcp"\n' + ISSUER, "scopes: expected a list"),
        (RESOURCE + 'scopes = ["a b"]\n' + ISSUER, "scopes #1: 'a b' is not one scope"),
        (RESOURCE + 'scopes = ["offline_access"]\n' + ISSUER, "do not require it"),
        (RESOURCE + 'origins = ["*"]\n' + ISSUER, "list each in full"),
        (RESOURCE + 'origins = ["https://a.example/app"]\n' + ISSUER, "has a path"),
        (RESOURCE + 'origins = ["moz-extension://abc/popup.html"]\n' + ISSUER, "has a path"),
        (RESOURCE + 'public_paths = ["healthz"]\n' + ISSUER, "must begin with a slash"),
        (RESOURCE + 'public_paths = ["/*"]\n' + ISSUER, "public_paths: this covers the MCP endpoint"),
        (RESOURCE + 'token_paths = ["/mcp"]\n' + ISSUER, "token_paths: this covers the MCP endpoint"),
        (RESOURCE + 'public_paths = ["/f*"]\ntoken_paths = ["/files/*"]\n' + ISSUER, "would need no token"),
        (RESOURCE + "max_body = 4\n" + ISSUER, "give a unit"),
        ('resource = "https://example.com/api/mcp"\npublic_paths = ["/mcp"]\n' + ISSUER, "covers the MCP endpoint"),
        ('resource = "mcp.example.com"\n' + ISSUER, "it must begin with https://"),
        ('resource = "https://mcp.example.com/#a"\n' + ISSUER, "fragment"),
        ('resource = "https://user@mcp.example.com"\n' + ISSUER, "user name"),
        ('resource = "https://mcp.example.com/a b"\n' + ISSUER, "characters that a URL cannot hold"),
        ('resource = "http://mcp.example.com[::1]"\n' + ISSUER, "invalid URL"),
        ('resource = "http://[::1].example.com"\n' + ISSUER, "invalid URL"),
        ('resource = "http://localhost.example.com"\n' + ISSUER, "it must use https"),
        ('resource = "http://10.0.0.1"\n' + ISSUER, "it must use https"),
        (RESOURCE + ISSUER.replace("https", "http"), "it must use https, unless the host is loopback"),
        (RESOURCE + ISSUER.replace('com"', 'com\u200b"'), "invisible characters"),
        (RESOURCE + ISSUER.replace('com"', 'com/.well-known/openid-configuration"'), "not a document's address"),
        (RESOURCE + ISSUER + ISSUER, "listed twice"),
        (RESOURCE + ISSUER + 'audiences = ["*"]\n', "no wildcard"),
        (RESOURCE + ISSUER + '[cache]\nmax_ttl = "1 hour"\n', "cache: max_ttl: '1 hour' is not a number with a unit"),
        (RESOURCE + ISSUER + "[cache]\nmax_ttl = -1\n", "max_ttl: -1 is not a number with a unit"),
        (RESOURCE + ISSUER + "[cache]\nmax_ttl = inf\n", "max_ttl: inf is not a number with a unit"),
        (RESOURCE + ISSUER + '[cache]\nvary = ["x-a, x-b"]\n', "is not the name of one header"),
        (RESOURCE + ISSUER + '[cache.hints."tools/list"]\nttl = 1\nuris = ["a"]\n', "applies only to resources/read"),
        (RESOURCE + ISSUER + "[cache]\nmax_size = 64\n", "give a unit"),
        (RESOURCE + ISSUER + '[cache.hints."tools/call"]\nttl = "1s"\n', "'tools/call': the method is not cacheable"),
        (RESOURCE + ISSUER + '[cache.hints."resources/read"]\nttl = "1s"\nscope = "public"\n', "in `uris`"),
    ],
)
def test_load_invalid_policy_reports_location_and_reason(load_policy, content, message):
    with pytest.raises(PolicyError, match=r"policy\.toml: ") as raised:
        load_policy(content)
    assert message in str(raised.value)


def test_guard_invalid_policy_raises_policy_error(app, tmp_path):
    with pytest.raises(PolicyError, match=r"absent\.toml: cannot be read"):
        Guard(app, tmp_path / "absent.toml")
    with pytest.raises(PolicyError, match="Did you mean 'origins'"):
        Guard(app, resource="https://mcp.example.com", issuer="https://id.example.com", origin=[])
    with pytest.raises(PolicyError, match="name at least one issuer"):
        Guard(app, resource="https://mcp.example.com")
    with pytest.raises(PolicyError, match="not both"):
        Guard(app, "policy.toml", issuer="https://id.example.com")


async def test_guard_short_secret_is_rejected_without_echo(new_guard, monkeypatch):
    monkeypatch.setenv("MCPGUARD_SECRET", "hunter2")
    with pytest.raises(PolicyError, match="at least 32 characters") as raised:
        new_guard()
    assert "hunter2" not in str(raised.value)


def test_load_secret_as_variable_name_is_not_echoed(load_policy):
    with pytest.raises(PolicyError, match="store_password_env: name an environment variable") as raised:
        load_policy(RESOURCE + 'store_password_env = "hunter2"\n' + ISSUER)
    assert "hunter2" not in str(raised.value)


def test_load_missing_extra_is_named(load_policy, monkeypatch):
    monkeypatch.setitem(sys.modules, "jsonschema_rs", None)
    with pytest.raises(PolicyError, match="validate_arguments: this needs the 'schemas' extra"):
        load_policy(RESOURCE + "validate_arguments = true\n" + ISSUER)


def test_policy_assignment_raises_attribute_error(load_policy):
    with pytest.raises(AttributeError, match="use replace"):
        load_policy(RESOURCE + ISSUER).scopes = ["admin"]


async def test_private_hint_without_uris_caches_per_principal(new_guard, app, issuer):
    guard, token = new_guard(cache={"hints": {"resources/read": {"ttl": "60s"}}}), issuer.create_token()
    for bearer_token in token, token, issuer.create_token(sub="bob"):
        await send_rpc(guard, "resources/read", {"uri": "docs://a"}, token=bearer_token)
    assert [call.principal.subject for call in app.calls] == ["alice", "bob"]


async def test_guard_accepts_asgi_app_with_http_app_method(app, issuer):
    app.http_app = lambda: app
    assert (
        await send_rpc(
            Guard(app, resource="https://mcp.example.com/mcp", issuer=issuer.url), "ping", token=issuer.create_token()
        )
    ).status == 200


@pytest.mark.parametrize("new_variable", ["OTHER_PASSWORD", None])
def test_validate_reload_changed_store_password_env_requires_restart(load_policy, new_variable):
    policy = load_policy(RESOURCE + 'store = "redis://localhost"\nstore_password_env = "PASSWORD"\n' + ISSUER)
    policy.replace(scopes=["a"]).validate_reload(policy)
    with pytest.raises(PolicyError, match=r"^store_password_env: this can change only with a restart"):
        policy.replace(store_password_env=new_variable).validate_reload(policy)


def test_deepcopy_policy_with_mappings_and_conditions_returns_equal_policy():
    policy = Policy(
        resource="http://localhost/mcp",
        broker={"upstream": "development", "scopes": {"admin": "claims.sub == 'ann'"}},
        issuers=[{"url": "https://id.example.com"}],
        implies={"admin": ["read"]},
        cache={"hints": {"tools/list": {"ttl": 1}}},
        rules=[{"tools": ["a"], "when": "claims.sub == 'ann'"}],
        limits=[{"rate": "1/second"}],
        unmatched="deny",
    )
    copied = copy.deepcopy(policy)
    assert copied == policy
    assert copied.expand_scopes(["admin"]) == {"admin", "read"}
    assert copied.rules[0].when.get_failure_reason({"claims": {"sub": "ann"}}) is None
    with pytest.raises(TypeError):
        copied.implies["admin"] = ()


def test_copy_replace_policy_validates_new_values(load_policy):
    policy = load_policy(RESOURCE + ISSUER)
    assert copy.replace(policy, scopes=["a"]).scopes == ("a",)
    with pytest.raises(PolicyError, match="scopes #1"):
        copy.replace(policy, scopes=["a b"])
