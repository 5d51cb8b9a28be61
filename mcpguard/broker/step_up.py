"""Step-up for the broker's tokens: what to tell a client whose token lacks a scope."""

import contextlib

from authlib.oauth2 import OAuth2Error

from ..asgi.context import RequestContext
from ..stores import RecordTable, Store, StoreError
from ..wire.errors import Forbidden, InsufficientScope, Reason, RequestError, ToolError
from .access_policy import AccessPolicy
from .access_tokens import get_grant_id
from .grants import GrantStore
from .keys import compute_digest

STEP_UP_TTL = 10
"""Seconds after an `insufficient_scope` challenge during which a refresh is taken to be the client's reaction to it."""

REQUIRED_SCOPES_TTL = 300
"""Seconds after such a refresh during which the challenge's scopes are added to the client's authorization request."""

_MAX_PENDING_STEP_UPS = 10_000
_RECORD_VERSION = "1"


class StepUpRequired(OAuth2Error):
    """The client tried to obtain a further scope by refreshing its token, which cannot succeed (RFC 6749 §6).

    After `server_error`, the TypeScript SDKs keep their tokens and start a new authorization. After any other code,
    they fail or discard the tokens. The status is 503, so that other clients retry.
    """

    error = "server_error"
    status_code = 503
    description = "A refresh cannot add the scope that the server has just required. Authorize again, or retry."


class StepUpTracker:
    """Adapt `insufficient_scope` errors to what the access policy grants the user."""

    def __init__(self, issuer: str, store: Store, grants: GrantStore, access_policy: AccessPolicy) -> None:
        self._issuer = issuer
        self._pending_step_ups = store.get_record_table("broker-step-ups", _MAX_PENDING_STEP_UPS)
        self._required_scopes = store.get_record_table("broker-step-up-scopes", _MAX_PENDING_STEP_UPS)
        self._grants = grants
        self._access_policy = access_policy

    async def revise_error(self, context: RequestContext, error: RequestError) -> RequestError:
        """Return an error without a challenge if another login cannot resolve `error`. Otherwise record the step-up."""
        principal = context.principal
        if not isinstance(error, InsufficientScope) or principal is None or principal.issuer != self._issuer:
            return error
        grant_id = get_grant_id(principal.claims)
        with contextlib.suppress(StoreError):
            if grant_id is None or (stored := await self._grants.get_grant(grant_id)) is None:
                return error
            allowed_scopes = self._access_policy.get_allowed_scopes(stored.grant.session.claims)
            if denied_scopes := sorted(set(error.required_scopes) - allowed_scopes):
                return _build_denial(context, denied_scopes)
            # Some clients request exactly the challenge's scopes, and would lose those of an earlier step-up.
            error.required_scopes = sorted({*error.required_scopes, *stored.grant.user.scopes})
            # A refresh does add a scope that the user consented to before the policy granted it.
            if not set(error.required_scopes) <= set(stored.grant.scopes):
                scopes_key = _build_scopes_key(
                    compute_digest(principal.client or ""), compute_digest(principal.subject)
                )
                await _put_record(self._pending_step_ups, grant_id, [scopes_key, *error.required_scopes], STEP_UP_TTL)
        return error

    async def check_refresh(self, grant_id: str) -> None:
        """Raise `StepUpRequired` for the first refresh of `grant_id` within `STEP_UP_TTL` of a challenge."""
        record = await self._pending_step_ups.get(grant_id)
        if record is None or await self._grants.get_grant(grant_id) is None:
            return  # A grant that has ended gets `invalid_grant`, so that the client does not retry.
        if await self._pending_step_ups.compare_and_swap(grant_id, record, None):
            scopes_key, *scopes = _parse_record(record)
            await _put_record(self._required_scopes, scopes_key, scopes, REQUIRED_SCOPES_TTL)
            raise StepUpRequired

    async def get_required_scopes(self, client_digest: str, subject_digest: str) -> list[str]:
        """Return the scopes of a challenge that the user's client has just tried to satisfy with a refresh.

        Inspector omits them from the authorization request that follows.
        """
        with contextlib.suppress(StoreError):
            if record := await self._required_scopes.get(_build_scopes_key(client_digest, subject_digest)):
                return _parse_record(record)
        return []


def _build_scopes_key(client_digest: str, subject_digest: str) -> str:
    return compute_digest(client_digest, subject_digest)


async def _put_record(table: RecordTable, key: str, fields: list[str], ttl: float) -> None:
    """Set `key` to `fields`, which contain no spaces. A concurrent write takes precedence."""
    await table.compare_and_swap(key, await table.get(key), " ".join((_RECORD_VERSION, *fields)).encode(), ttl)


def _parse_record(record: bytes) -> list[str]:
    return record.decode().split(" ")[1:]


def _build_denial(context: RequestContext, scopes: list[str]) -> RequestError:
    # Clients react to any 403 by prompting for a login, but they pass a tool error to the model.
    is_tool_call = context.request is not None and context.request.method == "tools/call"
    message = (
        f"This account is not granted the scopes: {' '.join(scopes)}. "
        "Logging in again with it will not help. Ask the server's operator for access."
    )
    return (ToolError if is_tool_call else Forbidden)(Reason.SCOPE_NOT_GRANTED, message)
