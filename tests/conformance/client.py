"""The client that the conformance suite runs: the SDK's `Client` with mcpguard's `OAuth`.

It does not know the scenario. It uses the credentials that the suite provides, and everything that the server lists.
It prints each failure, and `done` on completion, so that the test can check the outcome of each scenario.
"""

import asyncio
import json
import os
import sys

import httpx2
from mcp import Client, MCPError
from mcp.types import ElicitResult
from pydantic import ValidationError

from mcpguard.client import Browser, ClientCredentials, IdentityAssertion, JwtBearer, OAuth, OAuthClient
from mcpguard.oauth.discovery import discover_issuer
from mcpguard.oauth.errors import OAuthError
from mcpguard.oauth.resource_metadata import discover_resource

CLIENT_METADATA_URL = "https://conformance-test.local/client-metadata.json"
SAMPLES = {"string": "text", "number": 2, "integer": 2, "boolean": True, "array": [], "object": {}}


async def open_url(url):
    """Follow the redirects from `url`. The suite's issuers approve without user interaction."""
    async with httpx2.AsyncClient(follow_redirects=True) as browser:
        await browser.get(url)


async def build_auth_options(server, context):
    if "client_id" not in context:
        return {"login": Browser(open_url), "client_metadata_url": CLIENT_METADATA_URL}
    # An operator would configure the issuer and the grant type. Most scenarios omit them, so discover them.
    async with httpx2.AsyncClient() as http:
        issuer = context.get("issuer") or (await discover_resource(http, server)).authorization_servers[0]
        grants = (await discover_issuer(http, issuer)).grant_types_supported
    if "idp_id_token" in context:
        provider = OAuthClient(issuer=context["idp_issuer"], id=context["idp_client_id"])
        login = IdentityAssertion(provider, context["idp_id_token"])
    elif "valid_jwt" in context:
        login = JwtBearer(context["valid_jwt"])
    else:
        login = ClientCredentials() if "client_credentials" in grants else Browser(open_url)
    secrets = {"secret": context.get("client_secret"), "private_key": context.get("private_key_pem")}
    return {"login": login, "client": OAuthClient(issuer=issuer, id=context["client_id"], **secrets)}


def build_sample(schema):
    properties = schema.get("properties", {})
    return {
        name: subschema.get("default", SAMPLES.get(str(subschema.get("type"))))
        for name, subschema in properties.items()
    }


async def accept_elicitation(context, form):
    return ElicitResult(action="accept", content=build_sample(form.requested_schema))


async def exercise_server(client, context):
    capabilities = client.server_capabilities
    tools = (await client.list_tools()).tools
    calls = context.get("toolCalls") or [
        {"name": tool.name, "arguments": build_sample(tool.input_schema)} for tool in tools
    ]
    for call in calls:
        try:
            await client.call_tool(call["name"], call["arguments"])
        except (MCPError, ValidationError) as error:
            print(f"{call['name']} raised {type(error).__name__}")
    for resource in (await client.list_resources()).resources if capabilities.resources else ():
        await client.read_resource(resource.uri)
    for prompt in (await client.list_prompts()).prompts if capabilities.prompts else ():
        await client.get_prompt(prompt.name)


def get_first_error(error):
    return get_first_error(error.exceptions[0]) if isinstance(error, ExceptionGroup) else error


async def main(server):
    context = json.loads(os.environ.get("MCP_CONFORMANCE_CONTEXT", "{}"))
    auth = OAuth(server, tokens=":memory:", **await build_auth_options(server, context))
    try:
        async with Client(server, auth=auth, elicitation_callback=accept_elicitation) as client:
            await exercise_server(client, context)
        print("done")
    except* (OAuthError, MCPError) as failures:
        print(getattr(get_first_error(failures), "reason", "rejected by the server"))
        raise


if __name__ == "__main__":
    asyncio.run(main(sys.argv[-1]))
