import asyncio
import re
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mcpguard import Guard, Policy, Principal
from mcpguard.authorization import RuleSet
from mcpguard.authorization.requirements import Requirements
from mcpguard.policy.conditions import Condition
from mcpguard.wire.requests import parse_request
from tests.support.asgi import RecordingApp, build_message, send_rpc
from tests.support.issuer import RESOURCE

BASE_SETTINGS = {"resource": RESOURCE, "issuers": [{"url": "https://id.example.com"}]}


def build_policy(*rules, unmatched="allow"):
    return Policy(**BASE_SETTINGS, rules=rules, unmatched=unmatched)


def test_visible_only_rule_lists_tool_without_allowing_it():
    rules = {"tools": ["*"], "scopes": ["x"]}, {"tools": ["a"], "visible": True}
    assert observe_decisions(rules, "allow", "ann", ["y"])[:2] == (["a"], [])


def is_read_allowed(policy, uri):
    request = parse_request(build_message("resources/read", {"uri": uri})[0])
    return asyncio.run(RuleSet(policy).is_allowed(request, Principal(issuer="i", subject="s")))


@pytest.mark.parametrize(
    ("pattern", "matching_uris", "other_uris"),
    [
        (
            "file:///etc/*",
            "FILE:///ETC/a file:/etc/a file://localhost/etc/a file://host/etc/a file:////etc//a file:///./etc/a "
            "file:///tmp/../etc/a file:///tmp/%2e%2e/etc/a file:///tmp/..;/etc/a file:///%65tc/a file:///%2565tc%252Fa "
            "file:\\\\\\etc\\a file:///etc file:///etc;x/a file:///etc./a file:///\uff45tc/a file:///e%09tc/a "
            "file:///%2525252565tc/a file:///tmp/..%2Fetc/a file:///tmp/\uff0e\uff0e/etc/a",
            "file:///etcetera file:///tmp/etc/a file:///tmp/a..b data:///etc/a",
        ),
        (
            "https://example.com/key",
            "https://EXAMPLE.com:443/key https://ann@example.com./key https://example.com/key/ "
            "https://example.com/key?a https://example.com/key#a https://example.com/key%00.png",
            "https://example.com/keys https://example.com:8443/key https://example.com/?key",
        ),
        ("*.env", "file:///a/.ENV file:///a/.env?x file:///a/%2Eenv/ file:///a%3F/.env#x", "file:///a/.envoy"),
        ("users://ann@example.com/*", "users://ann%40example.com/a", "users://bob@example.com/a"),
        ("users://7", "users://007 users://0_7 users://+7 users://7.0", "users://70 users://7.5"),
        ("docs://café", "docs://caf%C3%A9 docs://cafe\u0301", "docs://cafe"),
        ("db://orders?*", "db://orders db://orders?limit=1", "db://orders/1"),
    ],
)
def test_deny_rule_matches_every_uri_variant(pattern, matching_uris, other_uris):
    policy = build_policy({"resources": [pattern], "deny": True})
    assert [uri for uri in matching_uris.split() if is_read_allowed(policy, uri)] == []
    assert [uri for uri in other_uris.split() if not is_read_allowed(policy, uri)] == []


def test_allow_rule_matches_only_unambiguous_uris():
    policy = build_policy(
        {"resources": ["file:///public/*", "file:///*.txt", "db://orders?*", "a://b/"]}, unmatched="deny"
    )
    allowed = "a://b/ file:///public/a%20b file:///public/a?v=1 file:///a/b.txt db://orders?limit=1"
    denied = (
        "file:///PUBLIC/a file:///public/../key file:///key#.txt file:///key?.txt file:///key;.txt file:///key%00.txt"
    )
    assert [uri for uri in (allowed + " " + denied).split() if is_read_allowed(policy, uri)] == allowed.split()


@pytest.mark.parametrize("enforce", [True, False])
def test_method_condition_rejects_path_traversal(enforce):
    policy = build_policy({"methods": ["resources/read"], "when": "name.startsWith('home://ann/')", "enforce": enforce})
    assert is_read_allowed(policy, "home://ann/a")
    assert [is_read_allowed(policy, uri) for uri in ("home://ann/../bob/a", "home://ann/%2e%2e/bob/a")] == [
        not enforce
    ] * 2


@pytest.mark.parametrize("enforce", [True, False])
def test_condition_result_is_memoized_per_rule_set(enforce):
    policy = build_policy({"tools": ["a"], "when": "claims.sub == 'ann'", "enforce": enforce})
    request = parse_request(build_message("tools/call", {"name": "a"})[0])
    principal = Principal(issuer="i", subject="ann", claims={"sub": "ann"})
    with patch.object(Condition, "get_failure_reason", return_value=None) as get_failure_reason:
        for rule_set_count in 1, 2:
            [match] = asyncio.run(RuleSet(policy).get_requirements(request)).matches
            for _ in range(3):
                assert Requirements.from_match(match).find_error(principal, request) is None
            assert get_failure_reason.call_count == rule_set_count


