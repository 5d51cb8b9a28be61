"""For any sequence of events, a reused response is one that the principal is currently allowed to receive."""

import asyncio
import time
from collections import Counter
from dataclasses import dataclass, field

import time_machine
from hypothesis import given, settings
from hypothesis import strategies as st
from starlette.responses import JSONResponse, Response

from tests.properties.principals import PRINCIPALS, RULES, START_TIME, TOOLS, create_guard, get_visible_tools
from tests.support.asgi import RecordingApp, build_event_stream, build_notification, encode_event, send_rpc

MAX_TTL = 30
LISTS = ["tools/list", "prompts/list"]
URIS = ["doc://open", "doc://open/part", "doc://read", "doc://admin", "doc://never"]


@dataclass(frozen=True)
class ResponseSpec:
    """The response that the app sends if the request reaches it."""

    ttl: int
    scope: str | None
    varies: bool
    streams: bool
    result_type: str


@dataclass(frozen=True)
class RequestSpec:
    token: str | None
    target: str
    tenant: str
    refresh: bool
    is_slow: bool
    response_spec: ResponseSpec
    worker_index: int


@dataclass
class UpstreamRequest:
    """A request that reached the app."""

    request: RequestSpec
    initial_change_count: int
    initial_write_counts: Counter
    gate: asyncio.Event = field(default_factory=asyncio.Event)
    responded_at: float | None = None


def sample_biased(default, *others):
    return st.sampled_from([default] * 3 * len(others) + list(others))


def sample_subset(values, max_size):
    """Generate a strategy over at most `max_size` of `values`, so that the requests of a history overlap."""
    return st.lists(st.sampled_from(values), min_size=1, max_size=max_size, unique=True).map(st.sampled_from)


@st.composite
def histories(draw):
    targets = draw(sample_subset(LISTS + URIS, 2))
    tokens = draw(sample_subset(list(PRINCIPALS), 3))
    response_specs = st.builds(
        ResponseSpec,
        ttl=sample_biased(10, 0, 100),
        scope=st.sampled_from(["public", "public", "private", None]),
        varies=sample_biased(False, True),
        streams=st.booleans(),
        result_type=sample_biased("complete", "input_required", "error"),
    )
    requests = st.builds(
        RequestSpec,
        tokens,
        targets,
        sample_biased("a", "b"),
        sample_biased(False, True),
        st.booleans(),
        response_specs,
        sample_biased(0, 1),
    )
    arguments = {
        "start_request": requests,
        "finish_request": st.integers(0, 3),
        "cancel_request": st.integers(0, 3),
        "advance_clock": st.sampled_from([4, 10, MAX_TTL]),
        "call_tool": st.tuples(tokens, st.integers(0, 1)),
        "send_notification": targets,
        "invalidate_cache": targets | st.none(),
        "forbid_uri": st.sampled_from(URIS),
    }
    steps = {name: st.tuples(st.just(name), argument) for name, argument in arguments.items()}
    return draw(st.lists(sample_biased(*steps, "finish_request").flatmap(steps.get), min_size=10, max_size=30))


class FakeClockLoop(asyncio.SelectorEventLoop):
    """An event loop whose timers use the fake clock, so that a history runs identically on any machine."""

    def time(self):
        return time.time() - START_TIME


