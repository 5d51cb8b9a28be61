"""The guarded SDK server of the load test, in a process with a limited address space."""

import logging
import resource
from collections import Counter

from mcp.server import CacheHint, MCPServer

from benchmarks.messages import RESOURCE
from mcpguard import Guard, current_principal

MAX_ADDRESS_SPACE = 1024 * 2**20


def create_app(issuer_url):
    resource.setrlimit(resource.RLIMIT_AS, (MAX_ADDRESS_SPACE, MAX_ADDRESS_SPACE))
    logging.disable(logging.ERROR)
    hints = {"tools/list": CacheHint(ttl_ms=30_000, scope="public"), "resources/read": CacheHint(ttl_ms=600_000)}
    server = MCPServer("load", cache_hints=hints)
    versions = Counter()

    @server.resource("notes://{number}")
    async def read_note(number: str) -> str:
        subject = current_principal().subject
        return f"{subject} {versions[subject, number]} {'.' * 4000}"

    @server.tool(name="write")
    async def write_note(number: str) -> str:
        key = current_principal().subject, number
        versions[key] += 1
        await guard.invalidate(uri=f"notes://{number}")
        return f"{key[0]} {versions[key]}"

    @server.tool(name="erase")
    async def erase_notes() -> str:
        return current_principal().subject

    guard = Guard(
        server.streamable_http_app(),
        resource=RESOURCE,
        issuer=issuer_url,
        unmatched="allow",
        rules=[{"tools": ["erase"], "scopes": ["admin"]}],
        limits=[{"tools": ["write"], "rate": "1000/minute"}],
        # Both caches are small, so that they fill early in the run and must evict entries.
        cache={"max_size": "8MB"},
        token_memory="2MB",
    )
    return guard
