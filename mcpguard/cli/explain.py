"""The `mcpguard explain` command: evaluate a policy for one request, and print each step."""

import asyncio
import copy
import itertools
import json
import sys
from collections.abc import Iterable
from typing import Any

import click
import msgspec

from ..authorization import RuleSet
from ..authorization.dispatch import DispatcherSet
from ..authorization.requirements import Requirements, RuleMatch
from ..authorization.role_denials import convert_role_denial
from ..authorization.visibility import Visibility
from ..middleware.challenges import get_advertised_scopes
from ..oauth.http import create_http_client
from ..oauth.principal import Principal
from ..policy import Policy, PolicyError
from ..policy.selectors import Selector
from ..ratelimit.limit_set import RateLimitSet
from ..resources import GuardResources
from ..stack import create_services
from ..tokens import TokenVerifier
from ..tokens.jwks import KeySetCache
from ..tokens.validator import ClaimsValidator
from ..wire.constants import INVOCATION_METHODS, NAME_PARAMS, NOTIFICATION_PREFIX, TARGET_TYPE_BY_METHOD
from ..wire.errors import InsufficientScope, InvalidToken, Reason, RequestError, ToolError, Unauthenticated
from ..wire.requests import JSONRPCRequest, parse_request, validate_params
from ..wire.tools import build_tool_variable

MAX_STDIN_SIZE = 2**20


def _parse_json_object(context: click.Context, option: click.Parameter, text: str | None) -> dict[str, Any] | None:
    if text is None:
        return None
    try:
        value = msgspec.json.decode(text)
    except (ValueError, RecursionError) as error:
        raise click.BadParameter(f"the value is not JSON: {error}") from None
    if type(value) is not dict:
        raise click.BadParameter(f"must be a JSON object, got {type(value).__name__}")
    return value


@click.command()
@click.argument("path", metavar="POLICY")
@click.option("--tool", metavar="NAME", help="Call this tool.")
@click.option("--prompt", metavar="NAME", help="Get this prompt.")
@click.option("--resource", metavar="URI", help="Read this resource.")
@click.option("--method", metavar="METHOD", help="Send any other request, with --params.")
@click.option(
    "--args", "arguments", metavar="JSON", callback=_parse_json_object, help="The tool's or prompt's arguments."
)
@click.option("--annotations", metavar="JSON", callback=_parse_json_object, help="The tool's annotations.")
@click.option("--params", metavar="JSON", callback=_parse_json_object, help="The request's parameters.")
@click.option("--claims", metavar="JSON", callback=_parse_json_object, help="Treat these claims as verified.")
@click.option("--anonymous", is_flag=True, help="Send the request without a token.")
def explain(
    path: str,
    tool: str | None,
    prompt: str | None,
    resource: str | None,
    method: str | None,
    arguments: dict[str, Any] | None,
    annotations: dict[str, Any] | None,
    params: dict[str, Any] | None,
    claims: dict[str, Any] | None,
    anonymous: bool,
) -> None:
    """Show how POLICY evaluates one request: each check, the matching rules and the outcome.

    The token is read from standard input, unless --claims or --anonymous is passed.
    The exit status is 0 if the request is allowed, 1 if it is rejected, and 2 for invalid options or an invalid policy.
    """
    if [tool, prompt, resource, method].count(None) != 3:
        raise click.UsageError("Pass exactly one of --tool, --prompt, --resource and --method.")
    if anonymous and claims is not None:
        raise click.UsageError("Pass --claims or --anonymous, not both.")
    if arguments is not None and tool is None and prompt is None:
        raise click.UsageError("Only --tool and --prompt accept --args.")
    params = dict(params or {})
    if arguments is not None:
        params["arguments"] = arguments
    for invocation_method, name in zip(INVOCATION_METHODS.values(), (tool, prompt, resource), strict=True):
        if name is not None:
            method = invocation_method
            params[NAME_PARAMS[method]] = name
    try:
        policy = Policy.load(path)
        principal = None
        if claims is not None:
            principal = _build_unverified_principal(policy, claims)
        elif not anonymous:
            principal = asyncio.run(_verify_token(policy, _read_token()))
        _explain_authentication(policy, principal)
        request = _build_request(method or "", params)
        _print_line("request", f"{request.method} {request.name or ''}")
        _explain_rate_limits(policy, request)
        asyncio.run(_explain_authorization(policy, principal, request, annotations))
    except PolicyError as error:
        raise click.BadParameter(str(error), param_hint="POLICY") from None
    except RequestError as error:
        status = "a tool error" if isinstance(error, ToolError) else error.status
        _print_line("outcome", f"rejected with {status}. {error}")
        if isinstance(error, InsufficientScope | Unauthenticated):
            _print_line("challenge", f"scopes: {_format_scopes(get_advertised_scopes(policy, error.required_scopes))}")
        raise SystemExit(1) from None
    _print_line("outcome", "allowed")


