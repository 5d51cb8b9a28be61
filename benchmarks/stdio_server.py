"""`python stdio_server.py [TOOL_COUNT]`: a minimal stateless MCP server. A call's arguments set its response's size."""

import json
import sys


def write_message(**members):
    print(json.dumps({"jsonrpc": "2.0", **members}), flush=True)


def call_tool(params):
    arguments = params.get("arguments", {})
    for step in range(arguments.get("steps", 0)):
        progress = {"progressToken": params["_meta"]["progressToken"], "progress": step}
        write_message(method="notifications/progress", params=progress)
    return {"content": [{"type": "text", "text": "x" * arguments.get("size", 0)}]}


def serve_requests(tool_count):
    tool = {"description": "words " * 70, "inputSchema": {"type": "object"}}
    results = {
        "ping": {},
        "server/discover": {"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}},
        "tools/list": {"tools": [{"name": f"search_{index}", **tool} for index in range(tool_count)]},
    }
    for request in map(json.loads, sys.stdin):
        if "id" not in request:
            continue
        result = call_tool(request["params"]) if request["method"] == "tools/call" else results.get(request["method"])
        if result is None:
            write_message(id=request["id"], error={"code": -32601, "message": "Method not found"})
        else:
            write_message(id=request["id"], result=result | {"resultType": "complete"})


if __name__ == "__main__":
    serve_requests(int(sys.argv[1]) if sys.argv[1:] else 1)
