import pytest

from mcpguard import Policy, PolicyError

HEADER = 'resource = "https://mcp.example.com/mcp"\nunmatched = "deny"\n'


@pytest.fixture
def load_policy(tmp_path, monkeypatch):
    def load_text(text, **variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        (tmp_path / "policy.toml").write_text(text)
        return Policy.load(tmp_path / "policy.toml")

    return load_text


def test_load_substitutes_variables_in_tables_and_lists(load_policy):
    text = """
        resource = "https://${TEST_HOST}/mcp"
        issuers = [{ url = "${TEST_UNSET:-https://id.example.com}", audiences = ["${TEST_EMPTY:-api}"] }]
        implies = { admin = ["${TEST_HOST}"] }
        cache.hints."tools/list".ttl = "${TEST_TTL:-1s}"
    """
    policy = load_policy(text, TEST_HOST="staging.example.com", TEST_EMPTY="", TEST_TTL="2m")
    assert (policy.resource, policy.implies) == ("https://staging.example.com/mcp", {"admin": ("staging.example.com",)})
    assert (policy.issuers[0].url, policy.issuers[0].audiences) == ("https://id.example.com", ("api",))
    assert policy.cache.hints["tools/list"].ttl == 120


def test_load_keeps_value_as_text(load_policy):
    value = '", anonymous = true, x = "${HOME}'
    rules = 'rules = [{ tools = ["a"], confirm = "$5 $${X} ${TEST_TEXT}" }]'
    [rule] = load_policy(HEADER + rules, TEST_TEXT=value).replace(audit=True).rules
    assert (rule.confirm, rule.anonymous) == ("$5 ${X} " + value, False)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        (
            'rules = [{ tools = ["a", "${TEST_UNSET}"] }]',
            "toml: rules #1: tools #2: the environment variable TEST_UNSET",
        ),
        ('scopes = ["${TEST_EMPTY}"]', "scopes #1: .* is empty"),
        ('scopes = ["${TEST"]', r"must begin \$\{NAME\}"),
        ('scopes = ["${TEST_UNSET:-${HOME}}"]', r"must begin \$\{NAME\}"),
        ("""rules = [{ tools = ["a"], when = "claims.sub != '${HOME}'" }]""", "when: .* not substituted"),
        ("""broker.scopes.admin = "claims.sub != '${HOME}'" """, "'admin': .* not substituted"),
    ],
)
def test_load_invalid_reference_raises_with_location(load_policy, text, expected_message):
    with pytest.raises(PolicyError, match=expected_message):
        load_policy(HEADER + text, TEST_EMPTY="")