def _build_request(method: str, params: dict[str, Any]) -> JSONRPCRequest:
    message: dict[str, Any] = {"jsonrpc": "2.0", "method": method, "params": params}
    if not method.startswith(NOTIFICATION_PREFIX):
        message["id"] = 1
    request = parse_request(json.dumps(message).encode())
    # Validate it as a legacy request, so that the user need not pass the `_meta` keys of the stateless protocol.
    validate_params(copy.replace(request, is_stateless=False))
    return request


def _build_unverified_principal(policy: Policy, claims: dict[str, Any]) -> Principal:
    """Return the principal for `claims`. `iss` defaults to the first trusted issuer."""
    validators = {issuer.url: ClaimsValidator(issuer, policy) for issuer in policy.get_trusted_issuers()}
    claims = {"iss": next(iter(validators), None), **claims}
    if not isinstance(claims["iss"], str) or claims["iss"] not in validators:
        message = "The policy does not trust the issuer in `iss`."
        raise InvalidToken(Reason.UNKNOWN_ISSUER, message, log_fields={"expected": list(validators)})
    _print_line("token", "not verified: the claims come from --claims")
    return validators[claims["iss"]].build_unverified_principal(claims)


def _read_token() -> bytes:
    token = b"" if sys.stdin.isatty() else sys.stdin.buffer.read(MAX_STDIN_SIZE).strip().removeprefix(b"Bearer ")
    if not token:
        raise click.UsageError("Pipe a token to standard input, or pass --claims or --anonymous.")
    return token


async def _verify_token(policy: Policy, token: bytes) -> Principal:
    if policy.broker:
        token_verifier = create_services(policy, GuardResources(policy)).token_verifier
    else:
        # Only a broker needs MCPGUARD_SECRET and the store's password to verify a token.
        token_verifier = TokenVerifier(policy, KeySetCache(create_http_client), create_http_client)
    verified_token = await token_verifier.verify_token(token)
    dpop_note = "; it also requires a DPoP proof" if verified_token.bound_key else ""
    _print_line("token", f"verified: issuer, audience, lifetime{dpop_note}")
    return verified_token.principal


def _explain_authentication(policy: Policy, principal: Principal | None) -> None:
    """Print the principal and its scopes. Raise the `RequestError` that `Authenticate` would raise, if any."""
    if principal is None:
        _print_line("principal", "anonymous")
        if not any(rule.anonymous for rule in policy.rules):
            raise Unauthenticated(Reason.MISSING_TOKEN, "No rule is anonymous, so every request needs a token.")
        return
    client = "no client" if principal.client is None else f"client {principal.client!r}"
    _print_line("principal", f"subject {principal.subject!r}, {client}, issuer {principal.issuer}")
    _print_line("scopes", f"has {_format_scopes(principal.scopes)}; every token needs {_format_scopes(policy.scopes)}")
    if not principal.scopes.issuperset(policy.scopes):
        raise InsufficientScope(policy.scopes, principal.scopes)


def _explain_rate_limits(policy: Policy, request: JSONRPCRequest) -> None:
    limit_set = RateLimitSet(policy.limits)
    requests = request, *DispatcherSet(policy.dispatchers).iter_dispatched_requests(request)
    for limit in {limit.identity: limit for call in requests for limit in limit_set.find_limits(call)}.values():
        selection = _format_selector(limit) or "every request"
        description = f"{selection}: {limit.rate_item}, per {limit.per}{_format_dry_run(limit)}"
        _print_line(f"limit #{limit_set.get_limit_number(limit)}", description)


