"""Task and request state binding, and confirmation."""

import asyncio
import itertools
import re
from functools import partial

from benchmarks.apps import StubApp, create_event_stream_app, create_json_app
from benchmarks.growth import register_check
from benchmarks.messages import MCPRequest, create_tool_call, encode_message, encode_response


@register_check("bind.task-events", 100, "tasks")
async def create_task_subscription(context, task_count):
    guard, app, task_ids = await _start_tasks(context, task_count, legacy=False)
    events = (encode_message(method="notifications/tasks", params=_create_task(n)) for n in range(task_count))
    _replace_response(app, create_event_stream_app(*events))
    request = MCPRequest("subscriptions/listen", context.token, notifications={"taskIds": task_ids})
    return partial(request.send_to, guard)


@register_check("bind.task-list", 100, "tasks")
async def create_legacy_task_list(context, task_count):
    guard, app, _ = await _start_tasks(context, task_count // 10, legacy=True)
    response = encode_response({"tasks": [_create_task(n) for n in range(task_count)]})
    _replace_response(app, create_event_stream_app(response))
    return partial(MCPRequest("tasks/list", context.token, legacy=True).send_to, guard)


@register_check("bind.result", 2**20, "bytes", resultType="complete")
@register_check("bind.request-state", 2**20, "bytes", resultType="input_required", requestState="state")
async def create_large_result(context, size, **members):
    guard = context.create_guard(create_json_app(members | {"padding": "x" * size}), with_secret=True)
    return partial(create_tool_call(context.token).send_to, guard)


@register_check("confirm.arguments", 50, "paths")
async def create_confirmed_call(context, path_count):
    guard = context.create_guard(rules=[{"tools": ["*"], "confirm": "Delete these files?"}])
    arguments = {"paths": [f"/notes/café {n}.txt" for n in range(path_count)]}
    # Confirmations are limited per user, so the calls are spread over many users.
    tokens = itertools.cycle([context.issuer.create_token(sub=f"user-{n}") for n in range(200)])

    async def call_and_confirm():
        token = next(tokens)
        prompt = await create_tool_call(token, arguments).fetch_result(guard)
        confirmation = {"mcpguard/confirm": {"action": "accept"}}
        retry = create_tool_call(token, arguments, requestState=prompt["requestState"], inputResponses=confirmation)
        result = await retry.fetch_result(guard)
        assert result["resultType"] == "complete", result

    return call_and_confirm


@register_check("confirm.legacy-arguments", 50, "paths")
async def create_legacy_confirmed_call(context, path_count):
    guard = context.create_guard(rules=[{"tools": ["*"], "confirm": "Delete these files?"}])
    arguments = {"paths": [f"/notes/café {n}.txt" for n in range(path_count)]}
    return partial(_call_and_accept, guard, context.token, arguments)


@register_check("confirm.legacy-users", 5, "concurrent users")
async def create_concurrent_legacy_confirmations(context, user_count):
    guard = context.create_guard(rules=[{"tools": ["*"], "confirm": "Delete these files?"}])
    tokens = [context.issuer.create_token(sub=f"user-{n}") for n in range(user_count)]
    return lambda: asyncio.gather(*(_call_and_accept(guard, token, {}) for token in tokens))


async def _call_and_accept(guard, token, arguments):
    """Send a legacy call, and accept the prompt on its response stream."""
    request, response = (create_tool_call(token, arguments, legacy=True) for _ in range(2))
    prompt_id = asyncio.get_running_loop().create_future()

    async def read_prompt(scope, receive, send):
        async def inspect_message(message):
            if match := re.search(rb'"id":"([^"]+)".*"elicitation/create"', message.get("body", b"")):
                prompt_id.set_result(match[1].decode())
            await send(message)

        await guard(scope, receive, inspect_message)

    async with asyncio.timeout(10), asyncio.TaskGroup() as tasks:
        tasks.create_task(request.fetch_result(read_prompt))
        response.replace_body(encode_message(id=await prompt_id, result={"action": "accept"}))
        await response.fetch_status(guard)


async def _start_tasks(context, task_count, *, legacy):
    """Return a guard that has started `task_count` tasks, its app, and the sealed task ids."""
    app, task_ids = StubApp([], []), []
    guard = context.create_guard(app, with_secret=True)
    request = create_tool_call(context.token, legacy=True, task={}) if legacy else create_tool_call(context.token)
    for task in map(_create_task, range(task_count)):
        _replace_response(app, create_json_app({"task": task} if legacy else {"resultType": "task", **task}))
        result = await request.fetch_result(guard)
        task_ids.append(result.get("task", result)["taskId"])
    return guard, app, task_ids


def _replace_response(app, source):
    app.chunks, app.headers = source.chunks, source.headers


def _create_task(index):
    return {"taskId": f"task-{index}", "status": "working", "createdAt": "2026-07-28T10:00:00Z"}
