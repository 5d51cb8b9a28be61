"""The `initialize` result and the lists of the previous run, which the host gets until a session is open."""

import contextlib
import hashlib
import os
import time
from collections.abc import Sequence
from pathlib import Path
lazy import tempfile

import click
import msgspec
import platformdirs
lazy import httpx2

from .messages import JSONObject, decode_message, get_object
lazy from ...crypto import Sealer, Secret, UnsealError

MAX_AGE = 7 * 24 * 3600
MAX_SIZE = 8 * 2**20
MAX_HOSTS = 4
"""Maximum number of different `initialize` requests that one command line keeps results for."""

_KEY_VARIABLES = "MCPGUARD_TOKENS", "MCPGUARD_CLIENT_SECRET"
_SECRET_VARIABLE = "MCPGUARD_SECRET"


class Snapshot:
    """The stored results for the command line `arguments`. They are valid only while the token file is unchanged.

    Attributes:
        results: The results, by method, for the host's `initialize` request. It is empty after a cold start.
        is_serving: Whether `find_result` serves list requests.
    """

    def __init__(self, arguments: Sequence[str]) -> None:
        self.results: dict[str, JSONObject] = {}
        self.is_serving = False
        self._key = _compute_digest(ascii([*arguments, *map(os.environ.get, _KEY_VARIABLES)]).encode())
        self._entries: dict[str, JSONObject] = {}
        self._has_seen_initialize = False

    def load(self) -> bool:
        """Read the file, and return True if it has valid results."""
        self._entries = self._read_entries()
        return bool(self._entries)

    def find_result(self, request: JSONObject) -> JSONObject | None:
        """Return the stored result for `request`, or None if the server must respond."""
        method, params = request.get("method"), get_object(request, "params")
        if type(request.get("id")) not in (int, str) or not isinstance(method, str):
            return None
        if method == "initialize" and not self._has_seen_initialize:
            self._has_seen_initialize = True
            self.results = get_object(self._entries, _compute_entry_key(params), "results")
            self.is_serving = bool(self.results)
            return self.results.get(method)
        if not self.is_serving or method == "ping":
            return None
        is_first_page = params.keys() <= {"_meta"} and get_object(params, "_meta").keys() <= {"progressToken"}
        if is_first_page and method != "initialize" and method in self.results:
            return self.results[method]
        if not method.endswith("/list") and method != "logging/setLevel":
            self.is_serving = False  # This request may change the lists.
        return None

    def save(self, url: str, params: JSONObject, results: JSONObject, token_path: Path, token_digest: str) -> None:
        """Store the `results` of a session at `url` that was initialized with `params`. A failure is ignored.

        `token_digest` is that of the file at `token_path` from before the results were requested.
        """
        entry = {"results": results, "token_path": str(token_path), "token_digest": token_digest}
        entry_key, entries = _compute_entry_key(params), self._read_entries()
        entries.pop(entry_key, None)
        entries[entry_key] = entry | {"expires_at": int(time.time()) + MAX_AGE}
        data = msgspec.json.encode(dict([*entries.items()][-MAX_HOSTS:]))
        if secret := Secret.from_environment():
            data = Sealer(secret, "connect snapshots").seal(data, (self._key,))
        with contextlib.suppress(OSError):
            _delete_expired_files()
            path = get_snapshot_directory() / f"{_compute_server_digest(url)}-{self._key}.v1"
            if len(data) > MAX_SIZE:
                path.unlink()
                return
            path.parent.parent.mkdir(0o700, parents=True, exist_ok=True)
            path.parent.mkdir(0o700, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=path.parent, prefix=path.name, suffix=".new", delete=False) as file:
                file.write(data)
            Path(file.name).replace(path)

    def _read_entries(self) -> dict[str, JSONObject]:
        try:
            path = next(get_snapshot_directory().glob(f"*-{self._key}.v1"))
            data = path.read_bytes()
            if os.environ.get(_SECRET_VARIABLE):
                data = self._unseal_data(data)
        except OSError, StopIteration, ValueError:
            return {}
        return {key: entry for key, entry in (decode_message(data) or {}).items() if _is_valid_entry(entry)}

    def _unseal_data(self, data: bytes) -> bytes:
        secret = Secret.from_environment()
        with contextlib.suppress(UnsealError):
            return Sealer(secret, "connect snapshots").unseal(data, (self._key,)) if secret else data
        return b""


def get_snapshot_directory() -> Path:
    return platformdirs.user_cache_path("mcpguard") / "connect"


def delete_snapshots(url: str | None = None) -> None:
    """Delete the snapshots of the servers at the host and port of `url`, or else all. A failure is reported."""
    for path in get_snapshot_directory().glob("*" if url is None else f"{_compute_server_digest(url)}-*"):
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            click.echo(f"Cannot delete {path}: {error.strerror}.", err=True)


def compute_file_digest(path: str | Path) -> str:
    """Return a digest of the file's content, or an empty string if the file cannot be read."""
    try:
        return _compute_digest(Path(path).read_bytes())
    except OSError:
        return ""


def _is_valid_entry(entry: object) -> bool:
    match entry:
        case {"expires_at": int(expires_at), "token_path": str(path), "token_digest": digest, "results": dict()}:
            return expires_at > time.time() and compute_file_digest(path) == digest
    return False


def _delete_expired_files() -> None:
    for path in get_snapshot_directory().glob("*"):
        if path.stat().st_mtime < time.time() - MAX_AGE:
            path.unlink(missing_ok=True)


def _compute_entry_key(initialize_params: JSONObject) -> str:
    return _compute_digest(msgspec.json.encode(initialize_params, order="sorted"))


def _compute_server_digest(url: str) -> str:
    return _compute_digest(httpx2.URL(url).netloc)


def _compute_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
