"""The options of `mcpguard doctor`, and the sequence of its checks."""

import asyncio
import sys

import click
import httpx2

from ...client.network import NetworkPolicy
from ...oauth.http import create_http_client
from ...oauth.resource_metadata import get_resource_metadata_urls
from ...oauth.urls import get_origin, is_loopback, split_url
from ...tokens.verifier import MAX_TOKEN_SIZE
from ..check.issuers import check_authorization_server
from ..client_options import validate_url_parameter
from ..mcp_client import MCPClientError, MCPResponse
from ..report import DiagnosticReport, json_option, print_report_and_exit, strict_option
from .cors import check_cors
from .oauth import (
    MetadataDocument,
    MetadataNotFound,
    check_challenge,
    check_metadata_content,
    check_metadata_location,
    fetch_resource_metadata,
    get_oauth_challenge,
    report_rejected_token,
)
from .probe import ProbeClient
from .protocol import check_cache_hints, check_legacy_caching, check_protocol_eras, report_unexpected_response

MAX_ISSUERS = 5
"""Maximum number of entries of `authorization_servers` to check."""
UNREACHABLE_EXIT_STATUS = 3

_MAX_TOKEN_LINE_LENGTH = MAX_TOKEN_SIZE + len("Bearer \r\n") + 1


@click.command()
@click.argument("url", callback=validate_url_parameter)
@click.option("--with-token", is_flag=True, help="Read an access token from stdin, and run the checks that need it.")
@click.option(
    "--origin", callback=validate_url_parameter, help="The origin of a browser client that must be able to connect."
)
@click.option("--allow-private", is_flag=True, help="Follow a public server's metadata to private addresses.")
@json_option
@strict_option
def doctor(url: str, with_token: bool, origin: str | None, allow_private: bool, as_json: bool, strict: bool) -> None:
    """Diagnose the MCP server at URL by connecting to it as a client.

    No tool is called. The exit status is 1 if there is an error, and 3 if the server did not respond.
    """
    token = _read_token(url) if with_token else None
    run = DiagnosticRun(url, token, origin and get_origin(origin), allow_private)
    failure_status = 1
    try:
        asyncio.run(run.run_checks())
    except MCPClientError as error:
        fix = "Check that the server is running, and check the URL's scheme, host and port."
        run.report.add_error("no_answer", f"No response: {error}", fix)
        failure_status = UNREACHABLE_EXIT_STATUS
    reports = [run.report, *run.issuer_reports]
    print_report_and_exit(reports, as_json=as_json, strict=strict, failure_status=failure_status)


def _read_token(url: str) -> str:
    if _is_insecure_url(url):
        raise click.UsageError("--with-token does not send a token over plain http, unless the host is loopback.")
    token = sys.stdin.readline(_MAX_TOKEN_LINE_LENGTH).strip().removeprefix("Bearer ")
    is_visible_ascii = token.isascii() and token.isprintable() and " " not in token
    if not (is_visible_ascii and 0 < len(token) <= MAX_TOKEN_SIZE):
        raise click.UsageError("With --with-token, standard input must contain one access token.")
    return token


def _is_insecure_url(url: str) -> bool:
    return split_url(url).scheme == "http" and not is_loopback(url)


