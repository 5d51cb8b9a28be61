"""The import paths, signatures and attributes that README.md, docs/ and examples/ show.

Each signature lists the documented parameters only. The code may add optional parameters, and may change or remove
undocumented ones. A parameter before `/` may be renamed; one after `*` may move.
"""

import inspect
import pkgutil
from annotationlib import Format
from inspect import Parameter

import httpx2
import pytest
from starlette.applications import Starlette

from mcpguard import Guard, InvalidHandle, Policy, PolicyError, Principal, Verifier
from mcpguard.client import CachingTransport, LoginRequired, OAuthClient, OAuthError, WebLogin
from mcpguard.middleware import Cache
from mcpguard.testing import sandbox
from tests.compatibility import deployment
from tests.compatibility.deployment import ISSUER, REMOTE_RESOURCE, RESOURCE

# A default of ... stands for any default.
SIGNATURES = {
    "mcpguard:Guard": lambda app, policy=None, *, issuer=None, audiences=(), verifiers=(), **policy_keys: None,
    "mcpguard:Guard.reload": lambda self, policy: None,
    "mcpguard:Guard.invalidate": lambda self, method=None, *, uri=None: None,
    "mcpguard:Guard.mount": lambda self, api, path: None,
    "mcpguard:Policy.load": lambda path: None,
    "mcpguard:Policy.replace": lambda self, /, **policy_keys: None,
    "mcpguard:Principal": lambda *, issuer, subject, client=None, scopes=(), claims=None, expiry=None: None,
    "mcpguard:Verifier.verify": lambda self, token: None,
    "mcpguard:current_principal": lambda: None,
    "mcpguard:seal_handle": lambda value, *, kind="handle", ttl=86400: None,
    "mcpguard:open_handle": lambda handle, *, kind="handle": None,
    "mcpguard.middleware:Audit": lambda app: None,
    "mcpguard.middleware:Origin": lambda app, policy: None,
    "mcpguard.middleware:Metadata": lambda app, policy: None,
    "mcpguard.middleware:Authenticate": lambda app, policy: None,
    "mcpguard.middleware:Protocol": lambda app, policy: None,
    "mcpguard.middleware:RateLimit": lambda app, policy: None,
    "mcpguard.middleware:Authorize": lambda app, policy: None,
    "mcpguard.middleware:Bind": lambda app, policy: None,
    "mcpguard.middleware:Confirm": lambda app, policy: None,
    "mcpguard.middleware:Cache": lambda app, *, share_public=False, no_authentication=False: None,
    "mcpguard.proxy:Proxy": lambda url, *, headers=None, claims=(), timeout=300: None,
    "mcpguard.testing:sandbox": lambda guard, api=None, /: None,
    "mcpguard.client:OAuth": (
        lambda server, *, login=None, client=(), client_metadata_url=None, client_name="mcpguard", issuer=None,
        scopes=(), account="", tokens=None, dpop=True, allow_private=False, transport=None: None
    ),
    "mcpguard.client:OAuth.login": lambda self: None,
    "mcpguard.client:OAuth.logout": lambda self: None,
    "mcpguard.client:OAuth.session": lambda self: None,
    "mcpguard.client:OAuthClient": (
        lambda *, issuer, id, secret=None, private_key=None, key_id=None, auth_method=None: None
    ),
    "mcpguard.client:Browser": lambda open=..., *, redirect_uri="http://127.0.0.1/callback", timeout=300: None,
    "mcpguard.client:StoredOnly": lambda: None,
    "mcpguard.client:ClientCredentials": lambda: None,
    "mcpguard.client:JwtBearer": lambda assertion: None,
    "mcpguard.client:IdentityAssertion": lambda provider, id_token: None,
    "mcpguard.client:CachingTransport": lambda transport=None, store=None: None,
    "mcpguard.client:CachingTransport.invalidate": lambda self, url, method=None, *, uri=None: None,
    "mcpguard.client:CachingTransport.refreshing": lambda self: None,
    "mcpguard.client:CachingTransport.bypassing": lambda self: None,
    "mcpguard.client:WebLogin": (
        lambda redirect_uri, *, store, secret=None, clients=(), client_metadata_url=None, client_name="mcpguard",
        dpop=True, allow_private=False, transport=None: None
    ),
    "mcpguard.client:WebLogin.auth": lambda self, server, user, *, scopes=(), issuer=None: None,
    "mcpguard.client:WebLogin.aclose": lambda self: None,
    "mcpguard.client:Callback": (
        lambda app, logins=None, *, redirect_uri=None, clients=None, secret=None, refused=...: None
    ),
    "mcpguard.client:LoginRequired.redirect": lambda self: None,
    "mcpguard.client:LoginRequired.bind": lambda self, response: None,
    "mcpguard.client:LoggedIn": lambda user, server, issuer, scopes: None,
}  # fmt: skip
SANDBOX_SIGNATURES = {
    "token": lambda **claims: None,
    "client": lambda token=None, *, path=None, **options: None,
    "http": lambda token=None: None,
}
COROUTINE_FUNCTIONS = {
    "mcpguard:Guard.reload",
    "mcpguard:Guard.invalidate",
    "mcpguard:Verifier.verify",
    "mcpguard.client:OAuth.login",
    "mcpguard.client:OAuth.logout",
    "mcpguard.client:OAuth.session",
    "mcpguard.client:CachingTransport.invalidate",
    "mcpguard.client:WebLogin.aclose",
}
POLICY_DEFAULTS = {
    "issuers": (),
    "broker": None,
    "scopes": (),
    "implies": {},
    "unmatched": None,
    "rules": (),
    "limits": (),
    "validate_arguments": False,
    "origins": (),
    "public_paths": (),
    "token_paths": (),
    "endpoint": None,
    "metadata_url": None,
    "max_body": 4 * 2**20,
    "token_memory": 32_000_000,
    "store": None,
    "store_password_env": None,
    "bind": None,
    "audit": False,
    "telemetry": False,
}
CACHE_OPTIONS = {
    "max_size": "16MB",
    "max_ttl": "1h",
    "vary": ["x-tenant"],
    "hints": {"tools/list": {"ttl": "5m", "scope": "public"}},
}

