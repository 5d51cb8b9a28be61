"""A host that has sent `initialize`: its session at the server, and the snapshot of that session."""

import asyncio
from pathlib import Path

from ...wire.constants import UNKNOWN_METHOD_STATUSES
from ...wire.errors import INTERNAL_ERROR
from .emulation import EmulatedSession
from .host import Host
from .legacy import LegacySession
from .messages import LISTED_CAPABILITIES, JSONObject, build_message, get_object
from .remote import BridgeError, RemoteServer, build_own_request
from .snapshot import compute_file_digest
from .stateless import StatelessForwarder


class InitializeError(BridgeError):
    """The server has rejected `initialize` with the JSON-RPC `error`."""

    def __init__(self, error: JSONObject) -> None:
        super().__init__(f"The server rejected initialize: {error.get('message')}")
        self.error = {"code": INTERNAL_ERROR, "message": str(self)} | error


class LegacyHost:
    """Open a session for the `initialize` request with `params` when it is first needed, and again after a failure.

    Args:
        host: Receives the server's requests and notifications.
        server: The remote server.
        params: The parameters of the host's `initialize` request.
        token_path: The token file that the snapshot depends on, or None to store no snapshot.
    """

    def __init__(self, host: Host, server: RemoteServer, params: JSONObject, token_path: Path | None) -> None:
        self.session: LegacySession | EmulatedSession | None = None
        """The session that is open or is being opened."""
        self._host = host
        self._server = server
        self._params = params
        self._token_path = token_path
        self._initialize_result: JSONObject | None = None
        self._known_results = dict(host.snapshot.results)
        self._saved_token_digest: str | None = None
        self._open_lock = asyncio.Lock()

    @property
    def needs_revalidation(self) -> bool:
        """True if the snapshot is from a previous run, or if a refresh, login or step-up has replaced the token."""
        if self._token_path is None or self._initialize_result is None:
            return False
        return compute_file_digest(self._token_path) != self._saved_token_digest

    async def open_session(self) -> JSONObject:
        """Open the session unless it is open, and return its `initialize` result."""
        async with self._open_lock:
            if self._initialize_result is None:
                result = await self._negotiate_session()
                if self._token_path is not None:  # The bridge itself sends a notification if a snapshot was outdated.
                    for name in set(LISTED_CAPABILITIES.values()):
                        get_object(result, "capabilities", name)["listChanged"] = True
                self._initialize_result = result
            return self._initialize_result

    async def send_request(self, request: JSONObject) -> JSONObject:
        """Return the server's response to `request`."""
        await self.open_session()
        assert self.session is not None
        return await self.session.send_request(request)

    async def revalidate_snapshot(self) -> None:
        """Fetch the lists, notify the host of those that have changed, and store them for the next run."""
        assert self._token_path is not None
        initialize_result = await self.open_session()
        self._host.snapshot.is_serving = False
        token_digest = self._saved_token_digest = compute_file_digest(self._token_path)
        capabilities = get_object(initialize_result, "capabilities")
        methods = [method for method, name in LISTED_CAPABILITIES.items() if name in capabilities]
        requests = (self.send_request(build_own_request(method, {})) for method in methods)
        responses = await asyncio.gather(*requests, return_exceptions=True)
        lists = {method: get_object(response, "result") for method, response in zip(methods, responses, strict=True)}
        # A cursor may be valid only in its session, so a list with several pages is not stored.
        results = {method: result for method, result in lists.items() if result and result.get("nextCursor") is None}
        known_methods = self._known_results.keys() & LISTED_CAPABILITIES.keys()
        changed_methods = [method for method in known_methods if results.get(method) != self._known_results[method]]
        self._known_results = results
        for name in sorted({LISTED_CAPABILITIES[method] for method in changed_methods}):
            self._host.send_message(build_message(method=f"notifications/{name}/list_changed"))
        results = results | {"initialize": initialize_result}
        self._host.snapshot.save(self._server.url, self._params, results, self._token_path, token_digest)

    async def _negotiate_session(self) -> JSONObject:
        self.session = LegacySession(self._server, self._params, self._host.send_message)
        exchange = await self.session.open()
        if result := get_object(exchange.response, "result"):
            return result
        if exchange.status in UNKNOWN_METHOD_STATUSES:
            self.session = EmulatedSession(StatelessForwarder(self._server), self._params, self._host.send_message)
            if emulated_result := await self.session.open():
                return emulated_result
        raise InitializeError(get_object(exchange.require_response(), "error"))
