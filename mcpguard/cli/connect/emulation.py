"""The session of a legacy host at a server that supports only revision 2026-07-28."""

import asyncio
import contextlib
import logging

import httpx2

from ...oauth.errors import OAuthError
from ...wire.constants import (
    CANCELLED,
    CAPABILITIES_KEY,
    CLIENT_INFO_KEY,
    LATEST_LEGACY_VERSION,
    LEGACY_VERSIONS,
    LISTEN,
    LOG_LEVEL_KEY,
    STATELESS_VERSION,
    SUBSCRIPTION_ACKNOWLEDGED,
    VERSION_KEY,
)
from ..mcp_client import MCPClientError
from .messages import JSONObject, build_message, get_object
from .remote import BridgeError, HandleMessage, build_own_request, iter_reconnect_attempts
from .stateless import StatelessForwarder

logger = logging.getLogger("mcpguard")

MAX_ROUNDS = 32
SUBSCRIBE_TIMEOUT = 30

_SERVER_INFO_KEY = "io.modelcontextprotocol/serverInfo"
_STATELESS_ONLY_MEMBERS = "resultType", "ttlMs", "cacheScope"
_UNTRANSLATED_CAPABILITIES = "tasks", "extensions"


class EmulatedSession:
    """Translate the messages of a host that sent `initialize` with `params` into stateless requests.

    `handle_message` receives notifications, and the requests that stand for the server's `inputRequests`.
    """

    def __init__(self, forwarder: StatelessForwarder, params: JSONObject, handle_message: HandleMessage) -> None:
        self._forwarder = forwarder
        self._handle_message = handle_message
        self._requested_version = params.get("protocolVersion")
        self._meta: JSONObject = {
            VERSION_KEY: STATELESS_VERSION,
            CAPABILITIES_KEY: _omit_members(get_object(params, "capabilities"), _UNTRANSLATED_CAPABILITIES),
            CLIENT_INFO_KEY: get_object(params, "clientInfo"),
        }
        self._list_filter: dict[str, bool] = {}
        self._subscribed_uris: set[str] = set()
        self._listener: asyncio.Task[None] | None = None
        self._is_acknowledged = asyncio.Event()
        self._input_responses: dict[str, asyncio.Future[JSONObject]] = {}

    async def open(self) -> JSONObject | None:
        """Return the `initialize` result, or None if the server does not support the stateless protocol either."""
        try:
            response = await self._forward_request(build_own_request("server/discover", {}))
        except BridgeError:
            return None
        discovery = get_object(response, "result")
        if not isinstance(versions := discovery.get("supportedVersions"), list) or STATELESS_VERSION not in versions:
            return None
        capabilities = _omit_members(get_object(discovery, "capabilities"), _UNTRANSLATED_CAPABILITIES)
        for name in "tools", "prompts", "resources":
            if get_object(capabilities, name).get("listChanged"):
                self._list_filter[f"{name}ListChanged"] = True
        self._restart_listener()
        version = self._requested_version if self._requested_version in LEGACY_VERSIONS else LATEST_LEGACY_VERSION
        server_info = get_object(discovery, "_meta", _SERVER_INFO_KEY) or {"name": "unknown", "version": "unknown"}
        result = {"protocolVersion": version, "capabilities": capabilities, "serverInfo": server_info}
        return result | {key: discovery[key] for key in discovery.keys() & {"instructions"}}

    async def send_request(self, request: JSONObject) -> JSONObject:
        """Return the response to `request`, after as many rounds of input as the server asks for."""
        if await self._handle_session_request(request["method"], params := get_object(request, "params")):
            return build_message(id=request["id"], result={})
        round_params = params
        for _ in range(MAX_ROUNDS):
            response = await self._forward_request(build_own_request(request["method"], round_params))
            result = get_object(response, "result")
            if result.get("resultType") != "input_required":
                members = {"result": _omit_members(result, _STATELESS_ONLY_MEMBERS)} if result else {}
                return response | members | {"id": request["id"]}
            round_params = params | {key: result[key] for key in result.keys() & {"requestState"}}
            if input_requests := get_object(result, "inputRequests"):
                round_params["inputResponses"] = {
                    key: await self._request_input(get_object(value)) for key, value in input_requests.items()
                }
        raise BridgeError(f"The server requested input more than {MAX_ROUNDS} times for one request.")

    async def send_message(self, message: JSONObject) -> None:
        """Accept a response to an input request. The stateless protocol has no notifications from an HTTP client."""
        future = self._input_responses.get(str(message.get("id")))
        if future is not None and not future.done():
            future.set_result(message)

    async def aclose(self) -> None:
        if self._listener is not None:
            self._listener.cancel()
            await asyncio.wait([self._listener])

    async def _handle_session_request(self, method: str, params: JSONObject) -> bool:
        """Process a method that only the legacy protocol has. Return False for any other method."""
        match method:
            case "ping":
                pass
            case "logging/setLevel":
                self._meta[LOG_LEVEL_KEY] = params.get("level")
            case "resources/unsubscribe":
                self._subscribed_uris.discard(str(params.get("uri")))
                self._restart_listener()
            case "resources/subscribe":
                await self._subscribe_to_resource(str(params.get("uri")))
            case _:
                return False
        return True

    async def _subscribe_to_resource(self, uri: str) -> None:
        self._subscribed_uris.add(uri)
        self._restart_listener()
        assert self._listener is not None
        acknowledgement = asyncio.create_task(self._is_acknowledged.wait())
        try:
            while not acknowledgement.done():
                listener = self._listener  # Another subscription replaces it.
                tasks = [acknowledgement, *filter(None, [listener])]
                await asyncio.wait(tasks, timeout=SUBSCRIBE_TIMEOUT, return_when=asyncio.FIRST_COMPLETED)
                if not acknowledgement.done() and self._listener is listener:
                    self._subscribed_uris.discard(uri)
                    self._restart_listener()
                    raise BridgeError("The server did not acknowledge the subscription.")
        finally:
            acknowledgement.cancel()

    async def _forward_request(self, request: JSONObject) -> JSONObject:
        params = request["params"] | {"_meta": get_object(request, "params", "_meta") | self._meta}
        return await self._forwarder.send_request(request | {"params": params}, self._handle_notification)

    def _handle_notification(self, notification: JSONObject) -> None:
        if notification["method"] == SUBSCRIPTION_ACKNOWLEDGED:
            self._is_acknowledged.set()
        else:
            self._handle_message(notification)

    async def _request_input(self, input_request: JSONObject) -> JSONObject:
        request = build_own_request(str(input_request.get("method")), get_object(input_request, "params"))
        future = self._input_responses[request["id"]] = asyncio.get_running_loop().create_future()
        self._handle_message(request)
        try:
            response = await future
        except asyncio.CancelledError:
            self._handle_message(build_message(method=CANCELLED, params={"requestId": request["id"]}))
            raise
        finally:
            del self._input_responses[request["id"]]
        if "result" not in response:
            raise BridgeError(f"The server needs {request['method']}, and the host responded with an error.")
        return get_object(response, "result")

    def _restart_listener(self) -> None:
        if self._listener is not None:
            self._listener.cancel()
        self._is_acknowledged.clear()
        uri_filter = {"resourceSubscriptions": sorted(self._subscribed_uris)} if self._subscribed_uris else {}
        notifications = self._list_filter | uri_filter
        self._listener = asyncio.create_task(self._keep_subscription_open(notifications)) if notifications else None

    async def _keep_subscription_open(self, notifications: JSONObject) -> None:
        """Keep a subscription open, until the server rejects it without acknowledging it."""
        try:
            async for _ in iter_reconnect_attempts():
                self._is_acknowledged.clear()
                with contextlib.suppress(httpx2.HTTPError, MCPClientError, BridgeError):
                    response = await self._forward_request(build_own_request(LISTEN, {"notifications": notifications}))
                    is_temporary = get_object(response, "error").get("code") in (429, 503)
                    if not self._is_acknowledged.is_set() and not is_temporary:
                        return
        except OAuthError as error:
            logger.warning("Stopped listening for notifications: %a", str(error))


def _omit_members(members: JSONObject, names: tuple[str, ...]) -> JSONObject:
    return {name: value for name, value in members.items() if name not in names}
