"""Sealing of values for one principal."""

import contextlib

from ...crypto import SealContext, Sealer, Secret, UnsealError
from ...oauth.principal import Principal


class PrincipalSealer:
    """Seal values for one `purpose` at one `resource`.

    A value unseals only with the `owner` and `extra_context` that it was sealed with. An `owner` of None stands for
    every anonymous client.
    """

    def __init__(self, secret: Secret, purpose: str, resource: str) -> None:
        self._sealer = Sealer(secret, f"{purpose} at {resource}")

    def seal(self, text: str, owner: Principal | None, *extra_context: str, ttl: float | None = None) -> str:
        """Return `text` sealed for `owner`. It expires after `ttl` seconds, or never if `ttl` is None."""
        return self._sealer.seal_text(text, _build_seal_contexts(owner, extra_context)[0], ttl)

    def unseal(self, sealed: object, owner: Principal | None, *extra_context: str) -> str | None:
        """Return the text in `sealed`, or None if `sealed` is not a valid sealed value for `owner`."""
        if not isinstance(sealed, str):
            return None
        for context in _build_seal_contexts(owner, extra_context):
            with contextlib.suppress(UnsealError):
                return self._sealer.unseal_text(sealed, context)
        return None

    def unseal_with_anonymous_fallback(
        self, sealed: object, owner: Principal | None, *extra_context: str
    ) -> str | None:
        """Like `unseal`, but also accept a value that was sealed before the client logged in.

        This grants nothing new: the client could present that value without a token.
        """
        text = self.unseal(sealed, owner, *extra_context)
        if text is None and owner is not None:
            return self.unseal(sealed, None, *extra_context)
        return text


def _build_seal_contexts(owner: Principal | None, extra_context: tuple[str, ...]) -> list[SealContext]:
    if owner is None:
        return [(None, *extra_context)]
    return [identity + extra_context for identity in owner.binding_identities]
