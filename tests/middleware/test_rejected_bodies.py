"""A rejected request's memory is released without a garbage collection."""

import gc
import tracemalloc

import pytest

from tests.support.asgi import send_rpc


@pytest.mark.parametrize(
    ("value", "expected_status"), [([[]] * 200_000, 413), ("." * 900_000, 403)], ids=["413", "403"]
)
async def test_rejected_body_is_freed_without_garbage_collection(new_guard, app, issuer, value, expected_status):
    guard = new_guard(unmatched="allow", rules=[{"tools": ["admin"], "scopes": ["admin"]}])
    params, token = {"name": "admin", "arguments": {"value": value}}, issuer.create_token()
    await send_rpc(guard, "tools/call", params, token=token)
    gc.disable()
    tracemalloc.start()
    try:
        statuses = {(await send_rpc(guard, "tools/call", params, token=token)).status for _ in range(10)}
        retained_size, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        gc.enable()
    assert statuses == {expected_status} and not app.calls
    assert retained_size < 4_000_000
