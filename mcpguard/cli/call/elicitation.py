"""Terminal prompts for a server's form elicitation requests."""

import json
from typing import Any

import click

from ..mcp_client import JSONObject, MCPClientError
from ..terminal import escape_text
from .connection import convert_value

_FIELD_TYPES = {"boolean": bool, "integer": int, "number": float}


def collect_input_response(input_request: JSONObject, allow_prompts: bool) -> JSONObject:
    """Prompt the user, and return the response to `input_request`.

    Raises:
        MCPClientError: `allow_prompts` is false, or `input_request` is not a valid form elicitation.
    """
    params = convert_value(input_request.get("params", {}), JSONObject)
    is_form = input_request.get("method") == "elicitation/create" and params.get("mode", "form") == "form"
    if not (allow_prompts and is_form):
        message = "Cannot provide the requested input (only forms are supported, and only with --ask)"
        raise MCPClientError(message, details=input_request)
    click.echo(escape_text(str(params.get("message"))), err=True)
    if not click.confirm("Continue?", err=True):
        return {"action": "decline"}
    schema = convert_value(params.get("requestedSchema"), JSONObject)
    fields = convert_value(schema.get("properties", {}), dict[str, JSONObject])
    return {"action": "accept", "content": {name: _prompt_for_field(name, field) for name, field in fields.items()}}


def _prompt_for_field(name: str, schema: JSONObject) -> Any:
    choices = f" (one of {json.dumps(schema['enum'])})" if "enum" in schema else ""
    label = escape_text(f"{schema.get('title', name)}{choices}")
    if schema.get("type") == "array":
        return [item.strip() for item in click.prompt(f"{label}, comma-separated", err=True).split(",")]
    return click.prompt(label, type=_FIELD_TYPES.get(str(schema.get("type")), str), err=True)
