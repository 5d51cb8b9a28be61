import re

import pytest

from mcpguard import Policy, PolicyError
from mcpguard.policy.conditions import Condition
from mcpguard.wire.tools import ListedTool
from tests.support.asgi import send_rpc
from tests.support.issuer import RESOURCE


@pytest.fixture
def is_allowed(new_guard, app, issuer):
    """`await is_allowed(when, arguments, **claims)` calls a tool, and checks that only an allowed call is forwarded."""
    app.handler = lambda call: {"tools": [{"name": "tool", "inputSchema": {}}]}

    async def call_tool(when, arguments=None, **claims):
        app.calls.clear()
        guard = new_guard(rules=[{"tools": ["tool"], "when": when}], unmatched="deny")
        params = {"name": "tool", "arguments": arguments or {}}
        response = await send_rpc(guard, "tools/call", params, token=issuer.create_token(**claims))
        is_forwarded = any(call.method == "tools/call" for call in app.calls)
        assert is_forwarded or response.status_and_reason == (403, "condition_failed")
        return is_forwarded

    return call_tool


TRAVERSALS = ["..", "../secret", "a/../../b", "..\\b", "%2e%2e/b", "%252e%252e%2fb", ".\t./b", "..;/b", "\uff0e./b"]


@pytest.mark.parametrize(
    "when",
    [
        'args.path.startsWith("/data/pub/")',
        'args.path.lowerAscii().startsWith("/data/" + "pub/")',
        '["/data/pub/"].exists(prefix, args["path"].startsWith(prefix))',
        '[args.path].all(path, path.within("/data/pub"))',
        'args.path.matches("^/data/pub/")',
        'args.path.matches("/data/pub/.*")',
        'args.path.contains("/pub/")',
        '!args.path.startsWith("/etc/")',
        'args.path.startsWith("/etc/") != true',
    ],
)
async def test_prefix_test_rejects_parent_segment(is_allowed, when):
    for suffix in [*TRAVERSALS, "a/" * 5000 + "../b"]:
        assert not await is_allowed(when, {"path": f"/data/pub/{suffix}"}), suffix
    for suffix in "a..b.txt", "..hidden", "Müller 100%.txt":
        assert await is_allowed(when, {"path": f"/data/pub/{suffix}"}), suffix


@pytest.mark.parametrize(
    ("when", "value", "expected"),
    [
        ('args.a.startsWith("docs")', "docs/../secret", False),
        ('args.a.startsWith("SELECT ")', "SELECT '/../'", True),
        ('args.a.startsWith("data:image/png")', "data:image/png;base64," + "A" * 20_000, True),
        ('args.a.startsWith("/pub/") || claims.sub == "alice"', "/pub/../a", True),
        ('!args.a.startsWith("/etc/")', "//etc/passwd", False),
        ('!args.a.startsWith("/etc/")', "/./ETC/passwd", False),
        ('!args.a.startsWith("/data/secret")', "/data//secret.txt", False),
        ('!args.a.startsWith("/data/secret")', "/data/./Secret.txt", False),
        ('!args.a.startsWith("/data/secret")', "/data/public.txt", True),
        ('!args.a.startsWith("/data/secret/")', "/data/secrets.txt", True),
        ('!args.a.startsWith("/data/secret/")', "secret/a", False),
        ('!args.a.startsWith("/admin")', "hello", True),
        ('args.a.startsWith("/pub/") || args.a.startsWith("docs/")', "docs/a", True),
        ('!args.a.contains("/secret/")', "/data/public.txt", True),
        ('args.a.contains("import")', "import '../a'", True),
        ('!args.a.startsWith("/")', "docs/a", True),
        ('!args.a.startsWith("/")', 5, False),
        ('args.a.startsWith("https://example.com")', "https://example.com:8443/a", True),
        ('args.a.startsWith("https://example.com")', "https://example.com.example.org/", False),
        ('args.a.startsWith("https://example.com")', "https://example.com:1@example.org/", False),
        ('args.a.startsWith("https://")', "https://example.com/", True),
        ('args.a.endsWith("example.com")', "ann@example.com", True),
        ('args.a.endsWith("example.com")', "ann@notexample.com", False),
        ('args.a.endsWith("test.py")', "unittest.py", True),
        ('args.a.matches("a") != true', 5, False),
    ],
    ids=lambda value: str(value)[:40],
)
async def test_string_function_respects_boundaries(is_allowed, when, value, expected):
    assert await is_allowed(when, {"a": value}) is expected


