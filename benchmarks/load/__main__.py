"""`python -m benchmarks.load [SECONDS]`: send traffic to a guarded server and verify every response."""

import asyncio
import contextlib
import random
import secrets
import statistics
import time
from collections import Counter

import aiohttp
import click
import uvloop

from benchmarks.issuer import MockIssuer
from benchmarks.load.server import create_app
from benchmarks.messages import MCPRequest, is_cache_hit
from benchmarks.processes import run_app_server

DEFAULT_DURATION = 600
USER_COUNT = 1000
MAX_NOTE_NUMBER = 20
MEAN_THINK_TIME = 2.0
INVALID_TOKENS_PER_SECOND = 200
STALLED_BODY_COUNT = 100
REPORT_COUNT = 10


class LoadTest:
    """One run of `duration` seconds. `failures` counts the incorrect responses by description."""

    def __init__(self, issuer, server, user_http, invalid_token_http, duration):
        self.failures = Counter()
        self._issuer = issuer
        self._server = server
        self._user_http = user_http
        self._invalid_token_http = invalid_token_http
        self._duration = duration
        self._start_time = time.monotonic()
        self._counts = Counter()
        self._latencies = []

    async def run(self):
        await asyncio.gather(
            *map(self._simulate_user, range(USER_COUNT)),
            *(self._send_stalled_bodies() for _ in range(STALLED_BODY_COUNT)),
            self._send_invalid_tokens(),
            self._send_oversized_bodies(),
            self._rotate_key_with_outage(),
            self._print_reports(),
        )

    @property
    def _is_running(self):
        return time.monotonic() < self._start_time + self._duration

    def _check_condition(self, condition, failure_description):
        if not condition:
            self.failures[failure_description] += 1

    async def _send_request(self, request, http=None, body=None):
        """Return the response's status and JSON-RPC result."""
        headers = {name: value for name, value in request.headers.items() if name not in ("host", "content-length")}
        http = http or self._user_http
        async with http.post(self._server.url, data=body or request.body, headers=headers) as response:
            self._counts["hits"] += is_cache_hit(response.headers.get("cache-status", ""))
            return response.status, (await response.json()).get("result", {})

    async def _simulate_user(self, index):
        subject, is_admin, rng = f"user-{index}", index % 10 == 0, random.Random(index)
        versions, renewal_time = Counter(), 0
        await asyncio.sleep(rng.uniform(0, 2 * MEAN_THINK_TIME))
        while self._is_running:
            if time.time() > renewal_time:
                expiry = time.time() + 0.15 * self._duration
                token = self._issuer.create_token(sub=subject, scope="mcp admin" if is_admin else "mcp", exp=expiry)
                renewal_time = expiry - rng.uniform(0.04, 0.1) * self._duration
            start, sample = time.perf_counter(), rng.random()
            note = str(min(int(rng.expovariate(0.7)), MAX_NOTE_NUMBER))
            if sample < 0.3:
                _, result = await self._send_request(MCPRequest("tools/list", token))
                names = [tool["name"] for tool in result.get("tools", ())]
                self._check_condition(names == (["write", "erase"] if is_admin else ["write"]), "incorrect tool list")
            elif sample < 0.9:
                _, result = await self._send_request(MCPRequest("resources/read", token, uri=f"notes://{note}"))
                text = result.get("contents", [{}])[0].get("text", "")
                self._check_condition(text.startswith(f"{subject} {versions[note]} "), "incorrect or stale note")
            elif sample < 0.9005:
                versions[note] += 1
                request = MCPRequest("tools/call", token, name="write", arguments={"number": note})
                _, result = await self._send_request(request)
                text = result.get("content", [{}])[0].get("text")
                self._check_condition(text == f"{subject} {versions[note]}", "lost write")
            else:
                status, _ = await self._send_request(MCPRequest("tools/call", token, name="erase"))
                self._check_condition(status == (200 if is_admin else 403), "incorrect authorization decision")
            self._latencies.append(time.perf_counter() - start)
            await asyncio.sleep(rng.uniform(0, 2 * MEAN_THINK_TIME))

    async def _send_invalid_tokens(self):
        untrusted_issuer = MockIssuer()
        untrusted_issuer.url = self._issuer.url
        token_factories = [
            secrets.token_urlsafe,
            untrusted_issuer.create_token,
            lambda: self._issuer.create_token(aud="https://other.example.com"),
            lambda: self._issuer.create_token(exp=1),
            lambda: "x" * 20_000,
        ]
        while self._is_running:
            requests = [MCPRequest("tools/list", create_token()) for create_token in token_factories * 4]
            pending = (self._send_request(request, self._invalid_token_http) for request in requests)
            for status, _ in await asyncio.gather(*pending):
                # During the outage, an unknown key id gives 503, because it may belong to a new key.
                self._check_condition(status in (401, 503), "invalid token not rejected")
            self._counts["invalid tokens"] += len(requests)
            await asyncio.sleep(len(requests) / INVALID_TOKENS_PER_SECOND)

    async def _send_oversized_bodies(self):
        async def stream_5_mib():
            for _ in range(80):
                yield b" " * 65536

        while self._is_running:
            request = MCPRequest("tools/list", self._issuer.create_token())
            with contextlib.suppress(aiohttp.ClientConnectionError):  # The server may disconnect during the upload.
                status, _ = await self._send_request(request, body=stream_5_mib())
                self._check_condition(status == 413, "oversized body not rejected")
            self._counts["invalid bodies"] += 1
            await asyncio.sleep(0.5)

    async def _send_stalled_bodies(self):
        while self._is_running:
            request = MCPRequest("tools/list", self._issuer.create_token(), headers={"content-length": "1000000"})
            reader, writer = await asyncio.open_connection("127.0.0.1", self._server.port)
            writer.write(request.encode_head() + b" " * 100_000)
            status_line = await asyncio.wait_for(reader.readline(), 60)
            self._check_condition(b" 408 " in status_line, "stalled body not rejected")
            writer.close()
            self._counts["invalid bodies"] += 1

    async def _rotate_key_with_outage(self):
        """The guard refreshes its keys after 300 seconds, so in a run of 600 a refresh falls inside the outage."""
        old_token = self._issuer.create_token()
        await self._sleep_until(0.15)
        self._issuer.rotate_key()
        await self._sleep_until(0.5)
        self._issuer.is_available = False
        await self._sleep_until(0.75)
        self._issuer.is_available = True
        del self._issuer.keys[0]
        if self._duration < DEFAULT_DURATION:
            return  # The run may end before the next refresh.
        await self._sleep_until(0.95)
        status, _ = await self._send_request(MCPRequest("tools/list", old_token))
        self._check_condition(status == 401, "token signed with a removed key not rejected")

    async def _sleep_until(self, duration_fraction):
        await asyncio.sleep(self._start_time + duration_fraction * self._duration - time.monotonic())

    async def _print_reports(self):
        print("| Second | Valid requests | Hits | p50 | p99 | Invalid tokens | Invalid bodies | Memory | Failures |")
        for number in range(1, REPORT_COUNT + 1):
            await self._sleep_until(number / REPORT_COUNT)
            percentiles = statistics.quantiles(self._latencies or [0], n=100, method="inclusive")
            cells = (
                f"{number * self._duration / REPORT_COUNT:.0f}",
                len(self._latencies),
                self._counts["hits"],
                f"{percentiles[49] * 1000:.0f} ms",
                f"{percentiles[98] * 1000:.0f} ms",
                self._counts["invalid tokens"],
                self._counts["invalid bodies"],
                f"{self._server.read_resident_bytes() / 1e6:.0f} MB",
                self.failures.total(),
            )
            print("|", " | ".join(map(str, cells)), "|", flush=True)
            self._latencies.clear()
            self._counts.clear()


def create_http_client(source_address):
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2, local_addr=(source_address, 0))
    return aiohttp.ClientSession(connector=connector)


async def run_load_test(duration):
    environment = {"MCPGUARD_SECRET": secrets.token_urlsafe(32)}
    async with (
        MockIssuer() as issuer,
        run_app_server(create_app, environment=environment, issuer_url=issuer.url) as server,
        create_http_client("127.0.0.1") as user_http,
        create_http_client("127.0.0.2") as invalid_token_http,
    ):
        load_test = LoadTest(issuer, server, user_http, invalid_token_http, duration)
        await load_test.run()
    return load_test.failures


@click.command()
@click.argument("seconds", type=click.FloatRange(0, min_open=True), default=DEFAULT_DURATION)
def main(seconds):
    """Run the load test for SECONDS (default 600). The exit status is 1 if any response is incorrect."""
    if failures := uvloop.run(run_load_test(seconds)):
        raise click.ClickException(f"Incorrect responses: {dict(failures)}")


if __name__ == "__main__":
    main()
