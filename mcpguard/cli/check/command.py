"""The options of `mcpguard check`, and its checks of policy files."""

import asyncio
import itertools
from collections import defaultdict
from collections.abc import Awaitable, Iterator, Mapping

import click

from ...oauth.http import create_http_client
from ...oauth.urls import canonicalize_resource
from ...policy import Issuer, Policy, PolicyError
from ...policy.broker import DEVELOPMENT, GITHUB
from ...policy.issuers import expand_issuers
from ...resources import GuardResources
from ...stack import create_services
from ...tokens.validator import ClaimsValidator
from ..inventory import CommandWithServer, ServerTarget, fetch_inventory
from ..mcp_client import MCPClientError
from ..report import DiagnosticReport, json_option, print_report_and_exit, strict_option
from .issuers import check_authorization_server, check_broker_upstream, check_issuer
from .rules import check_against_inventory, check_rule_overlaps
from .store import check_store

MAX_CONCURRENT_CHECKS = 8


class _PlaceholderVerifier:
    """Replaces the custom verifiers that are passed to `Guard` in code, which `check` cannot load."""

    prefix = ""

    async def verify(self, token: str) -> None:
        return None


@click.command(cls=CommandWithServer)
@click.argument("paths", metavar="POLICY...", nargs=-1, required=True)
@click.option("--offline", is_flag=True, help="Do not contact the issuers or read secrets.")
@click.option(
    "--own-verifiers", "has_verifiers", is_flag=True, help="The guard has custom verifiers, so it needs no issuer."
)
@json_option
@strict_option
def check(
    paths: tuple[str, ...],
    offline: bool,
    has_verifiers: bool,
    server: ServerTarget | None,
    as_json: bool,
    strict: bool,
) -> None:
    """Validate policies, and contact their issuers.

    With several policies, also report servers that would accept each other's tokens. With --upstream, or the command
    of a stdio server after --, also compare the rules with what that server lists. The exit status is 1 if there is
    an error.
    """
    reports = {path: DiagnosticReport(path) for path in paths}
    policies = {}
    for path, report in reports.items():
        if policy := _check_policy_file(path, report, has_verifiers):
            policies[path] = policy
            if not offline:
                _check_environment(policy, report)
                asyncio.run(check_store(policy, report))
    if policies and server:
        _check_upstream(policies, reports, server)
    issuer_reports = [] if offline else asyncio.run(_check_issuers(list(policies.values())))
    all_reports = [*reports.values(), *issuer_reports, _check_token_isolation(policies)]
    print_report_and_exit(all_reports, as_json=as_json, strict=strict)


def _check_policy_file(path: str, report: DiagnosticReport, has_verifiers: bool) -> Policy | None:
    """Return the policy at `path`, or None if it is invalid."""
    try:
        policy = Policy.load(path)
    except PolicyError as error:
        report.add_finding("error", "invalid_policy", str(error).removeprefix(f"{path}: "))
        return None
    counts = f"issuers: {len(expand_issuers(policy.issuers))}, rules: {len(policy.rules)}, limits: {len(policy.limits)}"
    report.add_ok("policy", f"The policy for {policy.resource} is valid ({counts}).")
    if not (policy.issuers or policy.broker or has_verifiers):
        message = "The policy has no issuer, so a guard starts only if it has custom verifiers."
        fix = "Add [[issuers]] or [broker]. If the guard has custom verifiers, pass --own-verifiers."
        report.add_warning("no_issuer", message, fix)
    _check_policy_settings(policy, report)
    check_rule_overlaps(policy, report)
    return policy


def _check_policy_settings(policy: Policy, report: DiagnosticReport) -> None:
    """Report settings that are valid but may be unintended."""
    for section, entries in ("rules", policy.rules), ("limits", policy.limits):
        for number, entry in enumerate(entries, 1):
            if not entry.enforce:
                message = f"{section} #{number} is a dry run: it only logs."
                report.add_note("trial", message, "To enforce it, remove `enforce = false`.")
    prefix = policy.resource.removesuffix("/") + "/"
    if any(issuer.provider == "entra" and issuer.scope_prefix != prefix for issuer in policy.issuers):
        message = "Clients send the resource's URL as `resource`, and Entra rejects scopes with another prefix."
        fix = f'Make the resource\'s URL an Application ID URI of the API, and set scope_prefix = "{prefix}".'
        report.add_warning("entra_scope_prefix", message, fix)
    scope_formats = {tuple(issuer.get_scopes_to_request(["scope"])) for issuer in expand_issuers(policy.issuers)}
    if len(scope_formats) > 1:
        message = "The issuers use different scope formats, and only the first issuer's format is advertised."
        report.add_note("scope_spellings", message, "List the issuer at which users log in first.")
    if policy.store in (None, "memory") and any(issuer.dpop != "accepted" for issuer in policy.issuers):
        message = f"Each {'process' if policy.store else 'machine'} has its own DPoP replay cache."
        report.add_note("dpop_without_store", message, "If there are several, set `store` to a Redis URL.")


