import pytest

from mcpguard.oauth.www_authenticate import parse_challenges


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("", {}),
        ("Bearer", {"bearer": {}}),
        ('BEARER Scope = "a b", error=invalid_token', {"bearer": {"scope": "a b", "error": "invalid_token"}}),
        (
            'Basic realm="x", DPoP algs="ES256", Bearer',
            {"basic": {"realm": "x"}, "dpop": {"algs": "ES256"}, "bearer": {}},
        ),
        (r'Bearer note="\", scope=\"admin", scope="a"', {"bearer": {"note": '", scope="admin', "scope": "a"}}),
        ("Bearer resource_metadata=https://a.test/m?b=c", {"bearer": {"resource_metadata": "https://a.test/m?b=c"}}),
        ('Bearer scope="a", scope="b", Bearer error="c"', {"bearer": {"scope": "a"}}),
    ],
)
def test_parse_challenges_returns_parameters_by_scheme(header, expected):
    assert parse_challenges(header) == expected


def test_parse_challenges_ignores_input_after_16_kib():
    assert parse_challenges(f'Bearer realm="{"x" * 16_000}", {" " * 1000}DPoP').keys() == {"bearer"}
