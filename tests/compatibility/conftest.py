"""Fixtures that restore what a release wrote. Each test that uses them runs once for each directory in `data/`."""

import json
import shutil
from pathlib import Path

import pytest
import time_machine

from tests.compatibility import deployment
from tests.compatibility.snapshots import SNAPSHOT_NAMES, restore_store

RELEASE_DIRECTORIES = sorted(path.parent for path in Path(__file__).parent.glob("data/*/values.json"))


@pytest.fixture(params=RELEASE_DIRECTORIES, ids=lambda path: path.name)
def release_directory(request):
    return request.param


@pytest.fixture
def release_values(release_directory):
    """The values that the release sent to its clients."""
    return json.loads((release_directory / "values.json").read_text())


@pytest.fixture
def release_clock(release_values):
    """The clock, frozen one second after the release wrote its fixtures."""
    with time_machine.travel(release_values["time"] + 1, tick=False) as clock:
        yield clock


@pytest.fixture
def has_secret():
    """Whether `MCPGUARD_SECRET` is set. A test overrides this with a parameter."""
    return True


@pytest.fixture
def mock_network(monkeypatch, release_clock, has_secret):
    """The mock issuer and remote server, with the deployment's environment variables and clock in effect."""
    monkeypatch.delenv("MCPGUARD_SECRET", raising=False)
    for name, value in deployment.create_environment(has_secret=has_secret).items():
        monkeypatch.setenv(name, value)
    network = deployment.MockNetwork()
    with network.patch_httpx():
        yield network


@pytest.fixture(params=["sqlite", "redis"])
def store_backend(request):
    return request.param


@pytest.fixture
def empty_store_url(request, store_backend, tmp_path):
    if store_backend == "redis":
        return request.getfixturevalue("redis_server").url
    return f"sqlite:///{tmp_path / 'store.db'}"


@pytest.fixture
def restored_store_url(empty_store_url, mock_network, release_directory, store_backend, has_secret):
    restore_store(empty_store_url, (release_directory / SNAPSHOT_NAMES[store_backend, has_secret]).read_text())
    return empty_store_url


@pytest.fixture
def store_values(release_values, store_backend, has_secret):
    """The values that the release sent to its clients while it wrote the restored store."""
    return release_values["stores"][SNAPSHOT_NAMES[store_backend, has_secret]]


@pytest.fixture
def restored_token_directory(mock_network, release_directory, tmp_path):
    directory = shutil.copytree(release_directory / "tokens", tmp_path / "tokens")
    directory.chmod(0o700)
    for path in directory.iterdir():
        path.chmod(0o600)  # Git does not keep the mode that the release set.
    return directory
