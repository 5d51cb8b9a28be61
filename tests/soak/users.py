"""Simulated users. Each checks every response, and records what is incorrect in the `Report`."""

import asyncio
import itertools
import time

from tests.broker.fakes import Client
from tests.soak.deployment import encode_request, post_request

INVALIDATION_DELAY = 0.1
"""The documented time, in seconds, within which an invalidation reaches every replica."""
MEAN_THINK_TIME = 0.1


class User:
    """Logs in through the broker, and then reads, edits, confirms, refreshes and logs in again at random."""

    def __init__(self, name, browser, resource, report, rng):
        self._name, self._report, self._rng = name, report, rng
        self._client = Client(browser, resource)
        self._tokens = None
        self._uri = f"notes://{name}"
        self._min_revision = 0
        self._markers = (f"{name} {index}" for index in itertools.count())
        self._last_acceptance = None

    async def start(self):
        await self._client.register()
        await self._log_in()
        assert self._tokens

    async def run_until(self, stop_event):
        weights = {
            self._read_note: 70,
            self._edit_note: 8,
            self._confirm_deletion: 6,
            self._replay_confirmation: 3,
            self.refresh_tokens: 11,
            self._log_in: 1,
            self._redeem_code_twice: 1,
        }
        while not stop_event.is_set():
            [action] = self._rng.choices(list(weights), list(weights.values()))
            await action()
            await asyncio.sleep(self._rng.uniform(0, 2 * MEAN_THINK_TIME))

    async def refresh_tokens(self):
        """Return False if the broker is temporarily unavailable."""
        response = await self._client.refresh(self._tokens)
        self._report.counts[f"refreshes with status {response.status_code}"] += 1
        if response.status_code == 200:
            self._tokens = response.json()
        elif not self._report.check_condition(response.status_code == 503, f"login lost: {response.text}"):
            await self._replace_lost_login()
        return response.status_code != 503

    async def _replace_lost_login(self):
        while not await self._log_in():  # noqa: ASYNC110
            await asyncio.sleep(0.5)

    async def _request_code(self):
        params = await self._client.authorize(login_hint=self._name)
        is_expected = "code" in params or params["error"] == "temporarily_unavailable"
        self._report.check_condition(is_expected, f"authorization failed: {params.get('error')}")
        return params.get("code")

    async def _log_in(self):
        """Replace the tokens and return True, unless a fault interrupts the login."""
        if (code := await self._request_code()) is None:
            return False
        response = await self._client.redeem_code(code)
        self._report.counts[f"logins with status {response.status_code}"] += 1
        if response.status_code == 200:
            self._tokens = response.json()
        return response.status_code == 200

    async def _redeem_code_twice(self):
        if code := await self._request_code():
            responses = await asyncio.gather(self._client.redeem_code(code), self._client.redeem_code(code))
            self._report.check_condition(sum(response.is_success for response in responses) <= 1, "code accepted twice")
            self._report.counts["codes sent twice"] += 1

    async def _send_request(self, method, **params):
        client, request = self._client, encode_request(method, **params)
        while True:
            response = await post_request(client.browser, client.resource, self._tokens["access_token"], request)
            if self._report.check_condition(response.status != 401, "login lost: access token rejected"):
                return response
            await self._replace_lost_login()

    async def _send_timed_request(self, method, **params):
        """Return the response to a request that must succeed during every fault, or None if it has failed."""
        phase, start = self._report.phase, time.perf_counter()
        response = await self._send_request(method, **params)
        self._report.latencies[phase].append(time.perf_counter() - start)
        is_success = response.status == 200 and "result" in response.messages[-1]
        return response if self._report.check_condition(is_success, f"{method}: status {response.status}") else None

    async def _read_note(self):
        if response := await self._send_timed_request("resources/read", uri=self._uri):
            subject, revision = response.result["contents"][0]["text"].split()
            self._report.check_condition(subject == self._name, "result of another user")
            self._report.check_condition(int(revision) >= self._min_revision, "stale result")
            self._report.counts["reads"] += 1
            self._report.counts["cache hits"] += "; hit" in response.headers.get("cache-status", "")

    async def _edit_note(self):
        if response := await self._send_timed_request("tools/call", name="edit", arguments={"uri": self._uri}):
            self._min_revision = response.result["revision"]
            self._report.counts["edits"] += 1
            await asyncio.sleep(INVALIDATION_DELAY)
            await self._read_note()

    async def _confirm_deletion(self):
        """Send one acceptance twice concurrently. The upstream counts how often each marker arrives."""
        call = {"name": "delete", "arguments": {"marker": next(self._markers)}}
        prompt = await self._send_request("tools/call", **call)
        self._report.check_condition(prompt.status in (200, 503), f"prompt: status {prompt.status}")
        if prompt.status == 200:
            responses = {key: {"action": "accept"} for key in prompt.result["inputRequests"]}
            self._last_acceptance = call | {"requestState": prompt.result["requestState"], "inputResponses": responses}
            await asyncio.gather(self._replay_confirmation(), self._replay_confirmation())

    async def _replay_confirmation(self):
        if self._last_acceptance:
            await self._send_request("tools/call", **self._last_acceptance)
            self._report.counts["acceptances sent"] += 1
