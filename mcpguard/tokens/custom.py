"""Credentials that application code verifies, such as API keys."""

import inspect
import logging
import time
import traceback
from typing import Any, Protocol

from ..oauth.principal import Principal
from ..policy import Policy
from ..wire.errors import InvalidToken, Reason, ServiceUnavailable
from .jwks import Lease
from .validator import VerifiedToken

logger = logging.getLogger("mcpguard")


class Verifier(Protocol):
    """A verifier of custom bearer tokens, such as API keys. Pass instances to `Guard` as `verifiers`."""

    @property
    def prefix(self) -> str:
        """The prefix of the tokens that are routed to this verifier alone. `""` matches every token but a JWT."""

    async def verify(self, token: str) -> Principal | None:
        """Verify `token`. This is called for every request, because the result is not cached.

        Args:
            token: The bearer token, including its prefix.

        Returns:
            The token's principal, or None to reject the request with 401.

        Raises:
            Exception: Any exception fails the request with 503.
        """


class CustomVerifierAdapter:
    """Call a `Verifier` and validate its result. Raise `TypeError` if `verifier` does not implement the protocol."""

    def __init__(self, verifier: Verifier, policy: Policy) -> None:
        if isinstance(verifier, type):
            raise TypeError(f"verifiers must contain instances, got a class: pass {verifier.__name__}() instead.")
        self._name = type(verifier).__name__
        prefix = getattr(verifier, "prefix", None)
        if not isinstance(prefix, str):
            raise TypeError(f'{self._name}.prefix must be a str, which may be "", got {prefix!r}.')
        verify: Any = getattr(verifier, "verify", None)
        if not any(map(inspect.iscoroutinefunction, (verify, inspect.unwrap(verify)))):
            raise TypeError(f"{self._name} must define `async def verify(self, token)`.")
        self._verifier = verifier
        self._policy = policy

    async def verify_token(self, token: str, digest: bytes, client_address: str | None) -> VerifiedToken:
        """Return the verified token with an expired lease, so that it is never cached.

        Raises:
            InvalidToken: The verifier rejected `token`, or its principal has expired.
            ServiceUnavailable: The verifier raised an exception or returned an invalid value.
        """
        try:
            principal = await self._verifier.verify(token)
        except Exception as error:
            # The exception's message is omitted, because it may contain the token.
            trace = "".join(traceback.format_tb(error.__traceback__))
            raise self._report_failure(f"raised {type(error).__name__}\n{trace}") from None
        if principal is None:
            raise InvalidToken(Reason.TOKEN_REJECTED, "The token is not valid.", log_fields={"verifier": self._name})
        if not isinstance(principal, Principal):
            raise self._report_failure(f"must return a Principal or None, got {type(principal).__name__}")
        # Principals without a subject would share one identity, and so each other's sessions, tasks and handles.
        if not (principal.subject and isinstance(principal.subject, str)):
            raise self._report_failure("returned a Principal whose subject is empty or not a str")
        if principal.expiry is not None and principal.expiry <= time.time():
            raise InvalidToken(Reason.TOKEN_EXPIRED, "The token has expired.", log_fields={"expiry": principal.expiry})
        expanded_principal = Principal(
            issuer=principal.issuer,
            subject=principal.subject,
            client=principal.client,
            scopes=self._policy.expand_scopes(principal.scopes),
            claims={"iss": principal.issuer, "sub": principal.subject, **principal.claims},
            expiry=principal.expiry,
            immutable_id=principal.immutable_id,
        )
        return VerifiedToken(expanded_principal, digest, Lease())

    def _report_failure(self, detail: str) -> ServiceUnavailable:
        logger.error("%s.verify %s", self._name, detail)
        message = "The token cannot be verified, because its verifier failed."
        return ServiceUnavailable(Reason.VERIFIER_FAILED, message, retry_after=5)
