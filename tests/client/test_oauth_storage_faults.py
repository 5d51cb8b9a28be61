"""Refreshes of rotating tokens while the token storage fails."""

import errno
import os

import httpx2
import pytest

from mcpguard.client import StoredOnly
from mcpguard.client.storage import SealedTokenStorage
from mcpguard.crypto import Secret
from mcpguard.stores import MemoryStore, StoreError
from tests.support.servers import wait_until


class Fault:
    """A storage fault that a test switches, or that starts when the issuer receives a refresh token."""

    is_active = False
    starts_at_refresh = False


@pytest.fixture
def fault(monkeypatch, mock_oauth):
    fault, open_file = Fault(), os.open

    def open_unless_full(path, *arguments, **options):
        if fault.is_active and str(path).endswith(".new"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return open_file(path, *arguments, **options)

    def rotate_tokens():
        fault.is_active |= fault.starts_at_refresh
        number = len(mock_oauth.get_requests("/token"))
        tokens = {"access_token": f"access-{number}", "refresh_token": f"refresh-{number}", "expires_in": 100}
        return httpx2.Response(200, json=tokens)

    monkeypatch.setattr(os, "open", open_unless_full)
    mock_oauth.token = rotate_tokens
    return fault


def get_used_refresh_tokens(mock_oauth):
    return [form["refresh_token"] for form in mock_oauth.get_forms() if "refresh_token" in form]


async def get_sent_token(mock_oauth, auth):
    return (await mock_oauth.post(auth)).request.headers["authorization"].removeprefix("Bearer ")


async def test_refresh_on_full_disk_is_postponed(mock_oauth, create_browser_auth, fault, clock):
    auth = create_browser_auth()
    await auth.login()
    clock.shift(95)
    fault.is_active = True
    assert (await get_sent_token(mock_oauth, auth), get_used_refresh_tokens(mock_oauth)) == ("access-1", [])
    fault.is_active = False
    assert (await get_sent_token(mock_oauth, auth), get_used_refresh_tokens(mock_oauth)) == ("access-2", ["refresh-1"])


@pytest.fixture
async def token_file(mock_oauth, create_browser_auth, fault, clock, token_directory):
    """The file of a session whose refreshed tokens could not be written."""
    await create_browser_auth().login()
    clock.shift(95)
    fault.starts_at_refresh = True
    assert await get_sent_token(mock_oauth, create_browser_auth()) == "access-2"
    fault.starts_at_refresh = False
    [path] = token_directory.glob("session-*.json")
    return path


async def test_refresh_with_failed_write_keeps_new_tokens_and_never_replays(
    mock_oauth, create_browser_auth, fault, clock, token_file
):
    assert "refresh-1" not in token_file.read_text()
    assert await get_sent_token(mock_oauth, create_browser_auth()) == "access-2"
    fault.is_active = False
    await wait_until(lambda: "refresh-2" in token_file.read_text(), 60)
    clock.shift(95)
    assert await get_sent_token(mock_oauth, create_browser_auth()) == "access-3"
    assert (get_used_refresh_tokens(mock_oauth), len(mock_oauth.logins)) == (["refresh-1", "refresh-2"], 1)


async def test_unsaved_tokens_after_logout_by_other_process_are_discarded(create_browser_auth, fault, token_file):
    token_file.unlink()
    fault.is_active = False
    assert await create_browser_auth().session() is None


async def test_refresh_during_store_outage_stores_new_tokens_for_other_replica(
    mock_oauth, create_browser_auth, create_machine_auth, fault, clock, monkeypatch
):
    store, secret, failures = MemoryStore(), Secret.generate(), []
    storage = SealedTokenStorage(store, secret)
    write_data = storage._write_data

    async def fail_twice(*arguments):
        if fault.is_active and len(failures) < 2:
            failures.append(arguments)
            raise StoreError("the store is paused")
        await write_data(*arguments)

    monkeypatch.setattr(storage, "_write_data", fail_twice)
    await create_browser_auth(tokens=storage).login()
    clock.shift(95)
    fault.starts_at_refresh = True
    assert await get_sent_token(mock_oauth, create_browser_auth(tokens=storage)) == "access-2"
    replica = create_machine_auth(login=StoredOnly(), client=(), tokens=SealedTokenStorage(store, secret))
    assert ((await replica.session()).refresh_token, len(failures)) == ("refresh-2", 2)