NAMES = ["a", "ab", "b", "ba", "bab"]
SCOPES = ["x", "y"]
# Maps each CEL condition to an equivalent predicate of (subject, name), or to None if it depends on the arguments.
CONDITIONS = {
    "claims.sub == 'ann'": lambda subject, name: subject == "ann",
    "name.size() == 2": lambda subject, name: len(name) == 2,
    "args.n == 1": None,
}

rule_lists = st.lists(
    st.builds(
        lambda tools, effects, enforce: {"tools": tools, **effects, "enforce": enforce or "anonymous" in effects},
        st.lists(st.sampled_from([*NAMES, "*", "a*", "*b", "b*b"]), min_size=1, max_size=2),
        st.just({"deny": True})
        | st.fixed_dictionaries({"anonymous": st.just(True)}, optional={"when": st.sampled_from(list(CONDITIONS))})
        | st.fixed_dictionaries(
            {"scopes": st.lists(st.sampled_from(SCOPES), min_size=1, unique=True)},
            optional={"visible": st.booleans(), "when": st.sampled_from(list(CONDITIONS))},
        ),
        st.sampled_from([True, True, True, False]),
    ),
    min_size=1,
    max_size=5,
)
principals = st.tuples(st.sampled_from(["ann", "bob", None]), st.sets(st.sampled_from(SCOPES)))
unmatched_settings = st.sampled_from(["allow", "deny"])


def compute_expected_decision(rules, unmatched, subject, scopes, name):
    """Return (is_allowed, is_listed) for tool `name`, using a reference model of the documented rule semantics."""
    matching = [r for r in rules if r["enforce"] and any(re.fullmatch(p.replace("*", ".*"), name) for p in r["tools"])]
    if any(rule.get("deny") for rule in matching) or not (matching or unmatched == "allow"):
        return False, False
    failed = [
        r["when"] for r in matching if (predicate := CONDITIONS.get(r.get("when"))) and not predicate(subject, name)
    ]
    if any(subject or "claims" not in when for when in failed):
        return False, False
    if subject:
        is_allowed = all(scopes.issuperset(rule.get("scopes", ())) for rule in matching)
    else:
        is_allowed = bool(matching) and not failed and all(rule.get("anonymous") for rule in matching)
    return is_allowed, is_allowed or any(rule.get("visible") for rule in matching)


class KeyVerifier:
    """Accepts tokens of the form `key:subject:scopes`."""

    prefix = "key:"

    async def verify(self, token):
        _, subject, scopes = token.split(":")
        return Principal(issuer="keys", subject=subject, scopes=scopes.split(","), claims={"sub": subject})


def observe_decisions(rules, unmatched, subject, scopes):
    """Return the listed tools, the executed tools, and the status and challenge of a call to each tool."""

    async def send_requests():
        app = RecordingApp(lambda call: {"tools": [{"name": name, "inputSchema": {}} for name in NAMES]})
        guard = Guard(app, build_policy(*rules, unmatched=unmatched), verifiers=[KeyVerifier()])
        token = subject and f"key:{subject}:{','.join(scopes)}"
        listing = await send_rpc(guard, "tools/list", token=token)
        calls = [
            await send_rpc(guard, "tools/call", {"name": name, "arguments": {"n": 1}}, token=token) for name in NAMES
        ]
        executed = [call.params["name"] for call in app.calls if call.method == "tools/call"]
        listed = [tool["name"] for tool in listing.result["tools"]] if listing.status == 200 else None
        return listed, executed, [(call.status, call.headers.get("www-authenticate")) for call in calls]

    return asyncio.run(send_requests())


@given(rule_lists, unmatched_settings, principals)
def test_listing_and_calls_match_reference_model(rules, unmatched, principal):
    listed, executed, _ = observe_decisions(rules, unmatched, *principal)
    decisions = {name: compute_expected_decision(rules, unmatched, *principal, name) for name in NAMES}
    assert executed == [name for name in NAMES if decisions[name][0]]
    may_list = principal[0] or any(rule.get("anonymous") for rule in rules)
    assert listed == ([name for name in NAMES if decisions[name][1]] if may_list else None)


@given(
    rule_lists.flatmap(lambda rules: st.tuples(st.just(rules), st.permutations(rules))), unmatched_settings, principals
)
def test_rule_order_does_not_affect_decisions(orders, unmatched, principal):
    assert observe_decisions(orders[0], unmatched, *principal) == observe_decisions(orders[1], unmatched, *principal)


@given(st.data())
def test_deny_rule_matches_any_mix_of_escapes_and_case(data):
    def draw_variant(character):
        escaped = f"%{ord(character):02x}"
        padded = ["//", "/./", "\\", "/x/../"] if character == "/" else []
        return data.draw(st.sampled_from([character, character.upper(), escaped, escaped.replace("%", "%25"), *padded]))

    uri = (
        "file://"
        + "".join(map(draw_variant, "/etc/key"))
        + data.draw(st.sampled_from(["", "/", "?a", "#a", " ", ";a"]))
    )
    assert not is_read_allowed(build_policy({"resources": ["file:///etc/key"], "deny": True}), uri)