def _check_upstream(
    policies: Mapping[str, Policy], reports: Mapping[str, DiagnosticReport], server: ServerTarget
) -> None:
    try:
        inventory = asyncio.run(fetch_inventory(server))
    except MCPClientError as error:
        fix = "Pass the URL or the command of the server itself, without a guard in front of it."
        if error.status == 401:
            fix = "Use a token that the server itself accepts, and a URL without a guard in front of it."
        reports[next(iter(policies))].add_error("no_upstream", str(error), fix)
        return
    for path, policy in policies.items():
        check_against_inventory(policy, inventory, reports[path])


def _check_environment(policy: Policy, report: DiagnosticReport) -> None:
    try:
        create_services(policy, GuardResources(policy), [] if policy.issuers else [_PlaceholderVerifier()])
    except PolicyError as error:
        fix = "Set the named variable, or pass --offline to check only the file."
        report.add_error("environment", f"A guard would not start in this environment: {error}", fix)


async def _check_issuers(policies: list[Policy]) -> list[DiagnosticReport]:
    """Check each distinct issuer, advertised authorization server and broker upstream of `policies`."""
    semaphore = asyncio.Semaphore(MAX_CONCURRENT_CHECKS)

    async def run_check(pending_check: Awaitable[DiagnosticReport]) -> DiagnosticReport:
        async with semaphore:
            return await pending_check

    issuers = {repr(issuer): issuer for policy in policies for issuer in expand_issuers(policy.issuers)}
    advertised_urls = dict.fromkeys(issuer.advertise for issuer in issuers.values() if issuer.advertise)
    upstreams = dict.fromkeys(policy.broker.upstream for policy in policies if policy.broker)
    async with await create_http_client() as http_client, asyncio.TaskGroup() as task_group:
        checks = [check_issuer(http_client, issuer) for issuer in issuers.values()]
        checks += [check_authorization_server(http_client, url, "warning") for url in advertised_urls]
        checks += [check_broker_upstream(http_client, url) for url in upstreams if url not in (DEVELOPMENT, GITHUB)]
        tasks = [task_group.create_task(run_check(pending_check)) for pending_check in checks]
    return [task.result() for task in tasks]


def _check_token_isolation(policies: Mapping[str, Policy]) -> DiagnosticReport:
    report = DiagnosticReport("Between the policies")
    for (first_path, second_path), description in _find_shared_tokens(policies).items():
        message = f"{first_path} and {second_path} would accept each other's tokens: {description}."
        resources = {canonicalize_resource(policies[path].resource) for path in (first_path, second_path)}
        if len(resources) == 1:
            report.add_warning("same_resource", message, "Unless they are one server, give each its own `resource`.")
        else:
            fix = "Register each server with the issuer as a separate API, with its own audience or clients."
            report.add_error("shared_tokens", message, fix)
    if len(policies) > 1 and not report.findings:
        report.add_ok("separate", "No server would accept a token that was issued for another.")
    return report


def _find_shared_tokens(policies: Mapping[str, Policy]) -> dict[tuple[str, str], str]:
    """Map each pair of policy paths to a description of tokens that both would accept, if there are any."""
    issuers_by_description = defaultdict[str, dict[str, Issuer]](dict)
    for path, policy in policies.items():
        for issuer in policy.get_trusted_issuers():
            for description in _describe_accepted_tokens(issuer, policy):
                issuers_by_description[description][path] = issuer
    shared_tokens: dict[tuple[str, str], str] = {}
    for description, issuers in issuers_by_description.items():
        for first_path, second_path in itertools.combinations(issuers, 2):
            if not _are_isolated(issuers[first_path], issuers[second_path]):
                shared_tokens.setdefault((first_path, second_path), description)
    return shared_tokens


def _describe_accepted_tokens(issuer: Issuer, policy: Policy) -> Iterator[str]:
    for audience in sorted(ClaimsValidator(issuer, policy).audiences):
        yield f"those of {issuer.url} for the audience {audience}"
    if issuer.clients_as_audience:
        for client in sorted(issuer.clients):
            yield f"those of {issuer.url} for the client {client}"


def _are_isolated(first: Issuer, second: Issuer) -> bool:
    """Return True if no token can satisfy the `tenants` and `clients` allowlists of both entries."""
    if first.tenant_claim == second.tenant_claim and _are_disjoint_allowlists(first.tenants, second.tenants):
        return True
    return _are_disjoint_allowlists(first.clients, second.clients)


def _are_disjoint_allowlists(first: tuple[str, ...], second: tuple[str, ...]) -> bool:
    # An empty allowlist allows every value.
    return bool(first and second) and set(first).isdisjoint(second)
