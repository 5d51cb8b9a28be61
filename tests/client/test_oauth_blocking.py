"""`OAuth` with a synchronous client."""

import asyncio
import signal
import subprocess
import sys
import threading

import httpx2
import pytest

from mcpguard.client import CachingTransport, JwtBearer, OAuth, WebLogin
from tests.support.logins import build_tool_call
from tests.support.mock_oauth import SERVER

# Logs in, then sends a request that needs a refresh: in a forked child, or with SIGINT before the issuer responds.
PROGRAM = """
import asyncio, os, signal, sys, threading, httpx2
from mcpguard.client import OAuth
from tests.support.mock_oauth import MACHINE_AUTH_OPTIONS, SERVER, MockOAuthEnvironment

environment, scenario = MockOAuthEnvironment(), sys.argv[1]
tokens = {"access_token": "a", "refresh_token": "first", "expires_in": 1e-9}
environment.token = lambda: httpx2.Response(200, json=tokens)

async def issuer(request):
    if b"refresh_token=first" not in request.content:
        return environment.handle_request(request)
    if scenario == "interrupt":
        os.kill(os.getpid(), signal.SIGINT)
        while not any(task.cancelling() for task in asyncio.all_tasks()):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)  # Wakes a blocked main thread.
            await asyncio.sleep(0.01)
    return httpx2.Response(200, json={"access_token": "b", "refresh_token": "second"})

auth = OAuth(SERVER, transport=httpx2.MockTransport(issuer), allow_private=True, **MACHINE_AUTH_OPTIONS)
http = httpx2.Client(auth=auth, transport=environment.transport)
http.post(SERVER)
if scenario == "fork" and os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
signal.signal(signal.SIGUSR1, lambda *_: None)
signal.alarm(60)
http.post(SERVER)
"""


def post_tool_call(auth, url, name="whoami", **options):
    with httpx2.Client(auth=auth, **options) as http:
        return http.post(url, **build_tool_call(name)).status_code


async def test_sync_client_with_pooled_transport_logs_in_and_steps_up(start_guarded_server, oidc, new_auth):
    url = await start_guarded_server(oidc.url)
    auth = new_auth(url, transport=httpx2.AsyncHTTPTransport())
    assert [await asyncio.to_thread(post_tool_call, auth, url, name) for name in ("whoami", "write")] == [200, 200]


@pytest.mark.parametrize(("scenario", "status"), [("fork", 0), ("interrupt", -signal.SIGINT)])
def test_sync_refresh_after_fork_or_interrupt_completes(token_directory, scenario, status):
    process = subprocess.run([sys.executable, "-c", PROGRAM, scenario], capture_output=True, text=True)
    assert process.returncode == status, process.stderr
    assert '"second"' in next(token_directory.glob("session-*.json")).read_text()


def test_sync_assertion_callback_can_use_sync_client(mock_oauth, create_machine_auth):
    def get_assertion():
        return str(post_tool_call(create_machine_auth(), SERVER, transport=mock_oauth.transport))

    assert (
        post_tool_call(create_machine_auth(login=JwtBearer(get_assertion)), SERVER, transport=mock_oauth.transport)
        == 200
    )
    assert mock_oauth.get_forms()[-1]["assertion"] == "200"


def test_async_assertion_callback_can_use_sync_client(mock_oauth, create_machine_auth):
    async def get_assertion():
        return str(post_tool_call(create_machine_auth(), SERVER, transport=mock_oauth.transport))

    assert (
        post_tool_call(create_machine_auth(login=JwtBearer(get_assertion)), SERVER, transport=mock_oauth.transport)
        == 200
    )
    assert mock_oauth.get_forms()[-1]["assertion"] == "200"


def test_sync_login_is_cancelled_by_signal_handler_error(mock_oauth, create_machine_auth):
    cancellations = []

    def raise_timeout(*_):
        signal.signal(signal.SIGUSR1, lambda *_: None)
        raise TimeoutError

    async def get_assertion():
        try:
            while True:  # A signal that arrives just before the main thread blocks does not wake it.
                await asyncio.sleep(0.01)
                signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        finally:
            cancellations.append(True)

    previous_handler = signal.signal(signal.SIGUSR1, raise_timeout)
    try:
        with pytest.raises(TimeoutError):
            post_tool_call(create_machine_auth(login=JwtBearer(get_assertion)), SERVER, transport=mock_oauth.transport)
    finally:
        signal.signal(signal.SIGUSR1, previous_handler)
    assert cancellations


def test_sync_callback_system_exit_propagates_and_loop_survives(mock_oauth, create_machine_auth):
    async def exit_process():
        sys.exit(3)

    with pytest.raises(SystemExit):
        post_tool_call(create_machine_auth(login=JwtBearer(exit_process)), SERVER, transport=mock_oauth.transport)
    assert post_tool_call(create_machine_auth(), SERVER, transport=mock_oauth.transport) == 200


@pytest.mark.parametrize(
    "create",
    [
        CachingTransport,
        lambda transport: OAuth(SERVER, transport=transport),
        lambda transport: WebLogin(SERVER, store=None, secret="s" * 32, transport=transport).auth(SERVER, "alice"),
    ],
)
def test_transport_option_sync_transport_raises(create):
    with pytest.raises(TypeError, match="AsyncHTTPTransport"):
        create(httpx2.BaseTransport())


@pytest.mark.parametrize("operation", [httpx2.Client.__enter__, httpx2.Client.close, lambda http: http.post(SERVER)])
def test_caching_transport_with_sync_client_raises(operation):
    with pytest.raises(TypeError, match=r"httpx2\.AsyncClient"):
        operation(httpx2.Client(transport=CachingTransport()))
