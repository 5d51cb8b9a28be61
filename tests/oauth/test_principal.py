import copy

import pytest

from mcpguard import Principal

ARGUMENTS = {
    "issuer": "https://id.example.com",
    "subject": "alice",
    "client": "app",
    "scopes": ["read"],
    "claims": {"roles": ["reader"]},
    "expiry": 1000,
}


@pytest.mark.parametrize(
    "changes", [{}, {"subject": "bob"}, {"scopes": "read write"}, {"claims": {"team": "red"}}, {"expiry": None}]
)
def test_principal_replace_changes_only_given_arguments(changes):
    principal = Principal(**ARGUMENTS)
    assert copy.replace(principal, **changes) == Principal(**ARGUMENTS | changes)
    assert principal == Principal(**ARGUMENTS)


def test_principal_replace_with_unknown_argument_raises_type_error():
    with pytest.raises(TypeError, match="username"):
        copy.replace(Principal(**ARGUMENTS), username="bob")


def test_principal_deepcopy_equals_original():
    principal = Principal(**ARGUMENTS)
    assert copy.deepcopy(principal) == principal
