"""A legacy stdio server whose tools misbehave in ways that the SDK prevents. It starts in milliseconds.

It appends each message that it receives, with its process ID, to the file named by its first argument.
"""

import json
import os
import signal
import subprocess
import sys
import time

TOOLS = {"tools": [{"name": "get_pid", "inputSchema": {"type": "object"}}]}


def send_message(**members):
    print(json.dumps({"jsonrpc": "2.0", **members}), flush=True)


def call_tool(name, arguments):
    match name:
        case "get_pid":
            return os.getpid()
        case "get_environment":
            return dict(os.environ)
        case "exit":
            print("fatal: \x1b[31mout of memory", file=sys.stderr, flush=True)
            os._exit(3)
        case "hang":
            time.sleep(3600)
        case "print":
            print(arguments["text"], end="", flush=True)
        case "send":
            for _ in range(arguments.get("count", 1)):
                send_message(**arguments["message"])
        case "become_unstoppable":
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            return [os.getpid(), subprocess.Popen(["sleep", "3600"]).pid]
    return None


is_unstoppable = False
for line in sys.stdin:
    message = json.loads(line)
    with open(sys.argv[1], "a") as log:  # noqa: PTH123
        print(json.dumps(message | {"pid": os.getpid()}), file=log)
    method, params = message.get("method"), message.get("params", {})
    if method == "initialize":
        result = {"protocolVersion": params["protocolVersion"], "capabilities": {"tools": {}}}
        send_message(id=message["id"], result=result | {"serverInfo": {"name": "faulty", "version": "1"}})
    elif method == "tools/call":
        is_unstoppable |= params["name"] == "become_unstoppable"
        send_message(id=message["id"], result={"content": [], "value": call_tool(params["name"], params["arguments"])})
    elif method and "id" in message and method != "server/discover":
        send_message(id=message["id"], result=TOOLS if method == "tools/list" else {})
if is_unstoppable:
    time.sleep(3600)
