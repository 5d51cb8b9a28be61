import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mcpguard.authorization.pattern_index import PatternIndex
from mcpguard.policy.patterns import match_pattern
from tests.support.asgi import send_rpc

SPELLINGS = ["delete_file", "delete-file", "deleteFile", "DeleteFile", "DELETE_FILE", "delete.file"]


@given(st.sets(st.text("ab*", min_size=1, max_size=6), max_size=40), st.text("ab", max_size=6))
def test_pattern_index_finds_same_patterns_as_linear_scan(patterns, text):
    expected = {pattern for pattern in patterns if match_pattern(pattern, text)}
    assert set(PatternIndex(patterns).find_matches(text)) == expected


@pytest.mark.parametrize("pattern", [*SPELLINGS, "deletefile", "delete-*", "*File", "delete_*"])
async def test_deny_rule_matches_every_word_separator(new_guard, app, issuer, pattern):
    guard, token = new_guard(rules=[{"tools": [pattern], "deny": True}], unmatched="allow"), issuer.create_token()
    for name in SPELLINGS:
        assert (await send_rpc(guard, "tools/call", {"name": name}, token=token)).status == 403, name
    assert app.calls == []


@pytest.mark.parametrize(
    ("rule", "unmatched", "name", "expected_status"),
    [({"tools": ["read_*"], "deny": True}, "allow", "readme", 200), ({"tools": ["a_b"]}, "deny", "a-b", 403)],
)
async def test_word_separators_do_not_widen_wildcard_or_grant(
    new_guard, issuer, rule, unmatched, name, expected_status
):
    guard = new_guard(rules=[rule], unmatched=unmatched)
    assert (await send_rpc(guard, "tools/call", {"name": name}, token=issuer.create_token())).status == expected_status


@pytest.mark.parametrize("pattern", ["file:///data/*.t{}.x", "file:///data/*.t{}.*"])
async def test_long_list_under_many_rules_is_filtered_without_blocking_other_tasks(new_guard, app, issuer, pattern):
    rules = [{"resources": [pattern.format(number)], "scopes": [f"s{number % 2}"]} for number in range(1000)]
    resources = [{"uri": f"file:///data/report.t{number}.x"} for number in range(1000)]
    app.handler = lambda call: {"resources": resources}
    guard = new_guard(rules=rules, unmatched="deny")
    listing = asyncio.create_task(send_rpc(guard, "resources/list", token=issuer.create_token(scope="s0")))
    iteration_count = 0
    while not listing.done():
        iteration_count += bool(app.calls)
        await asyncio.sleep(0)
    assert listing.result().result["resources"] == resources[::2]
    assert iteration_count > 3
