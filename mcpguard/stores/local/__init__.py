"""The default store, which the processes of one machine share through the state directory."""

from .directory import STATE_DIRECTORY_ENV_VAR, StateDirectory
from .store import LocalStore

__all__ = ["STATE_DIRECTORY_ENV_VAR", "LocalStore", "StateDirectory"]
