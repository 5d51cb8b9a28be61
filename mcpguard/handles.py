"""Handles: identifiers that a tool returns, such as a basket ID, and that only their recipient can use."""

import contextlib
import functools
import os

from .asgi.identity import current_principal
from .crypto import SECRET_ENV_VAR, SECRET_GENERATION_HINT, Sealer, Secret, SecretError, UnsealError
from .stores.local import STATE_DIRECTORY_ENV_VAR, StateDirectory


class InvalidHandle(ValueError):
    """The handle is malformed, expired, of another `kind`, or sealed for another principal.

    The message does not reveal which, and is suitable for returning to a model.
    """


def seal_handle(value: str, *, kind: str = "handle", ttl: float = 24 * 3600) -> str:
    """Seal `value` into a handle that only the current principal can open.

    Args:
        value: The text to seal, such as a database key.
        kind: The type of object that the handle identifies. `open_handle` must be given the same one.
        ttl: Lifetime of the handle, in seconds.

    Returns:
        `kind`, an underscore, 30 characters, and four more characters for every three bytes of `value`.

    Raises:
        TypeError: `value` is not a `str`.
        ValueError: `ttl` is not positive, or `MCPGUARD_SECRET` is too short, or unset with no state directory.
        RuntimeError: There is no current principal.
    """
    if not isinstance(value, str):
        raise TypeError(f"value must be a str, not {type(value).__name__}")
    if not ttl > 0:
        raise ValueError(f"ttl must be a positive number of seconds, got {ttl!r}")
    owner = current_principal()
    if owner is None:
        raise RuntimeError("seal_handle requires a principal: call it while a Guard serves an authenticated request.")
    sealer = _get_sealer()
    return f"{kind}_{sealer.seal_text(value, (kind, *owner.binding_identities[0]), ttl)}"


def open_handle(handle: str, *, kind: str = "handle") -> str:
    """Unseal a handle that `seal_handle` created for the current principal.

    Args:
        handle: The handle that the client sent.
        kind: The `kind` that the handle was sealed with.

    Returns:
        The value that was sealed.

    Raises:
        InvalidHandle: `handle` is not valid for the current principal and `kind`, or there is no current principal.
        ValueError: `MCPGUARD_SECRET` is too short, or unset with no state directory.
    """
    sealer, owner = _get_sealer(), current_principal()
    if owner is not None and isinstance(handle, str) and handle.startswith(f"{kind}_"):
        for identity in owner.binding_identities:
            with contextlib.suppress(UnsealError):
                return sealer.unseal_text(handle.removeprefix(f"{kind}_"), (kind, *identity))
    raise InvalidHandle(f"This {kind} is unknown or has expired. Check that it was copied exactly, or get a new one.")


def _get_sealer() -> Sealer:
    return _create_sealer(os.environ.get(SECRET_ENV_VAR), os.environ.get(STATE_DIRECTORY_ENV_VAR))


@functools.lru_cache(maxsize=1)
def _create_sealer(secret_text: str | None, _state_directory: str | None) -> Sealer:
    secret = StateDirectory("handles").load_secret() if secret_text is None else Secret(secret_text)
    if secret is None:
        raise SecretError(
            f"Handles require {SECRET_ENV_VAR} or a writable {STATE_DIRECTORY_ENV_VAR}. {SECRET_GENERATION_HINT}"
        )
    return Sealer(secret, "handles")
