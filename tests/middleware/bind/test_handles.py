import runpy

import pytest

from mcpguard import InvalidHandle, open_handle, seal_handle
from mcpguard.testing import sandbox
from tests.support.asgi import send_rpc
from tests.support.programs import ROOT
from tests.support.secret import FIRST_SECRET, SECOND_SECRET

pytestmark = pytest.mark.usefixtures("with_secret")


@pytest.fixture
def run_in_tool(guard, app, issuer):
    async def run_function(function, **claims):
        app.handler = lambda call: {"value": function()}
        response = await send_rpc(guard, "tools/call", {"name": "tool"}, token=issuer.create_token(**claims))
        return response.result["value"]

    return run_function


async def test_handle_is_short_and_survives_token_refresh_and_secret_rotation(run_in_tool, use_secrets):
    handle = await run_in_tool(lambda: seal_handle("123456789012", kind="basket"))
    assert len(handle) == len("basket_") + 30 + 16
    use_secrets(SECOND_SECRET, FIRST_SECRET)
    assert await run_in_tool(lambda: open_handle(handle, kind="basket")) == "123456789012"


@pytest.mark.parametrize("claims", [{"sub": "bob"}, {"client_id": "other"}])
async def test_open_handle_rejects_other_principal(run_in_tool, claims):
    handle = await run_in_tool(lambda: seal_handle("7"))
    with pytest.raises(InvalidHandle):
        await run_in_tool(lambda: open_handle(handle), **claims)
    with pytest.raises(InvalidHandle):
        open_handle(handle)


async def test_open_handle_rejects_wrong_kind_or_malformed_value(run_in_tool):
    handle = await run_in_tool(lambda: seal_handle("7", kind="basket"))
    for invalid_handle in (
        handle,
        handle.replace("basket", "order"),
        handle.removeprefix("basket_"),
        "order_",
        "7",
        None,
    ):
        with pytest.raises(InvalidHandle, match="This order is unknown"):
            await run_in_tool(lambda invalid_handle=invalid_handle: open_handle(invalid_handle, kind="order"))


async def test_open_handle_rejects_expired_handle(run_in_tool, clock):
    handle, permanent_handle = await run_in_tool(lambda: [seal_handle("7", ttl=ttl) for ttl in (60, float("inf"))])
    clock.shift(62)
    assert await run_in_tool(lambda: open_handle(permanent_handle)) == "7"
    with pytest.raises(InvalidHandle):
        await run_in_tool(lambda: open_handle(handle))


async def test_seal_handle_requires_principal_valid_arguments_and_secret(run_in_tool, use_secrets, monkeypatch):
    with pytest.raises(RuntimeError, match="requires a principal"):
        seal_handle("7")
    with pytest.raises(ValueError, match="ttl"):
        await run_in_tool(lambda: seal_handle("7", ttl=0))
    with pytest.raises(TypeError, match="not int"):
        await run_in_tool(lambda: seal_handle(7))
    use_secrets()
    monkeypatch.setenv("MCPGUARD_STATE_DIR", f"{__file__}/state")
    with pytest.raises(ValueError, match="MCPGUARD_SECRET"):
        await run_in_tool(lambda: seal_handle("7"))


async def test_basket_example_isolates_baskets_by_user():
    example = runpy.run_path(ROOT / "examples/basket.py")
    async with sandbox(example["app"]) as environment:
        async with environment.client(environment.token(sub="alice")) as alice:
            basket = {"basket_id": (await alice.call_tool("create_basket")).content[0].text}
            await alice.call_tool("add_item", basket | {"item": "tea"})
        async with environment.client(environment.token(sub="bob")) as bob:
            result = await bob.call_tool("add_item", basket | {"item": "coal"})
            assert result.is_error
            assert "unknown or has expired" in result.content[0].text
        async with environment.client(environment.token(sub="alice"), mode="legacy") as alice:
            assert (await alice.call_tool("show_basket", basket)).structured_content == {"result": ["tea"]}
            example["baskets"].clear()
            assert "no longer exists" in (await alice.call_tool("show_basket", basket)).content[0].text


async def test_open_handle_rejects_same_subject_from_other_issuer(new_guard, app, issuer, new_issuer):
    other_issuer = await new_issuer()
    guard = new_guard(issuers=[{"url": issuer.url}, {"url": other_issuer.url}])
    app.handler = lambda call: {"handle": seal_handle("7")}
    handle = (await send_rpc(guard, "tools/call", {"name": "tool"}, token=issuer.create_token())).result["handle"]
    app.handler = lambda call: {"value": open_handle(handle)}
    with pytest.raises(InvalidHandle):
        await send_rpc(guard, "tools/call", {"name": "tool"}, token=other_issuer.create_token())