_POSITIONAL_KINDS = Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD
_KEYWORD_KINDS = Parameter.KEYWORD_ONLY, Parameter.POSITIONAL_OR_KEYWORD
_VARIADIC_KINDS = Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD


def find_incompatibilities(expected_function, actual_function):
    """Return a message for each way in which a valid call of `expected_function` breaks with `actual_function`."""
    unmatched = dict(inspect.signature(actual_function, annotation_format=Format.STRING).parameters)
    positional = [parameter for parameter in unmatched.values() if parameter.kind in _POSITIONAL_KINDS]
    problems = []
    for index, expected in enumerate(inspect.signature(expected_function).parameters.values()):
        if expected.kind is Parameter.VAR_KEYWORD:
            if not any(parameter.kind is Parameter.VAR_KEYWORD for parameter in unmatched.values()):
                problems.append(f"**{expected.name} is missing")
            continue
        if expected.kind in _POSITIONAL_KINDS:
            actual = positional[index] if index < len(positional) else None
        else:
            actual = unmatched.get(expected.name)
        if actual is None:
            problems.append(f"{expected.name} is missing")
            continue
        del unmatched[actual.name]
        if expected.kind in _KEYWORD_KINDS and (actual.name != expected.name or actual.kind not in _KEYWORD_KINDS):
            problems.append(f"{expected.name} became {actual.name} ({actual.kind.description})")
        elif expected.default is not Parameter.empty and (
            actual.default is Parameter.empty or expected.default not in (..., actual.default)
        ):
            problems.append(f"{expected.name} lost its default {expected.default!r}")
    return problems + [
        f"{parameter.name} is new and required"
        for parameter in unmatched.values()
        if parameter.default is Parameter.empty and parameter.kind not in _VARIADIC_KINDS
    ]


@pytest.mark.parametrize(
    ("function", "is_compatible"),
    [
        (lambda a, b=1, *, c=2: None, True),
        (lambda a=0, b=1, c=2, *, added=None: None, True),
        (lambda renamed, b=1, *, c=2: None, False),
        (lambda a, inserted=None, b=1, *, c=2: None, False),
        (lambda a, /, b=1, *, c=2: None, False),
        (lambda a, *, b=1, c=2: None, False),
        (lambda a, b=1, *, c=3: None, False),
        (lambda a, b=1, *, c: None, False),
        (lambda a, b=1: None, False),
        (lambda a, b=1, *, c=2, added: None, False),
    ],
)
def test_find_incompatibilities_with_changed_signature_reports_breaking_changes_only(function, is_compatible):
    assert (find_incompatibilities(lambda a, b=1, *, c=2: None, function) == []) == is_compatible


