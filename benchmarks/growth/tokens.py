"""Large tokens, introspection responses, key sets, revocations and downstream tokens."""

import asyncio
import os
import time
import uuid
from functools import partial

from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from benchmarks.apps import noop_app
from benchmarks.growth import register_check
from benchmarks.issuer import MockIssuer
from benchmarks.messages import RESOURCE, create_tool_call, cycle_requests
from benchmarks.processes import run_app_server
from mcpguard import get_downstream_token
from mcpguard.stores import open_store
from mcpguard.tokens.revocation_store import RevocationStore, compute_revocation_key


@register_check("token.groups", 28, "groups")
async def create_token_with_groups(context, group_count):
    return _create_new_token_calls(context, context.issuer, groups=_generate_names(group_count))


@register_check("token.scopes", 28, "scopes")
async def create_token_with_scopes(context, scope_count):
    return _create_new_token_calls(context, context.issuer, scope=" ".join(_generate_names(scope_count)))


@register_check("token.key-lookup", 10, "keys")
async def create_key_lookup(context, key_count):
    return _create_new_token_calls(context, await _start_issuer(context, key_count))


@register_check("token.key-fetch", 10, "keys")
async def create_key_fetch(context, key_count):
    issuer = await _start_issuer(context, key_count)
    request = create_tool_call(issuer.create_token())
    return lambda: request.send_to(context.create_guard(issuer=issuer.url))


@register_check("token.introspection", 28, "groups")
async def create_introspection(context, group_count):
    server = await context.enter_context(run_app_server(create_introspection_app, group_count=group_count))
    os.environ["BENCHMARK_SECRET"] = "unused"
    introspection = {"url": server.url, "client_id": "benchmark", "client_secret_env": "BENCHMARK_SECRET"}
    guard = context.create_guard(issuers=[{"url": server.url, "introspection": introspection}])
    return lambda: create_tool_call(uuid.uuid4().hex).send_to(guard)


def create_introspection_app(group_count):
    """Return an introspection endpoint that reports every token as active."""
    claims = {"active": True, "aud": RESOURCE, "sub": "alice", "client_id": "benchmark", "scope": "mcp", "exp": 2**32}
    return Starlette(routes=[Route("/mcp", JSONResponse(claims | {"groups": _generate_names(group_count)}))])


@register_check("revocation.call", 900, "revocations")
async def create_call_with_revocations(context, revocation_count):
    guard, _ = await _create_guard_with_revocations(context, revocation_count)
    return partial(create_tool_call(context.token).send_to, await context.start_app(guard))


@register_check("revocation.update", 900, "revocations")
async def create_revocation_update(context, revocation_count):
    _, store = await _create_guard_with_revocations(context, revocation_count)
    key = compute_revocation_key("bob", None)
    return partial(store.update_revocations, lambda stored: stored | {key: time.time()})


@register_check("downstream.cached", 20, "users", expires_in=3600)
@register_check("downstream.exchange", 2, "users", expires_in=0)
async def create_downstream_calls(context, user_count, expires_in):
    server = await context.enter_context(run_app_server(create_token_endpoint_app, expires_in=expires_in))
    os.environ["BENCHMARK_SECRET"] = "unused"
    api = {"grant": "token-exchange", "audience": "api", "token_url": server.url}
    api |= {"client_id": "benchmark", "client_secret_env": "BENCHMARK_SECRET"}

    async def call_api(scope, receive, send):
        await get_downstream_token("api")
        await noop_app(scope, receive, send)

    guard = context.create_guard(call_api, downstream={"api": api})
    requests = [create_tool_call(context.issuer.create_token(sub=f"user-{n}")) for n in range(user_count)]
    return lambda: asyncio.gather(*(request.fetch_result(guard) for request in requests))


def create_token_endpoint_app(expires_in):
    response = JSONResponse({"access_token": "downstream", "token_type": "Bearer", "expires_in": expires_in})
    return Starlette(routes=[Route("/mcp", response, methods=["POST"])])


async def _create_guard_with_revocations(context, revocation_count):
    guard = context.create_guard(store=await context.create_store_url("sqlite"))
    store = RevocationStore(open_store(guard.policy.store_url, namespace=RESOURCE, secret=None))
    revocations = {compute_revocation_key(f"user-{n}", None): time.time() for n in range(revocation_count)}
    await store.update_revocations(lambda _: revocations)
    assert await create_tool_call(context.issuer.create_token(sub="user-0", iat=1)).fetch_status(guard) == 401
    return guard, store


async def _start_issuer(context, key_count):
    """Return an issuer whose signing key is the last of `key_count` keys."""
    issuer = await context.enter_context(MockIssuer())
    issuer.keys[:0] = [issuer.keys[0] | {"kid": f"unused-{n}"} for n in range(key_count - 1)]
    return issuer


def _create_new_token_calls(context, issuer, **claims):
    guard = context.create_guard(issuer=issuer.url, token_memory="1KB")  # Too small to cache a token.
    return cycle_requests(guard, [create_tool_call(issuer.create_token(**claims)) for _ in range(20)])


def _generate_names(count):
    return [str(uuid.uuid4()) for _ in range(count)]
