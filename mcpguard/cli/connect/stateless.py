"""Requests of revision 2026-07-28, which need headers that mirror the body."""

from functools import partial

from ...wire.constants import VERSION_KEY
from ..listing import ToolCaller, filter_valid_tools
from ..mcp_client import HeaderMap, build_mirrored_headers
from .messages import JSONObject, get_object
from .remote import Exchange, HandleMessage, RemoteServer, build_own_request


class StatelessForwarder:
    """Send stateless requests to `server`. Cancelling one closes its stream, which cancels it at the server."""

    def __init__(self, server: RemoteServer) -> None:
        self._server = server
        self._tool_caller = ToolCaller()

    async def send_request(self, request: JSONObject, handle_message: HandleMessage) -> JSONObject:
        """Return the response to `request`. `handle_message` receives the notifications that precede it."""
        method, params = request["method"], request["params"]
        post_request = partial(self._post_request, request, handle_message)
        if method == "tools/call":
            fetch_tools_page = partial(self._fetch_tools_page, params["_meta"])
            exchange = await self._tool_caller.call_tool(params, post_request, fetch_tools_page)
        else:
            exchange = await post_request({})
        response = exchange.require_response()
        result = get_object(response, "result")
        if method == "tools/list" and isinstance(result.get("tools"), list):
            result["tools"] = filter_valid_tools(result["tools"])
        return response

    async def _post_request(self, request: JSONObject, handle_message: HandleMessage, headers: HeaderMap) -> Exchange:
        params = request["params"]
        mirrored_headers = build_mirrored_headers(str(params["_meta"][VERSION_KEY]), request["method"], params)
        return await self._server.post_message(request, {**mirrored_headers, **headers}, Exchange(handle_message))

    async def _fetch_tools_page(self, call_meta: JSONObject, params: JSONObject) -> JSONObject:
        meta = {key: value for key, value in call_meta.items() if key != "progressToken"}
        request = build_own_request("tools/list", params | {"_meta": meta})
        return get_object(await self.send_request(request, lambda _: None), "result")