@pytest.mark.parametrize("name", SIGNATURES)
def test_public_callable_at_documented_path_accepts_documented_calls(name):
    function = pkgutil.resolve_name(name)
    assert find_incompatibilities(SIGNATURES[name], function) == []
    assert inspect.iscoroutinefunction(function) == (name in COROUTINE_FUNCTIONS)


async def test_sandbox_methods_with_documented_calls_are_compatible():
    async with sandbox(Guard(Starlette(), resource=RESOURCE, issuer=ISSUER)) as box:
        for name, expected in SANDBOX_SIGNATURES.items():
            assert find_incompatibilities(expected, getattr(box, name)) == [], name


@pytest.mark.parametrize(
    ("subclass", "base"),
    [(PolicyError, ValueError), (InvalidHandle, ValueError), (OAuthError, Exception), (LoginRequired, OAuthError)],
)
def test_exception_class_after_upgrade_keeps_base_class(subclass, base):
    assert issubclass(subclass, base)


def test_policy_with_resource_only_has_documented_defaults():
    policy = Policy(resource=RESOURCE)
    assert {key: getattr(policy, key) for key in POLICY_DEFAULTS} == POLICY_DEFAULTS


def test_guard_with_policy_keys_exposes_policy():
    guard = Guard(Starlette(), resource=RESOURCE, issuer=ISSUER, cache=CACHE_OPTIONS)
    assert isinstance(guard.policy, Policy)
    assert (guard.policy.resource, guard.policy.cache.max_size) == (RESOURCE, 16_000_000)
    assert guard.policy.replace(scopes=["mcp"]).scopes == ("mcp",)


def test_principal_with_all_fields_exposes_attributes():
    fields = {"issuer": ISSUER, "subject": "alice", "client": "agent", "scopes": {"mcp"}, "claims": {"a": 1}}
    principal = Principal(**fields, expiry=1.5)
    assert {name: getattr(principal, name) for name in fields} == fields
    assert principal.expiry == 1.5


def test_verifier_protocol_after_upgrade_declares_prefix():
    assert "prefix" in {*dir(Verifier), *inspect.get_annotations(Verifier, format=Format.STRING)}


def test_oauth_client_with_fields_exposes_attributes():
    fields = {"issuer": ISSUER, "id": "a", "secret": "b", "private_key": None, "key_id": "c", "auth_method": "none"}
    client = OAuthClient(**fields)
    assert {name: getattr(client, name) for name in fields} == fields


async def test_cache_middleware_with_documented_options_serves_hit():
    app = Cache(deployment.create_mcp_app(), no_authentication=True, **CACHE_OPTIONS)
    async with deployment.create_http_client(app, RESOURCE) as http:
        responses = [await deployment.send_request(http, "tools/list", token="token") for _ in range(2)]
    assert responses[1].headers["cache-status"].startswith("mcpguard; hit")


async def test_caching_transport_with_documented_options_counts_requests():
    transport = httpx2.ASGITransport(deployment.create_mcp_app(ttl_ms=60_000))
    cache = CachingTransport(transport, share_public=True, stale_on_error="5m", partition="a", **CACHE_OPTIONS)
    async with httpx2.AsyncClient(transport=cache, base_url=RESOURCE) as http:
        for _ in range(3):
            await deployment.send_request(http, "tools/list", token="token")
    assert (cache.stats.hits, cache.stats.misses, cache.stats.stale) == (2, 1, 0)


async def test_login_required_from_web_login_has_url_and_reason():
    options = {"secret": deployment.SECRET, "allow_private": True, "transport": deployment.MockNetwork().transport}
    logins = WebLogin(deployment.WEB_REDIRECT_URI, store=None, **options)
    with pytest.raises(LoginRequired) as raised:
        await logins.auth(REMOTE_RESOURCE, "alice").login()
    assert raised.value.reason == "login_required"
    assert raised.value.url.startswith(f"{ISSUER}/authorize?")
    assert raised.value.redirect().headers["location"] == raised.value.url


async def test_oauth_error_from_issuer_has_reason_and_error():
    network = deployment.MockNetwork()
    network.token_error = "invalid_scope"
    with pytest.raises(OAuthError) as raised:
        await deployment.create_service_oauth(network, ":memory:").login()
    assert (raised.value.reason, raised.value.error) == ("issuer_refused", "invalid_scope")
