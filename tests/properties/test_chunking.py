"""The chunk boundaries of the app's response affect neither what the client receives nor what is cached."""

import asyncio
import itertools
import json
import re

import time_machine
from hypothesis import given
from hypothesis import strategies as st
from starlette.responses import StreamingResponse

from tests.properties.principals import START_TIME, TOOLS, create_guard, get_visible_tools
from tests.support.asgi import RecordingApp, build_notification, send_rpc

TOKEN, ORIGIN = "key-alice", "https://app.example.com"
EXTRAS = {"ttlMs": 60_000, "note": "é😀\u2028\r\n"}
RESULTS = {"tools/list": {"tools": TOOLS, **EXTRAS}, "server/discover": EXTRAS, "tools/call": EXTRAS}
VISIBLE_NOTIFICATIONS = [
    build_notification("notifications/progress", progress=1),
    build_notification("notifications/prompts/list_changed"),
    build_notification("notifications/resources/updated", uri="doc://read"),
]
HIDDEN_NOTIFICATION = build_notification("notifications/resources/updated", uri="doc://never")


@st.composite
def json_text(draw, message):
    return json.dumps(message, ensure_ascii=draw(st.booleans()), indent=draw(st.sampled_from([None, 0]))).encode()


@st.composite
def event_text(draw, messages):
    """Generate an SSE stream of `messages` in any form that the standard allows."""
    field, ending = draw(st.sampled_from([b"data: ", b"data:"])), draw(st.sampled_from([b"\n", b"\r", b"\r\n"]))
    other_fields = st.lists(st.sampled_from([b": ping", b"id: 7", b"event: message", b"retry: 10"]), max_size=2)
    lines = []
    for message in messages:
        lines += [
            *draw(other_fields),
            *(field + line for line in draw(json_text(message)).split(b"\n")),
            *draw(other_fields),
            b"",
        ]
    return draw(st.sampled_from([b"", "\ufeff".encode()])) + b"".join(line + ending for line in lines)


@st.composite
def chunked_responses(draw):
    """Generate a method, the notifications before its result (None for a JSON response), and the body chunks."""
    method = draw(st.sampled_from(list(RESULTS)))
    message = {"jsonrpc": "2.0", "id": 1, "result": RESULTS[method]}
    notifications = draw(
        st.none() | st.lists(st.sampled_from([*VISIBLE_NOTIFICATIONS, HIDDEN_NOTIFICATION]), max_size=3)
    )
    body = draw(json_text(message) if notifications is None else event_text([*notifications, message]))
    boundary_offsets = [0, *(match.end() for match in re.finditer(rb"[\r\n\x80-\xff]", body))]
    offset_lists = st.lists(st.integers(0, len(body)) | st.sampled_from(boundary_offsets), min_size=1, max_size=12)
    offsets = sorted(draw(offset_lists | st.just(boundary_offsets) | st.just(range(len(body)))))
    return method, notifications, [body[start:end] for start, end in itertools.pairwise([0, *offsets, len(body)])]


async def send_requests(method, notifications, chunks):
    """Return the responses to a request, to its repetition, and to a `prompts/list` that was cached beforehand."""

    async def iter_chunks():
        for chunk in chunks:
            yield chunk

    def handle_call(call):
        media_type = "application/json" if notifications is None else "text/event-stream"
        return EXTRAS if call.method == "prompts/list" else StreamingResponse(iter_chunks(), media_type=media_type)

    guard = create_guard(RecordingApp(handle_call), origins=[ORIGIN])
    params = {"name": "read"} if method == "tools/call" else {}
    await send_rpc(guard, "prompts/list", token=TOKEN)
    responses = [await send_rpc(guard, method, params, token=TOKEN, headers={"origin": ORIGIN}) for _ in range(2)]
    responses.append(await send_rpc(guard, "prompts/list", token=TOKEN))
    return [(response.status, response.headers, response.body, response.complete) for response in responses]


def parse_sse_messages(stream):
    events = re.sub(rb"\r\n?", b"\n", stream.removeprefix("\ufeff".encode())).split(b"\n\n")[:-1]
    data = (b"\n".join(re.findall(rb"(?m)^data:(.*)$", event)) for event in events)
    return [json.loads(text) for text in data if text]


@given(chunked_responses())
def test_response_and_caching_are_independent_of_chunking(chunked_response):
    method, notifications, chunks = chunked_response
    with time_machine.travel(START_TIME, tick=False):
        responses = asyncio.run(send_requests(method, notifications, chunks))
        assert responses == asyncio.run(send_requests(method, notifications, [b"".join(chunks)]))

    # The result must also be correct.
    (_, _, body, _), (_, repeated_headers, _, _), (_, prompts_headers, _, _) = responses
    *received, last = [json.loads(body)] if notifications is None else parse_sse_messages(body)
    filtered = {"tools": get_visible_tools(TOKEN), "cacheScope": "private"} if method == "tools/list" else {}
    assert last["result"] == RESULTS[method] | filtered
    assert received == [message for message in notifications or () if message != HIDDEN_NOTIFICATION]
    assert ("hit" in repeated_headers["cache-status"]) == (method != "tools/call")
    assert ("hit" in prompts_headers["cache-status"]) == (
        method != "tools/call" and VISIBLE_NOTIFICATIONS[1] not in received
    )
