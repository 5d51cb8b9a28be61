"""Stub ASGI apps that send prepared responses, so that a measurement covers only what is in front of them."""

from benchmarks.messages import (
    TTL_MS,
    create_tool_list,
    encode_event,
    encode_message,
    encode_response,
    split_into_chunks,
)

SUBSCRIPTION_EVENT = encode_event(encode_message(method="notifications/subscriptions/acknowledged", params={}))

_EVENT_STREAM_HEADERS = ((b"content-type", b"text/event-stream"),)


class StubApp:
    """Reads the request and sends `chunks`. With `keep_open`, the response continues until the client disconnects."""

    def __init__(self, chunks, headers, *, keep_open=False):
        self.chunks = chunks
        self.headers = headers
        self.keep_open = keep_open

    async def __call__(self, scope, receive, send):
        if scope["type"] == "lifespan":
            await _handle_lifespan(receive, send)
            return
        while (await receive()).get("more_body"):
            pass
        await send({"type": "http.response.start", "status": 200, "headers": list(self.headers)})
        for chunk in self.chunks[:-1]:
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
        await send({"type": "http.response.body", "body": self.chunks[-1], "more_body": self.keep_open})
        while self.keep_open and (await receive())["type"] != "http.disconnect":
            pass


async def _handle_lifespan(receive, send):
    for _ in "startup", "shutdown":
        await send({"type": (await receive())["type"] + ".complete"})


def create_json_app(result, *, chunked=False):
    body = encode_response(result)
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    return StubApp(split_into_chunks(body) if chunked else [body], headers)


def create_event_stream_app(*messages):
    chunks = [chunk for message in messages for chunk in split_into_chunks(encode_event(message))]
    return StubApp(chunks, _EVENT_STREAM_HEADERS)


noop_app = create_json_app({"content": [], "isError": False, "resultType": "complete"})


def create_upstream_app():
    """Return a server with a cacheable list of 50 tools, subscriptions that stay open, and empty results otherwise."""
    apps = {
        b"tools/list": create_json_app(create_tool_list(50, ttlMs=TTL_MS, cacheScope="private", resultType="complete")),
        b"subscriptions/listen": StubApp([SUBSCRIPTION_EVENT], _EVENT_STREAM_HEADERS, keep_open=True),
    }

    async def route_by_method(scope, receive, send):
        method = dict(scope.get("headers", ())).get(b"mcp-method")
        await apps.get(method, noop_app)(scope, receive, send)

    return route_by_method
