import re

import pytest

from mcpguard import Policy, PolicyError
from mcpguard.policy import Rule
from tests.support.findings import run_command
from tests.support.issuer import RESOURCE

BASE_SETTINGS = {"resource": RESOURCE, "issuers": [{"url": "https://id.example.com"}]}


def build_policy(*rules, unmatched="allow"):
    return Policy(**BASE_SETTINGS, rules=rules, unmatched=unmatched)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"scopes": ["a"]}, "requires at least one of tools"),
        ({"tool": ["a"], "deny": True}, "Did you mean 'tools'"),
        ({"tools": "a", "deny": True}, "expected a list"),
        ({"tools": [], "prompts": ["a"], "deny": True}, "tools: an empty list matches nothing"),
        ({"tools": ["a"]}, "restricts nothing"),
        ({"tools": ["a"], "scopes": []}, "restricts nothing"),
        ({"tools": ["a"], "deny": "false"}, "Expected `bool`"),
        ({"tools": ["a"], "methods": ["tools/call"], "deny": True}, "does not narrow"),
        *(
            ({"tools": [name], "deny": True}, "literally")
            for name in ("a?", "[ab]", "a,b", "a|b", "del_.*", ".*", "!a")
        ),
        ({"tools": ["a "], "deny": True}, "spaces around it"),
        ({"resources": ["file:///{path}"], "deny": True}, "literally"),
        ({"resources": ["/etc/*"], "deny": True}, "no scheme"),
        ({"resources": ["C:\\keys\\*"], "deny": True}, "no scheme"),
        ({"resources": ["a://1, b://2"], "deny": True}, "one string per URI"),
        ({"resources": ["file:///etc/"], "deny": True}, "does not cover the directory's contents"),
        ({"resources": ["file:///etc/"], "scopes": ["a"]}, "does not cover the directory's contents"),
        ({"resources": ["db://t?name=a"], "deny": True}, "query"),
        ({"resources": ["file:///a/../b"], "deny": True}, "would match nothing"),
        ({"methods": ["tool/call"], "deny": True}, "Did you mean 'tools/call'"),
        ({"methods": ["tools"], "deny": True}, "Did you mean 'tools/*'"),
        ({"tools": ["a"], "scopes": ["a b"]}, "not one scope"),
        ({"tools": ["a"], "scopes": ["offline_access"]}, "do not require it"),
        ({"tools": ["a"], "deny": True, "when": "claims.bad"}, "`deny` is unconditional"),
        ({"tools": ["a"], "deny": True, "scopes": ["a"]}, "regardless of scopes"),
        ({"tools": ["a"], "deny": True, "anonymous": True}, "applies to every client"),
        ({"tools": ["a"], "anonymous": True, "scopes": ["a"]}, "has no scopes"),
        ({"tools": ["a"], "anonymous": True, "confirm": "Sure?"}, "needs a token"),
        ({"tools": ["a"], "anonymous": True, "enforce": False}, "no effect in a dry run"),
        ({"methods": ["tools/*"], "anonymous": True}, "not their method"),
        ({"tools": ["a"], "confirm": "Sure?", "enforce": False}, "no effect in a dry run"),
        ({"tools": ["a"], "confirm": ""}, "is empty"),
        ({"methods": ["tools/*"], "confirm": "Sure?"}, "can prompt the user only in"),
        ({"resources": ["a://*"], "when": "!has(args.a)"}, "only tools and prompts have `args`"),
        ({"methods": ["tools/call"], "when": "!has(args.a)"}, "only tools and prompts have `args`"),
        *(
            ({"tools": ["a"], "when": when}, message)
            for when, message in {
                "": "not valid CEL",
                "claims.a = 1": "not valid CEL",
                "true": "is constant",
                "claim.sub == 'a'": "Did you mean 'claims'",
                "claims.sub == alice": "unknown variable 'alice'",
                "name.startswith('a')": "Did you mean 'startsWith'",
                "name.matches('(')": "not a valid regular expression",
                "name.matches(b'a')": "not a valid regular expression",
                "name.matches(args.pattern)": "literal pattern",
                "name.matches(name)": "literal pattern",
                "name.matches('a' + name)": "literal pattern",
                "name != '' && matches('a')": "write text.matches",
                "args.a.all(claims, claims.ok)": "shadows 'claims'",
                "args.a.all(x, x.all(y, y.all(z, z)))": "nested at most 2 deep, got 3",
            }.items()
        ),
    ],
)
def test_invalid_rule_is_rejected_with_reason(rule, message):
    with pytest.raises(PolicyError, match=f"^rules #2: .*{re.escape(message)}"):
        build_policy({"tools": ["fine"], "deny": True}, rule)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rules": [{"tools": ["a"], "deny": True}]}, "rules require the key unmatched"),
        ({"unmatched": "DENY"}, "unmatched: invalid value 'DENY'. Did you mean 'deny'?"),
        ({"rules": ["a"]}, "rules #1: expected a table, got str"),
        ({"origins": ["https://*.example.com"]}, "is not an origin"),
        ({"origins": ["app.example.com"]}, "is not an origin"),
        ({"unmatched": "deny"}, "unmatched: with no rules"),
        ({"limits": [{"tools": ["a"]}]}, "limits #1: the key 'rate' is required"),
        ({"limits": [{"rate": "60/fortnight"}]}, "is not a rate"),
        ({"limits": [{"rate": "5/0 seconds"}]}, "is not a rate"),
        ({"limits": [{"rate": "0/minute"}]}, "would allow nothing"),
        ({"limits": [{"rate": "1/second; 100/day"}]}, "a separate [[limits]] table"),
        ({"limits": [{"rate": "1/second", "per": "user"}]}, "per: "),
        ({"limits": [{"rate": "1/second", "tools": []}]}, "matches nothing"),
        ({"limits": [{"rate": "1/second"}, {"rate": "1 per second"}]}, "limits #2: this duplicates limits #1"),
    ],
)
def test_invalid_setting_is_rejected_with_reason(settings, message):
    with pytest.raises(PolicyError, match=re.escape(message)):
        Policy(**BASE_SETTINGS, **settings)


async def test_explain_accepts_prompt_arguments(policy_file):
    path = policy_file('unmatched = "deny"\nrules = [{prompts = ["greet"], when = "args.to == claims.sub"}]')
    options = "--prompt", "greet", "--args", '{"to": "alice"}', "--claims", '{"sub": "alice"}'
    assert (await run_command("explain", path, *options)).exit_code == 0


@pytest.mark.parametrize("key", ["confirm", "message"])
def test_displayed_text_accepts_emoji_and_lines_but_no_control_characters(key):
    text = "Ask\xa0an admin \U0001f469\u200d\U0001f4bb\nfirst."
    settings = {"tools": ["a"], "when": "claims.sub == 'ann'"}
    assert getattr(Rule(**settings, **{key: text + "\n"}), key) == text
    for invalid_text in " ", "\x1b[2J":
        with pytest.raises(PolicyError, match="empty, or has a control character"):
            Rule(**settings, **{key: invalid_text})
