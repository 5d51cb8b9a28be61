"""A guarded `mcp` 1.x server with sessions and tasks, and that SDK's client. Runs in that environment.

Usage: legacy_tasks.py serve PORT ISSUER, or legacy_tasks.py call URL OWNER_TOKEN OTHER_TOKEN
"""

import json
import sys
from contextlib import asynccontextmanager

import anyio
import httpx
import uvicorn
from mcp import ClientSession, McpError, types
from mcp.client.streamable_http import streamable_http_client
from mcp.server.lowlevel import Server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.applications import Starlette
from starlette.routing import Mount

from mcpguard import Guard


def serve(port, issuer):
    server = Server("legacy-tasks")
    server.experimental.enable_tasks()

    async def greet(task):
        response = await task.elicit("Who?", {"type": "object", "properties": {"name": {"type": "string"}}})
        await task.update_status("Greeting")
        return types.CallToolResult(content=[types.TextContent(type="text", text=f"Hello, {response.content['name']}")])

    @server.call_tool(validate_input=False)
    async def call_tool(name, arguments):
        return await server.request_context.experimental.run_task(greet)

    manager = StreamableHTTPSessionManager(server)
    app = Starlette(routes=[Mount("/", manager.handle_request)], lifespan=lambda _: manager.run())
    guard = Guard(app, resource=f"http://127.0.0.1:{port}/mcp", issuer=issuer)
    uvicorn.run(guard, port=int(port), timeout_graceful_shutdown=1)


@asynccontextmanager
async def connect(url, token, **options):
    async with (
        httpx.AsyncClient(headers={"authorization": f"Bearer {token}"}) as http,
        streamable_http_client(url, http_client=http) as (read, write, session_id),
        ClientSession(read, write, **options) as session,
    ):
        await session.initialize()
        yield session.experimental, session_id()


async def call(url, owner_token, other_token):
    """Print the task id in each message that the owner received, and the results of another user's requests."""
    task_ids, notified = {}, anyio.Event()

    async def handle_elicitation(context, params):
        task_ids["elicitation"] = params.meta.model_extra["io.modelcontextprotocol/related-task"]["taskId"]
        return types.ElicitResult(action="accept", content={"name": "Alice"})

    async def handle_message(message):
        if isinstance(getattr(message, "root", None), types.TaskStatusNotification):
            task_ids["notification"] = message.root.params.taskId
            notified.set()

    async with connect(url, owner_token, elicitation_callback=handle_elicitation, message_handler=handle_message) as (
        tasks,
        session,
    ):
        id = task_ids["creation"] = (await tasks.call_tool_as_task("greet")).task.taskId
        task_ids["poll"] = (await tasks.get_task(id)).taskId
        [task_ids["list"]] = [task.taskId for task in (await tasks.list_tasks()).tasks]
        async with connect(url, other_token) as (other_tasks, _):
            other_results = {"listed": (await other_tasks.list_tasks()).tasks}
            try:
                await other_tasks.cancel_task(id)
            except McpError as error:
                other_results["cancel"] = error.error.data["reason"]
        async with httpx.AsyncClient(headers={"authorization": f"Bearer {other_token}"}) as http:
            other_results["delete"] = (await http.delete(url, headers={"mcp-session-id": session})).json()["error"][
                "data"
            ]
        result = await tasks.get_task_result(id, types.CallToolResult)
        task_ids["result"] = result.meta["io.modelcontextprotocol/related-task"]["taskId"]
        with anyio.fail_after(10):
            await notified.wait()
    print(json.dumps({"task_ids": task_ids, "other": other_results, "text": result.content[0].text}))


if __name__ == "__main__":
    role, *arguments = sys.argv[1:]
    serve(*arguments) if role == "serve" else anyio.run(call, *arguments)
