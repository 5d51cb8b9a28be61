"""The state directory: its location, its permissions, the generated secret, and recovery from its deletion."""

import contextlib
import hashlib
import logging
import math
import os
import secrets
import stat
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import platformdirs

from ...crypto import Secret, SecretError
from .files import ensure_file
from .generations import GenerationFile

logger = logging.getLogger("mcpguard")

STATE_DIRECTORY_ENV_VAR = "MCPGUARD_STATE_DIR"
READ_VERIFY_INTERVAL = 0.1
"""Maximum time, in seconds, for which a reader can be unaware that the directory was deleted."""
WRITE_VERIFY_INTERVAL = 0.002
"""The same for a writer. Opening the directory takes at least this long, so no reader misses an invalidation."""

_FORMAT_VERSION = 1
_SHARED_MEMORY_DIRECTORY = Path("/dev/shm")


class StateDirectory:
    """The directory that all of this user's processes with the same `namespace` share. It is created on first use."""

    def __init__(self, namespace: str) -> None:
        self._name = f"v{_FORMAT_VERSION}-{hashlib.sha256(namespace.encode()).hexdigest()[:32]}"
        configured_root = os.environ.get(STATE_DIRECTORY_ENV_VAR)
        self._configured_root = Path(configured_root).absolute() if configured_root else None
        self._selected_root: tuple[Path, bool] | None = None
        self._path: Path | None = None
        self.generation_file: GenerationFile | None = None
        self.verified_at = -math.inf
        self._next_attempt_at = -math.inf
        self._was_opened = False
        self._has_warned = False
        self._secret_text: str | None = None

    def get_path(self) -> Path | None:
        """Return the directory's path, or None if no location is writable."""
        self.verify_directory()
        return self._path if self.generation_file else None

    def get_preferred_root(self) -> Path:
        """Return the parent directory that is tried first."""
        return next(self._iter_roots())[0]

    def select_root_with_file(self, file_name: str) -> bool:
        """Use only the first location that contains `file_name`, and return whether there is one. Create nothing."""
        roots = (root for root in self._iter_roots() if (root[0] / self._name / file_name).is_file())
        self._selected_root = next(roots, None)
        return self._selected_root is not None

    def verify_directory(self) -> None:
        """Open the directory if it is not open or has been deleted, and update `generation_file` and `verified_at`."""
        now, file = time.monotonic(), self.generation_file
        needs_opening = now >= self._next_attempt_at if file is None else not file.is_current()
        if needs_opening:
            self._next_attempt_at = now + READ_VERIFY_INTERVAL
            self._open_directory()
        self.verified_at = now

    def load_secret(self) -> Secret | None:
        """Return the directory's secret, and generate it if necessary. Return None if it cannot be stored."""
        if (path := self.get_path()) is None:
            return None
        try:
            text = self._ensure_secret_file(path).read_text("ascii")
            secret = Secret(text)
        except (OSError, SecretError, UnicodeDecodeError) as error:
            cause = error.strerror if isinstance(error, OSError) else "its content is invalid, so delete it"
            logger.warning("Cannot use the generated secret in %s: %s.", path / "secret", cause)
            return None
        self._secret_text = text
        return secret

    def _ensure_secret_file(self, directory: Path) -> Path:
        ensure_file(directory / "secret", lambda: (self._secret_text or secrets.token_urlsafe(32)).encode())
        return directory / "secret"

    def _open_directory(self) -> None:
        self.generation_file, errors = None, []
        for root, is_in_public_directory in self._iter_roots():
            path = root / self._name
            try:
                if is_in_public_directory:
                    _ensure_private_directory(root)
                root.mkdir(0o700, parents=True, exist_ok=True)
                _ensure_private_directory(path)
                if self._secret_text is not None:  # A process that starts later must get the secret that is in use.
                    self._ensure_secret_file(path)
                file = GenerationFile(path / "generations")
            except OSError as error:
                errors.append(f"{root}: {error.strerror or error}")
                continue
            time.sleep(WRITE_VERIFY_INTERVAL)  # Other processes may still be writing to a deleted file.
            if self._was_opened:
                file.record_data_loss()
            self._path, self.generation_file, self._was_opened = path, file, True
            return
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "No state directory is writable (%s), so results are not cached, DPoP proofs are rejected, and rate "
                'limits are per process. Set %s or `store`; for a single process, set store = "memory".',
                "; ".join(errors),
                STATE_DIRECTORY_ENV_VAR,
            )

    def _iter_roots(self) -> Iterator[tuple[Path, bool]]:
        """Yield each possible parent directory in order of preference, and whether other users could create it."""
        if self._selected_root is not None:
            yield self._selected_root
            return
        if self._configured_root is not None:
            yield self._configured_root, False
            return
        with contextlib.suppress(RuntimeError, KeyError):  # The user has no home directory.
            if (root := platformdirs.user_state_path("mcpguard") / "servers").is_absolute():
                yield root, False
        name = "mcpguard" if sys.platform == "win32" else f"mcpguard-{os.geteuid()}"
        with contextlib.suppress(FileNotFoundError):  # No temporary directory is writable.
            yield Path(tempfile.gettempdir(), name), True
        yield _SHARED_MEMORY_DIRECTORY / name, True


def _ensure_private_directory(path: Path) -> None:
    """Create `path` with mode 0700. Raise `PermissionError` if it is a symbolic link or belongs to another user."""
    path.mkdir(0o700, exist_ok=True)
    if sys.platform == "win32":
        return
    status = path.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
        raise PermissionError(f"{path} is a symbolic link or belongs to another user")
    if status.st_mode & 0o077:
        path.chmod(0o700)