@pytest.mark.parametrize(
    ("path", "directory", "expected"),
    [
        ("/data/pub", "/data/pub/", True),
        ("/data//./pub/a", "/data/pub", True),
        ("/data/public", "/data/pub", False),
        ("/data", "/data/pub", False),
        ("/DATA/pub/a", "/data/pub", None),
        ("//data/pub/a", "/data/pub", None),
        ("/data/pub\\a", "/data/pub", None),
        ("/data/%70ub/a", "/data/pub", None),
        ("data/pub/a", "/data/pub", None),
        ("/data/pub/a", "", None),
        ("/home/../a", "/home/..", None),
        ("./docs/a", "docs", True),
        ("~/.ssh", ".", None),
        ("file:/etc/passwd", ".", None),
        ("c:/data\\a", "C:\\data", True),
        ("D:\\data\\a", "C:\\data", False),
        ("HTTPS://Example.com/api?page=2", "https://example.com/api", True),
        ("https://example.com/api2", "https://example.com/api", False),
        ("https://example.com@example.org/", "https://example.com", False),
        ("https://example.com\\@example.org/", "https://example.com", None),
        ("https://example.com?/api", "https://example.com/api", False),
        (["/data/pub"], "/data/pub", None),
    ],
)
async def test_within_compares_segments_and_fails_if_ambiguous(is_allowed, path, directory, expected):
    arguments = {"path": path, "directory": directory}
    assert await is_allowed("args.path.within(args.directory)", arguments) is (expected is True)
    assert await is_allowed("!args.path.within(args.directory)", arguments) is (expected is False)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, True),
        ({"email_verified": True}, True),
        ({"email_verified": "true"}, True),
        ({"email_verified": False}, False),
        ({"email_verified": "false"}, False),
        ({"xms_edov": False}, False),
    ],
)
@pytest.mark.parametrize("when", ['claims.email == "a@example.com"', 'claims.exists(k, claims[k] == "a@example.com")'])
async def test_unverified_email_is_absent(is_allowed, when, flags, expected):
    assert await is_allowed(when, email="a@example.com", **flags) is expected


@pytest.mark.parametrize(
    ("when", "usage"),
    [
        ("lowerAscii() == claims.sub", "value.lowerAscii() or lowerAscii(argument)"),
        ('claims.sub.lowerAscii("a") == "a"', "value.lowerAscii()"),
        ('claims.sub.startsWith("a", "b")', "value.startsWith(argument)"),
        ("size(claims.groups, 1) > 0", "size(argument)"),
        ("claims.sub.int() > 0", "write int(argument)"),
        ('timestamp(claims.time).getHours("UTC") > 8', "value.getHours()"),
    ],
)
def test_call_with_wrong_signature_is_rejected_at_load(when, usage):
    with pytest.raises(PolicyError, match=re.escape(usage)):
        Policy(resource=RESOURCE, issuers=[{"url": "https://id.example.com"}], rules=[{"tools": ["a"], "when": when}])


async def test_commas_inside_argument_do_not_count_as_arguments(is_allowed):
    when = 'size([1, 2]) == size({"a": 1, "b": 2}) && lowerAscii(["A,", "B"][0]) == args.size.lowerAscii()'
    assert await is_allowed(when, {"size": "a,"})


async def test_computed_email_suffix_requires_label_boundary(is_allowed):
    when = '["example.com"].exists(domain, claims.email.endsWith(domain))'
    assert await is_allowed(when, email="ann@example.com")
    assert not await is_allowed(when, email="ann@notexample.com")


@pytest.mark.parametrize(
    "when",
    [
        'claims.email.endsWith("example.com")',
        "claims['email'].lowerAscii().endsWith('example.com')",
        'claims.upn.contains("@example.com")',
        'claims.email.matches("example.com$")',
        r'claims.email.matches(r"^.*@example\.com")',
    ],
)
def test_email_test_without_delimiter_is_rejected_at_load(when):
    issuers = [{"url": "https://id.example.com"}]
    hint = re.escape("Write endsWith('@example.com')")
    with pytest.raises(PolicyError, match=hint):
        Policy(resource=RESOURCE, issuers=issuers, rules=[{"tools": ["a"], "when": when}], unmatched="deny")
    with pytest.raises(PolicyError, match=hint):
        Policy(resource=RESOURCE, broker={"upstream": "https://id.example.com", "client_id": "a", "allow": when})


@pytest.mark.parametrize(
    ("annotations", "is_destructive"),
    [(None, True), ({"readOnlyHint": True}, False), ({"destructiveHint": False}, False), ({"readOnlyHint": 1}, True)],
)
def test_tool_variable_has_default_hints(annotations, is_destructive):
    condition = Condition("tool.annotations.destructiveHint", ["tool"])
    variable = ListedTool("a", annotations=annotations).to_variable()
    assert condition.get_failure_reason({"tool": variable}) == (None if is_destructive else "gave false")
