"""An unguarded Python SDK server with the tools, resources and prompts that the official server suite requires."""

import base64
import json
from typing import get_args

import anyio
from mcp import MCPError
from mcp import types as t
from mcp.server import CacheHint, MCPServer
from mcp.server.caching import CacheableMethod
from mcp.server.mcpserver import Audio, Context, Image
from mcp.server.mcpserver.exceptions import ToolError
from mcp.server.mcpserver.prompts.base import UserMessage
from mcp.server.transport_security import TransportSecuritySettings

PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8DwHwAFBQIAX8jx0gAAAABJRU5ErkJggg=="
)
WAV = base64.b64decode("UklGRiYAAABXQVZFZm10IBAAAAABAAEAQB8AAIA+AAACABAAZGF0YQIAAAAAAA==")

server = MCPServer(
    "conformance",
    version="1.0.0",
    log_level="WARNING",
    cache_hints=dict.fromkeys(get_args(CacheableMethod), CacheHint(ttl_ms=60_000, scope="public")),
)


def tool(function):
    return server.tool(description=f"The suite's {function.__name__}.", structured_output=False)(function)


def prompt(function):
    return server.prompt(description=f"The suite's {function.__name__}.")(function)


def build_embedded_resource(uri, text, mime_type="text/plain"):
    return t.EmbeddedResource(resource=t.TextResourceContents(uri=uri, mime_type=mime_type, text=text))


def build_elicitation(message, field, field_type="string"):
    schema = {"type": "object", "properties": {field: {"type": field_type}}, "required": [field]}
    return t.ElicitRequest(params=t.ElicitRequestFormParams(message=message, requested_schema=schema))


def build_sampling_request(text):
    message = t.SamplingMessage(role="user", content=t.TextContent(text=text))
    return t.CreateMessageRequest(params=t.CreateMessageRequestParams(messages=[message], max_tokens=100))


def request_input(ctx, state=None, **input_requests):
    """Return a result that asks for `input_requests`, or None if the client has responded to all of them."""
    if input_requests.keys() <= (ctx.input_responses or {}).keys() and ctx.request_state == state:
        return None
    return t.InputRequiredResult(input_requests=input_requests, request_state=state)


@tool
def test_simple_text():
    return "This is a simple text response for testing."


@tool
def test_image_content():
    return Image(data=PNG, format="png")


@tool
def test_audio_content():
    return Audio(data=WAV, format="wav")


@tool
def test_embedded_resource():
    return build_embedded_resource("test://embedded-resource", "This is an embedded resource content.")


@tool
def test_multiple_content_types():
    data = build_embedded_resource(
        "test://mixed-content-resource", json.dumps({"test": "data", "value": 123}), "application/json"
    )
    return ["Multiple content types test:", Image(data=PNG, format="png"), data]


@tool
def test_error_handling():
    raise ToolError("This tool intentionally returns an error for testing")


@tool
async def test_tool_with_progress(ctx: Context):
    for progress in 0, 50, 100:
        await ctx.report_progress(progress, 100)
        await anyio.sleep(0.05)
    return "Done."


@tool
async def test_logging_tool(ctx: Context):
    await ctx.info("Sent only if the request names a log level.")
    return "Logged."


@tool
def test_missing_capability(ctx: Context):
    if ctx.client_capabilities.sampling is None:
        error_data = {"requiredCapabilities": {"sampling": {}}}
        raise MCPError(t.MISSING_REQUIRED_CLIENT_CAPABILITY, "This tool needs sampling.", error_data)
    return "The client can sample."


@tool
async def test_trigger_tool_change(ctx: Context):
    await ctx.notify_tools_changed()
    return "Announced."


@tool
async def test_trigger_prompt_change(ctx: Context):
    await ctx.notify_prompts_changed()
    return "Announced."


@tool
def test_streaming_elicitation(ctx: Context):
    return test_input_required_result_elicitation(ctx)


@tool
def test_input_required_result_elicitation(ctx: Context):
    input_request = build_elicitation("What is your name?", "name")
    return request_input(ctx, user_name=input_request) or f"Hello, {ctx.input_responses['user_name'].content['name']}!"


@tool
def test_input_required_result_sampling(ctx: Context):
    input_request = build_sampling_request("What is the capital of France?")
    return request_input(ctx, capital_question=input_request) or ctx.input_responses["capital_question"].content.text


@tool
def test_input_required_result_list_roots(ctx: Context):
    return (
        request_input(ctx, client_roots=t.ListRootsRequest()) or f"Roots: {ctx.input_responses['client_roots'].roots}"
    )


@tool
def test_input_required_result_request_state(ctx: Context):
    return request_input(ctx, "asked", confirm=build_elicitation("Please confirm", "ok", "boolean")) or "state-ok"


@tool
def test_input_required_result_tampered_state(ctx: Context):
    return test_input_required_result_request_state(ctx)


@tool
def test_input_required_result_multiple_inputs(ctx: Context):
    name, greeting = build_elicitation("What is your name?", "name"), build_sampling_request("Generate a greeting")
    return (
        request_input(ctx, "asked", user_name=name, greeting=greeting, client_roots=t.ListRootsRequest())
        or "All answered."
    )


@tool
def test_input_required_result_multi_round(ctx: Context):
    if ctx.request_state != "second" and (
        first := request_input(ctx, "first", step1=build_elicitation("Step 1: What is your name?", "name"))
    ):
        return first
    return (
        request_input(ctx, "second", step2=build_elicitation("Step 2: What is your favorite color?", "color"))
        or "Both answered."
    )


@tool
def test_input_required_result_capabilities(ctx: Context):
    input_requests = {
        "elicitation": build_elicitation("What is your name?", "name"),
        "sampling": build_sampling_request("Generate a greeting"),
    }
    supported = {
        name: request for name, request in input_requests.items() if getattr(ctx.client_capabilities, name) is not None
    }
    return request_input(ctx, **supported) or "Nothing more to ask."


@server.resource("test://static-text", description="Some text.", mime_type="text/plain")
def static_text():
    return "This is the content of the static text resource."


@server.resource("test://static-binary", description="One pixel.", mime_type="image/png")
def static_binary():
    return PNG


@server.resource("test://template/{id}/data", description="Data by id.", mime_type="application/json")
def data_by_id(id: str):
    return json.dumps({"id": id, "templateTest": True, "data": f"Data for ID: {id}"})


@prompt
def test_simple_prompt():
    return "This is a simple prompt for testing."


@prompt
def test_prompt_with_arguments(arg1: str, arg2: str):
    return f"Prompt with arguments: arg1='{arg1}', arg2='{arg2}'"


@prompt
def test_prompt_with_embedded_resource(resourceUri: str):
    resource = build_embedded_resource(resourceUri, "Embedded resource content for testing.")
    return [UserMessage(resource), UserMessage("Please process the embedded resource above.")]


@prompt
def test_prompt_with_image():
    image = Image(data=PNG, format="png").to_image_content()
    return [UserMessage(image), UserMessage("Please analyze the image above.")]


@prompt
def test_input_required_result_prompt(ctx: Context):
    return (
        request_input(ctx, user_context=build_elicitation("What context should the prompt use?", "context"))
        or "Use that context."
    )


@server.completion()
async def complete(ref, argument, context):
    return t.Completion(values=[word for word in ("paris", "park", "party") if word.startswith(argument.value)])


# Only the guard may reject the suite's disallowed origin. Otherwise the scenario would pass without the guard.
app = server.streamable_http_app(transport_security=TransportSecuritySettings(enable_dns_rebinding_protection=False))
