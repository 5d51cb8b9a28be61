"""A legacy confirmation whose call and response reach different `mcpguard serve` processes."""

import json

import httpx2

from tests.support.serving import open_rpc_stream


async def test_legacy_response_at_other_process_forwards_call(run_serve, policy_file, typescript_server, issuer, http):
    policy = policy_file('unmatched = "deny"\nrules = [{tools = ["add"], confirm = "Add these?"}]')
    first, second = [await run_serve("--upstream", typescript_server, "--policy", policy) for _ in range(2)]
    call, token = {"name": "add", "arguments": {"a": 2, "b": 3}}, issuer.create_token()
    async with open_rpc_stream(first.url, "tools/call", call, legacy=True, token=token) as stream:
        messages = (json.loads(event.data) async for event in httpx2.EventSource(stream) if event.data)
        prompt = await anext(messages)
        assert prompt["params"]["message"].startswith("Add these?")
        acceptance = {"jsonrpc": "2.0", "id": prompt["id"], "result": {"action": "accept"}}
        response = await http.post(f"{second.url}/mcp", json=acceptance, headers={"authorization": f"Bearer {token}"})
        assert response.status_code == 202
        assert [message["result"]["content"][0]["text"] async for message in messages] == ["5"]
