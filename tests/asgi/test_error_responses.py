from tests.support.asgi import send_rpc


async def test_error_log_fields_are_truncated_and_not_sent(guard, issuer, caplog):
    reply = await send_rpc(guard, "ping", token=issuer.create_token(aud="elsewhere" + "x" * 5000))
    assert reply.error["data"] == {"reason": "wrong_audience"}
    assert "elsewhere" in caplog.text and "x" * 400 not in caplog.text


async def test_error_response_is_not_cacheable(guard):
    reply = await send_rpc(guard, "ping")
    assert (reply.status, reply.headers["cache-control"]) == (401, "no-store")