async def _explain_authorization(
    policy: Policy, principal: Principal | None, request: JSONRPCRequest, annotations: dict[str, Any] | None
) -> None:
    """Print the result of each matching rule and role. Raise the `RequestError` that `Authorize` would raise."""
    rule_set = RuleSet(policy)
    checks = await rule_set.get_checks(request)
    tools = {call.name: msgspec.json.encode(build_tool_variable(call.name, annotations)) for call, _ in checks if call}
    if annotations is None and any(requirements.reads_tool for _, requirements in checks):
        _print_line("tool", "evaluated with the default annotations; pass the tool's own as --annotations")
    for checked_request, requirements in checks:
        if checked_request is not None and checked_request is not request:
            _print_line("dispatch", f"{checked_request.method} {checked_request.name!r}")
        call = checked_request or request
        _explain_requirements(rule_set, requirements, principal, call, tools[call.name])
    error = await rule_set.find_error_before_tool_lookup(checks, principal)
    if error := error or await rule_set.find_error(checks, principal, tools):
        raise convert_role_denial(error, policy, request)
    for checked_request, requirements in checks:
        is_tool_call = checked_request is not None and checked_request.method == "tools/call"
        if is_tool_call and (policy.validate_arguments or requirements.argument_conditions):
            _print_line("arguments", "must also match the tool's schema, which only the running app can provide")
        for prompt in requirements.confirmations:
            _print_line("confirm", f"the user must first confirm {prompt!r}")


def _explain_requirements(
    rule_set: RuleSet,
    requirements: Requirements,
    principal: Principal | None,
    request: JSONRPCRequest,
    tool_json: bytes,
) -> None:
    for match in requirements.matches:
        _print_line(f"rule #{match.number}", _format_rule_result(match, principal, request, tool_json))
    if not requirements.matches:
        _print_line("rules", "no rule matches")
    for role_match in itertools.chain.from_iterable(requirements.role_alternatives):
        role = role_match.role
        is_held = principal is not None and role_match.is_held(principal, frozenset(), tool_json)
        settings = _format_selector(role) + (f", when = {role.when!r}" if role.when else "")
        _print_line("role", f"{role.name!r} {'held' if is_held else 'NOT HELD'}: {settings}")
    if not requirements.is_granted:
        _print_line("unmatched", 'no rule or role grants this exact name, and unmatched = "deny"')
    if target_type := TARGET_TYPE_BY_METHOD.get(request.method):
        is_listed = Visibility(rule_set, principal).is_listed(target_type, request.name or "", tool_json)
        _print_line("listed", "yes" if is_listed else "no")


def _format_rule_result(
    match: RuleMatch, principal: Principal | None, request: JSONRPCRequest, tool_json: bytes
) -> str:
    rule = match.rule
    settings = [
        f"{key} = {_format_value(value)}"
        for key, value in rule.get_explicit_fields().items()
        if key not in Selector.get_field_types()
    ]
    error = Requirements.from_match(match).find_error(principal, request, tool_json=tool_json)
    if error is None:
        result = "met"
    elif failure_reason := error.log_fields.get("failure_reason"):
        result = f"NOT MET ({error.reason}: it {failure_reason})"
    else:
        result = f"NOT MET ({error.reason})"
    return f"{result}{_format_dry_run(rule)}: {', '.join([_format_selector(rule), *settings])}"


def _format_selector(selector: Selector) -> str:
    return ", ".join(
        f"{target_type} = {_format_value(selector.get_patterns(target_type))}"
        for target_type in selector.get_selected_types()
    )


def _format_dry_run(selector: Selector) -> str:
    return "" if selector.enforce else ", dry run"


def _format_value(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, bool | tuple | str) else repr(value)


def _format_scopes(scopes: Iterable[str]) -> str:
    return " ".join(sorted(scopes)) or "none"


def _print_line(label: str, text: str) -> None:
    # Claims are untrusted, and must not send control sequences to the terminal.
    click.echo(f"{label:<11}{text if text.isprintable() else ascii(text)}".rstrip())
