"""Bodies and streams through `Proxy`. The upstream runs in another process, so its CPU time is not counted."""

from functools import partial

from benchmarks.apps import create_event_stream_app, create_json_app, create_upstream_app
from benchmarks.growth import register_check
from benchmarks.messages import create_read_result, create_tool_call, encode_progress_messages, encode_response
from benchmarks.processes import run_app_server
from mcpguard.proxy import Proxy


def create_json_upstream(size):
    return create_json_app(create_read_result(size), chunked=True)


def create_event_upstream(size):
    return create_event_stream_app(encode_response(create_read_result(size)))


def create_progress_upstream(size):
    return create_event_stream_app(*encode_progress_messages(size))


@register_check("proxy.request", 100_000, "bytes")
async def create_large_request(context, size):
    guard = await _start_proxy(context, create_upstream_app)
    return partial(create_tool_call(context.token, {"text": "x" * size}).send_to, guard)


@register_check("proxy.response", 100_000, "bytes", upstream_factory=create_json_upstream)
@register_check("proxy.event", 100_000, "bytes", upstream_factory=create_event_upstream)
@register_check("proxy.progress", 100, "events", upstream_factory=create_progress_upstream)
async def create_large_response(context, size, upstream_factory):
    return partial(create_tool_call(context.token).send_to, await _start_proxy(context, upstream_factory, size=size))


async def _start_proxy(context, upstream_factory, **keywords):
    upstream = await context.enter_context(run_app_server(upstream_factory, **keywords))
    return await context.start_app(context.create_guard(Proxy(upstream.url)))
