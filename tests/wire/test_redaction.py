import pytest

from mcpguard.wire.redaction import redact_uri


@pytest.mark.parametrize(
    ("uri", "expected"),
    [
        ("postgres://app:secret@db:5432/orders", "postgres://***@db:5432/orders"),
        ("postgres://app:s@e/c?r#et@db/orders", "postgres://***@db/orders"),
        ("https://secret@git.example.com/a", "https://***@git.example.com/a"),
        ("redis://:secret@cache", "redis://***@cache"),
        ("archive://zip/https://app:secret@example.com/a", "archive://zip/https://***@example.com/a"),
        ("https://example.com/a?sig=se=cret&secret&empty=", "https://example.com/a?sig=***&***&empty="),
        ("urn:report?key=secret", "urn:report?key=***"),
        ("https://example.com/a#access_token=secret&b=secret", "https://example.com/a#access_token=***&b=***"),
        ("jdbc:sqlserver://db;user=app;password=secret", "jdbc:sqlserver://db;user=***;password=***"),
        ("jdbc:sqlserver://db;password=a@secret", "jdbc:sqlserver://***@***"),
        ("https://app:secret@example.com/a?key=a@secret", "https://***@***"),
        ("postgres://app:" + "secret" * 1000 + "@db", "postgres://***@"),
    ],
    ids=lambda value: value[:40],
)
def test_redact_uri_with_credentials_replaces_them(uri, expected):
    assert redact_uri(uri) == expected


@pytest.mark.parametrize(
    "text", ["search", "why?", "file:///a/b.txt#top", "https://example.com:8443/@scope/a", "http://[::1]/@a", "a@b.c"]
)
def test_redact_uri_without_credentials_returns_text(text):
    assert redact_uri(text) == text
