"""Fixtures that set `MCPGUARD_SECRET` for the guards that a test creates."""

import pytest

FIRST_SECRET, SECOND_SECRET = "first-" * 6, "second-" * 6


@pytest.fixture
def use_secrets(monkeypatch):
    """`use_secrets(new, old)` sets the variable, and `use_secrets()` removes it."""

    def set_secrets(*values):
        monkeypatch.delenv("MCPGUARD_SECRET", raising=False)
        if values:
            monkeypatch.setenv("MCPGUARD_SECRET", ",".join(values))

    return set_secrets


@pytest.fixture
def with_secret(use_secrets):
    use_secrets(FIRST_SECRET)
