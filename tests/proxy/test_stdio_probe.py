"""Detection of a stdio server's protocol version when its process exits."""

import contextlib
import sys

from mcpguard import Guard
from mcpguard.proxy import StdioProxy
from tests.support.asgi import send_rpc
from tests.support.issuer import RESOURCE

# Like a server built on `mcp` 1.9, it crashes on an unknown method, and exits only after it has read the next line.
STRICT_LEGACY_SERVER = """
import json, sys
for line in sys.stdin:
    request = json.loads(line)
    with open(sys.argv[1], "a") as log:
        print(request["method"], file=log)
    if request["method"] != "initialize":
        sys.stdin.readline()
        sys.exit(1)
    print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": {"capabilities": {}}}), flush=True)
"""


async def send_stateless_requests(command, issuer):
    async with contextlib.aclosing(StdioProxy(command, max_processes=1)) as proxy:
        guard = Guard(proxy, resource=RESOURCE, issuer=issuer.url)
        return [await send_rpc(guard, "tools/list", token=issuer.create_token()) for _ in range(2)]


async def test_stdio_server_exiting_on_discover_makes_client_fall_back(issuer, tmp_path):
    method_log = tmp_path / "methods.txt"
    responses = await send_stateless_requests([sys.executable, "-S", "-c", STRICT_LEGACY_SERVER, method_log], issuer)
    assert [(response.status, "initialize" in response.error["message"]) for response in responses] == [(400, True)] * 2
    assert method_log.read_text().split() == ["server/discover", "initialize", "server/discover"]


async def test_stdio_server_exiting_at_startup_is_not_treated_as_legacy(issuer):
    responses = await send_stateless_requests([sys.executable, "-S", "-c", "raise SystemExit(3)"], issuer)
    assert [response.status_and_reason for response in responses] == [(502, "upstream_failed")] * 2
    assert "status 3" in responses[0].error["message"]
