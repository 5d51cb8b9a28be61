"""Targets for the parsers of policy files, conditions and store URLs."""

import os
import posixpath
import tomllib
from unittest import mock
from urllib.parse import unquote, urlsplit

import cel

from mcpguard import Policy, PolicyError
from mcpguard.policy.conditions import Condition
from mcpguard.policy.conditions.predicates import is_within, starts_with
from mcpguard.policy.interpolation import interpolate_table
from mcpguard.policy.store import add_store_password, parse_redis_url, validate_store_url

VARIABLE_VALUE = 'p@ss/${FUZZ_VALUE}"\n[a]:#?%41'
CONDITION_VARIABLES = {
    "args": {"path": "/data/a.txt", "count": 3, "tags": ["a", "b"], "options": {"mode": "read"}},
    "claims": {"sub": "alice", "email": "alice@example.com"},
}


def set_environment_variable():
    return mock.patch.object(os, "environ", {"FUZZ_VALUE": VARIABLE_VALUE})


def check_interpolation(data):
    """An escaped string is restored, and a variable's value is inserted once and verbatim."""
    text = data.decode(errors="replace")

    def interpolate_text(template):
        return interpolate_table({"resource": template}, Policy)["resource"]

    with set_environment_variable():
        assert interpolate_text(text.replace("${", "$${")) == text
        try:
            result = interpolate_text(text)
        except PolicyError as error:
            assert "${" in text
            assert VARIABLE_VALUE not in str(error)
        else:
            assert interpolate_text("${FUZZ_VALUE}" + text) == VARIABLE_VALUE + result


def check_policies(data):
    """Any TOML document is a policy that survives a copy, or raises `PolicyError`."""
    try:
        table = tomllib.loads(data.decode())
    except ValueError, RecursionError:
        return
    try:
        with set_environment_variable():
            policy = Policy(**interpolate_table(table, Policy))
    except PolicyError:
        return
    assert policy.replace() == policy


def check_conditions(data):
    """Rewriting may only make a condition stricter: if it passes, the library's result for the source is true."""
    source = data.decode(errors="replace")
    try:
        condition = Condition(source, CONDITION_VARIABLES)
    except ValueError:
        return
    if condition.get_failure_reason(CONDITION_VARIABLES) is None:
        functions = {"within": is_within, "lowerAscii": lambda text: text.encode().lower().decode()}
        assert cel.compile(source).execute(CONDITION_VARIABLES | functions) is True


def check_paths(data):
    """A definite result agrees with the location that an app resolves, with or without percent-decoding."""
    text = data.decode(errors="replace")
    result = is_within(text, "/data/public")
    for path in text, unquote(text), unquote(text).replace("\\", "/"):
        resolved = "/" + posixpath.normpath(path).lstrip("/") + "/"
        if path.startswith("/"):
            assert result in (None, resolved.startswith("/data/public/"))
            if starts_with(text, "/data/public/") is not None and resolved != "/data/public/":
                assert starts_with(text, "/data/public/") == resolved.startswith("/data/public/")
    if is_within(text, "https://example.com/v1"):
        assert urlsplit(text).hostname == "example.com"
        assert f"{posixpath.normpath('/' + unquote(urlsplit(text).path).lstrip('/'))}/".startswith("/v1/")
    if starts_with(text, "https://example.com"):
        assert urlsplit(text).hostname == "example.com"


def check_store_urls(data):
    """An error never quotes a password, and adding the password changes no other part of the address."""
    url = data.decode(errors="replace")
    try:
        validate_store_url(url)
    except ValueError as error:
        assert "secret" not in str(error)
        return
    if url.startswith("redis") and (address := parse_redis_url(url)).password is None:
        assert all(host and 0 < port < 65536 for host, port in address.nodes)
        with set_environment_variable():
            url_with_password = add_store_password(url, "FUZZ_VALUE")
        assert vars(parse_redis_url(url_with_password)) == vars(address) | {"password": VARIABLE_VALUE}


CORPUS = {
    check_interpolation: [b"a${FUZZ_VALUE}b${UNSET:-default}$${c}$", b"${UNSET}", b"${FUZZ_VALUE:-}${"],
    check_policies: [
        b'resource = "${UNSET:-https://mcp.example.com/mcp}"\nscopes = ["a"]\nunmatched = "deny"\nstore = "memory"\n'
        b'[[issuers]]\nurl = "https://id.example.com"\n'
        b'[[rules]]\ntools = ["read_*"]\nresources = ["file:///a/*"]\nscopes = ["b"]\nmessage = "${FUZZ_VALUE}"\n'
        b'[[limits]]\nrate = "10/minute"\n[[dispatchers]]\ntool = "run"\ncalls = "tools"\n'
        b'[cache.hints]\n"tools/list" = { ttl = "10m", scope = "public" }\n',
        b'resource = "http://127.0.0.1:8000/mcp"\naudit = true\n[broker]\nupstream = "development"\n',
    ],
    check_conditions: [
        b'args.path.within("/data") && !args.path.startsWith("/etc/") // a)\n|| args.count > 2',
        b"args.tags.all(tag, tag.matches(r'^[a-z]+$')) && claims.email.lowerAscii().endsWith('@example.com')",
        b"args['options'].mode.contains('''ea''') ? args.path.endsWith(claims.sub) == false : has(args.count)",
        b'args.path.contains("/data/") && size(b"\\x00") == 1 && {"a": 1}.a in [1, 2.0]',
    ],
    check_paths: [b"/data/public/a/b.txt", b"//data/./public/%2e%2e/a", b"/data/a", b"https://example.com/v1/a?b#c"],
    check_store_urls: [
        b"redis://app:secret@localhost:6379/0",
        b"rediss://app@localhost/1?ssl_ca_certs=/ca.pem",
        b"redis+cluster://app:@a:1,[::1]:2",
        b"redis+sentinel://a,b:26379/primary/2",
        b"redis://app:\n@localhost",
        b"sqlite:///~/state.db",
    ],
}
