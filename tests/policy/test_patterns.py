import pytest

from mcpguard.policy.patterns import Patterns


@pytest.mark.parametrize(
    ("pattern", "matching", "other"),
    [("a*c", "a/b\nc", "a/b/c\n"), ("a?", "a?", "ab"), ("[ab]", "[ab]", "a"), ("a.b", "a.b", "a-b"), ("a", "a", "A")],
)
def test_match_star_is_only_wildcard(pattern, matching, other):
    assert [Patterns([pattern]).match(name) for name in (matching, other)] == [True, False]


def test_empty_pattern_list_matches_nothing():
    assert not Patterns([]).match("")