class DiagnosticRun:
    """One run of all checks against the server at `url`.

    Attributes:
        report: The findings about the server.
        issuer_reports: The findings about each authorization server that its metadata lists.
    """

    def __init__(self, url: str, token: str | None, origin: str | None, allow_private: bool) -> None:
        self.report = DiagnosticReport(url, token)
        self.issuer_reports: list[DiagnosticReport] = []
        self._url = url
        self._token = token
        self._origin = origin
        self._network = NetworkPolicy(None, allow_private)

    async def run_checks(self) -> None:
        """Add the findings to the reports. Raise `MCPClientError` if the server does not respond."""
        if _is_insecure_url(self._url):
            message = "The URL uses http instead of https, so tokens would be unencrypted and clients do not log in."
            self.report.add_error("plain_http", message, "Serve it over TLS, and use the https URL.")
        async with await create_http_client() as http_client:
            client = ProbeClient(http_client, self._url)
            stateless = await client.probe_stateless()
            legacy = stateless if stateless.status == 401 else await client.probe_legacy()
            allows_anonymous = stateless.result is not None or legacy.result is not None
            if not allows_anonymous and legacy.status != 401:
                report_unexpected_response(legacy, self._url, self.report)
                return

            # The server chooses the metadata URLs, so a public server must not cause requests to private addresses.
            allow_private = await self._network.is_private_access_allowed(stateless.http_response)
            async with self._network.open_http_client(allow_private) as metadata_http_client:
                document = await self._check_oauth_discovery(metadata_http_client, None if allows_anonymous else legacy)
                metadata_client = ProbeClient(metadata_http_client, document.url) if document else None
                await check_cors(client, metadata_client, self._origin, self.report)

            if self._token:
                client = ProbeClient(http_client, self._url, self._token)
                stateless, legacy = await client.probe_stateless(), await client.probe_legacy()
            elif not allows_anonymous:
                message = "Checking protocol eras, cache hints and the app's Host validation requires a token."
                self.report.add_note("no_token", message, "Pass --with-token, and a token on standard input.")
                return
            await self._check_endpoint(client, stateless, legacy, document)

    async def _check_oauth_discovery(
        self, http_client: httpx2.AsyncClient, unauthorized_response: MCPResponse | None
    ) -> MetadataDocument | None:
        """Check the challenge, the resource metadata and the issuers. Return the metadata, if there is any."""
        if unauthorized_response is None:
            document = await self._check_anonymous_server_metadata(http_client)
        else:
            challenge_url = check_challenge(unauthorized_response, self._url, self.report)
            document = await check_metadata_location(http_client, self._url, challenge_url, self.report)
        if document:
            check_metadata_content(document.metadata, self._url, self.report)
            for issuer in document.metadata.authorization_servers[:MAX_ISSUERS]:
                self.issuer_reports.append(await check_authorization_server(http_client, issuer, "error"))
        return document

    async def _check_anonymous_server_metadata(self, http_client: httpx2.AsyncClient) -> MetadataDocument | None:
        document = await fetch_resource_metadata(http_client, get_resource_metadata_urls(self._url))
        if isinstance(document, MetadataNotFound):
            fix = "Protect it with OAuth, unless everything that it serves is public."
            self.report.add_warning("open", "The server requires no token, and has no resource metadata.", fix)
            return None
        message = f"The server allows anonymous requests, and has resource metadata at {document.url}."
        self.report.add_ok("metadata", message)
        return document

    async def _check_endpoint(
        self, client: ProbeClient, stateless: MCPResponse, legacy: MCPResponse, document: MetadataDocument | None
    ) -> None:
        """Run the checks that need a successful request. `stateless` and `legacy` are the probes' responses."""
        if stateless.result is None and legacy.result is None:
            if self._token and (legacy.status == 401 or get_oauth_challenge(legacy) is not None):
                report_rejected_token(legacy, self._token, document.metadata if document else None, self.report)
            else:
                report_unexpected_response(legacy, self._url, self.report)
            return
        if self._token:
            self.report.add_ok("token", "The token is accepted.")
        check_protocol_eras(stateless, legacy, self.report)
        if self._origin:
            send_probe = client.probe_legacy if stateless.result is None else client.probe_stateless
            response = await send_probe({"origin": self._origin})
            if response.result is None:
                report_unexpected_response(response, self._url, self.report)
        if stateless.result is not None:
            await check_cache_hints(client, stateless.result, self.report)
        if legacy.result is not None and "mcpguard" in legacy.get_header("cache-status"):
            await check_legacy_caching(client, self.report)
