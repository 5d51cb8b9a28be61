"""Whether a client supports form elicitation. A legacy client declares that only once, in `initialize`."""

import contextlib
from typing import Any

from ...asgi.interceptors import Inspection, ResponseInterceptor, ResponseStart
from ...cache.keys import compute_digest
from ...oauth.principal import Principal
from ...stores import Store, StoreError
from ...stores.user_records import UserRecords
from ...wire.constants import SESSION_HEADER
from ...wire.headers import Headers
from ...wire.messages import JSONRPCMessage
from .limits import MAX_USERS

DECLARATION_TTL = 24 * 3600
MAX_DECLARATIONS_PER_USER = 256

_DIGEST_SIZE = 12


def supports_form_elicitation(capabilities: Any) -> bool:
    """Return True if the client's `capabilities` declare form elicitation."""
    elicitation = capabilities.get("elicitation") if isinstance(capabilities, dict) else None
    # An empty object declares form mode (MCP specification, "Elicitation", "Capabilities").
    return isinstance(elicitation, dict) and (not elicitation or elicitation.get("form") is not None)


class ElicitationDeclarations:
    """What each user's most recent legacy clients declared about form elicitation.

    A client is identified by its session ID or, at a server without sessions, by its principal and `User-Agent`. An
    unknown client is prompted, so store failures are ignored.
    """

    def __init__(self, store: Store) -> None:
        self._records = UserRecords(store.get_record_table("elicitation-declarations-v1", MAX_USERS), DECLARATION_TTL)

    async def add_declaration(self, user: Principal, headers: Headers, *, is_supported: bool) -> None:
        """Record the declaration of the client that sends `headers`. The user's oldest one may be dropped."""
        digest, max_size = _compute_digest(user, headers, is_supported), MAX_DECLARATIONS_PER_USER * _DIGEST_SIZE
        with contextlib.suppress(StoreError):
            await self._records.update(user, lambda record: (record.replace(digest, b"") + digest)[-max_size:])

    async def lacks_elicitation(self, user: Principal, headers: Headers) -> bool:
        """Return True if the client is known, and no client with its identifier has declared form elicitation."""
        try:
            record = await self._records.read(user)
        except StoreError:
            return False
        return _compute_digest(user, headers, False) in record and _compute_digest(user, headers, True) not in record


class DeclarationRecorder(ResponseInterceptor):
    """Record the `capabilities` of an `initialize` request that succeeds, before the client gets the result."""

    def __init__(
        self, declarations: ElicitationDeclarations, user: Principal, headers: Headers, capabilities: Any
    ) -> None:
        self._declarations = declarations
        self._user = user
        self._headers = dict(headers)
        self._is_supported = supports_form_elicitation(capabilities)

    def on_response_start(self, start: ResponseStart) -> Inspection:
        session_id = self._headers[SESSION_HEADER] = start.get_header(SESSION_HEADER)
        # No other client has this session ID, so a supporting client needs no record.
        return Inspection.SKIP if session_id and self._is_supported else Inspection.INSPECT

    async def process_message(self, message: JSONRPCMessage) -> JSONRPCMessage:
        if message.result is not None:
            await self._declarations.add_declaration(self._user, self._headers, is_supported=self._is_supported)
        return message


def _compute_digest(user: Principal, headers: Headers, is_supported: bool) -> bytes:
    client = headers.get(SESSION_HEADER) or (user.identity, headers.get(b"user-agent"))
    return compute_digest(client, is_supported)[:_DIGEST_SIZE]