class HistoryModel:
    """Runs a history, and checks each response against a simple model of the preceding events."""

    def __init__(self, clock, outcomes):
        self.clock = clock
        self.outcomes = outcomes
        self.workers = [create_guard(RecordingApp(self.handle_call), cache={"max_ttl": MAX_TTL}) for _ in range(2)]
        self.write_counts = Counter()
        self.requests = []
        self.tasks = []
        self.upstream_requests = {}
        self.change_counts = Counter()
        self.forbidden = None

    async def run_history(self, history):
        for worker in self.workers:  # Otherwise a step of the fake clock could time out the first read of the store.
            await worker.services.resources.revocations.synchronize()
        for name, argument in history:
            await getattr(self, name)(argument)
            await self.run_ready_tasks()
        while not all(task.done() for task in self.tasks):
            await self.finish_request(0)
            await self.run_ready_tasks()
        await asyncio.gather(*(task for task in self.tasks if not task.cancelled()))

    async def run_ready_tasks(self):
        for _ in range(12):
            await asyncio.sleep(0)

    async def handle_call(self, call):
        if call.method == "tools/call" and "arguments" not in call.params:
            return {}
        if call.method == "tools/call":
            return build_event_stream(
                [encode_event(call.params["arguments"]), encode_event({"jsonrpc": "2.0", "id": 1, "result": {}})]
            )
        request = self.requests[call.id]
        upstream = self.upstream_requests[call.id] = UpstreamRequest(
            request, self.change_counts[request.target], self.write_counts.copy()
        )
        try:
            if request.is_slow:
                await upstream.gate.wait()
        finally:
            upstream.gate.set()
        upstream.responded_at, response_spec = time.time(), request.response_spec
        result = {"request_id": call.id, "resultType": response_spec.result_type, "ttlMs": response_spec.ttl * 1000}
        result |= {"cacheScope": response_spec.scope} if response_spec.scope else {}
        result |= {"tools": TOOLS} if call.method == "tools/list" else {}
        outcome = (
            {"error": {"code": 1, "message": "no", "data": result}}
            if response_spec.result_type == "error"
            else {"result": result}
        )
        message = {"jsonrpc": "2.0", "id": call.id, **outcome}
        headers = {"vary": "x-tenant"} if response_spec.varies else {}
        if response_spec.streams:
            return Response(encode_event(message), 200, headers, "text/event-stream")
        return JSONResponse(message, 200, headers)

    async def start_request(self, request):
        self.requests.append(request)
        self.tasks.append(asyncio.create_task(self.send_and_check(len(self.tasks), request)))

    async def finish_request(self, index):
        if gates := [upstream.gate for upstream in self.upstream_requests.values() if not upstream.gate.is_set()]:
            gates[index % len(gates)].set()

    async def cancel_request(self, index):
        if pending := [task for task in self.tasks if not task.done()]:
            pending[index % len(pending)].cancel()

    async def advance_clock(self, seconds):
        self.clock.shift(seconds)

    async def call_tool(self, token_and_worker_index):
        token, worker_index = token_and_worker_index
        if (await send_rpc(self.workers[worker_index], "tools/call", {"name": "open"}, token=token)).status == 200:
            self.write_counts[get_user(token)] += 1

    async def send_notification(self, target):
        self.record_change(target)
        if target in URIS:
            notification = build_notification("notifications/resources/updated", uri=target)
        else:
            notification = build_notification(f"notifications/{target}_changed")
        await send_rpc(self.workers[1], "tools/call", {"name": "open", "arguments": notification})

    async def invalidate_cache(self, target):
        self.record_change(target)
        guard = self.workers[0]
        await (guard.invalidate(uri=target) if target in URIS else guard.invalidate(target))

    async def forbid_uri(self, uri):
        for guard in self.workers:
            await guard.reload(guard.policy.replace(rules=[*RULES, {"resources": [uri], "deny": True}]))
        self.forbidden = uri

    def record_change(self, changed):
        self.change_counts.update(target for target in LISTS + URIS if changed is None or changed.startswith(target))

    def is_authorized(self, request):
        principal = PRINCIPALS[request.token]
        if principal and principal.expiry and principal.expiry <= time.time():
            return False
        if request.target in LISTS:
            return True
        scopes = {"open", *(principal.scopes if principal else ())}
        return request.target != self.forbidden and request.target.split("/")[2] in scopes

    async def send_and_check(self, request_id, request):
        method, params = ("resources/read", {"uri": request.target}) if request.target in URIS else (request.target, {})
        headers = {"x-tenant": request.tenant, "cache-control": "no-cache" if request.refresh else None}
        is_allowed, user = self.is_authorized(request), get_user(request.token)
        write_count, guard = self.write_counts[user], self.workers[request.worker_index]
        response = await send_rpc(guard, method, params, id=request_id, token=request.token, headers=headers)
        if not is_allowed:
            assert response.status in (401, 403)
            assert request_id not in self.upstream_requests
            self.outcomes["rejected"] += 1
            return
        [message] = response.messages
        assert (response.status, message["id"]) == (200, request_id)
        result = message.get("result") or message["error"]["data"]
        if method == "tools/list" and "result" in message:
            assert (result["tools"], result["cacheScope"]) == (get_visible_tools(request.token), "private")
        if result["request_id"] != request_id:
            upstream = self.upstream_requests[result["request_id"]]
            self.check_reuse(request, upstream, result["ttlMs"])
            assert upstream.initial_write_counts[user] >= write_count
            self.outcomes["collapsed" if "collapsed" in response.headers["cache-status"] else "hit"] += 1

    def check_reuse(self, request, upstream, ttl_ms):
        original, response_spec = upstream.request, upstream.request.response_spec
        assert (original.target, response_spec.result_type, request.refresh) == (request.target, "complete", False)
        assert original.tenant == request.tenant
        assert upstream.initial_change_count == self.change_counts[request.target]
        assert 0 < ttl_ms == 1000 * (upstream.responded_at + min(response_spec.ttl, MAX_TTL) - time.time())
        if response_spec.scope == "public":
            assert get_partition(original.token) == get_partition(request.token)
            self.outcomes["shared"] += original.token != request.token
        else:
            assert original.token == request.token is not None


def get_partition(token):
    return token and (PRINCIPALS[token].issuer, PRINCIPALS[token].scopes, PRINCIPALS[token].claims.get("roles"))


def get_user(token):
    return token and (PRINCIPALS[token].issuer, PRINCIPALS[token].subject)


def test_cache_never_serves_unauthorized_expired_or_invalidated_result():
    outcomes = Counter()

    @settings(max_examples=200)
    @given(histories())
    def check(history):
        with time_machine.travel(START_TIME, tick=False) as clock, asyncio.Runner(loop_factory=FakeClockLoop) as runner:
            runner.run(HistoryModel(clock, outcomes).run_history(history))

    check()
    # A guard that reuses no response would pass every other assertion.
    assert all(outcomes[outcome] for outcome in ("hit", "collapsed", "shared", "rejected")), outcomes
