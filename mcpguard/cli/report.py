"""The findings of `check` and `doctor`, and their output as text or JSON."""

import json
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Literal, NoReturn

import click
import msgspec

from ..oauth.url_hints import describe_url_difference
from .terminal import escape_line

type FindingLevel = Literal["ok", "note", "warning", "error"]

JSON_FORMAT_VERSION = 1
MAX_TEXT_LENGTH = 1000
"""The length at which the subject, message and fix of a finding are truncated."""
REDACTED_TOKEN = "<the token>"

_LEVEL_COLORS = {"ok": "green", "note": "blue", "warning": "yellow", "error": "red"}

json_option = click.option("--json", "as_json", is_flag=True, help="Print the findings as JSON.")
strict_option = click.option("--strict", is_flag=True, help="Exit with status 1 for warnings too.")


class Finding(msgspec.Struct, frozen=True):
    """The result of one check. The field names are keys of the `--json` output."""

    subject: str
    level: FindingLevel
    code: str
    message: str
    fix: str | None


class DiagnosticReport:
    """The findings about one policy, server or issuer.

    Args:
        subject: The path or URL that was checked.
        token: An access token to redact from every finding, in case a server echoes it.
    """

    def __init__(self, subject: str, token: str | None = None) -> None:
        self.subject = subject
        self.findings: list[Finding] = []
        self._token = token

    def add_finding(self, level: FindingLevel, code: str, message: str, fix: str | None = None) -> None:
        """Append a finding. Its text may come from a server, so it is redacted, truncated and escaped."""
        subject = self._sanitize_text(self.subject)
        fix = fix and self._sanitize_text(fix)
        self.findings.append(Finding(subject, level, code, self._sanitize_text(message), fix))

    def add_ok(self, code: str, message: str) -> None:
        self.add_finding("ok", code, message)

    def add_note(self, code: str, message: str, fix: str) -> None:
        self.add_finding("note", code, message, fix)

    def add_warning(self, code: str, message: str, fix: str) -> None:
        self.add_finding("warning", code, message, fix)

    def add_error(self, code: str, message: str, fix: str) -> None:
        self.add_finding("error", code, message, fix)

    def _sanitize_text(self, text: str) -> str:
        if self._token:
            text = text.replace(self._token, REDACTED_TOKEN)
        if len(text) > MAX_TEXT_LENGTH:
            text = f"{text[:MAX_TEXT_LENGTH]}..."
        return escape_line(text)


def append_url_hint(message: str, expected: Iterable[str], received: object) -> str:
    """Return `message`, followed by a hint if `received` differs only slightly from one of the `expected` URLs."""
    hint = describe_url_difference(list(expected), received)
    return f"{message} {hint}" if hint else message


def print_report_and_exit(
    reports: Sequence[DiagnosticReport], *, as_json: bool, strict: bool, failure_status: int = 1
) -> NoReturn:
    """Print all findings. Exit with `failure_status` for an error, or for a warning if `strict`; otherwise with 0."""
    findings = [finding for report in reports for finding in report.findings]
    counts = Counter(finding.level for finding in findings)
    has_passed = not counts["error"] and not (strict and counts["warning"])
    if as_json:
        document = {"version": JSON_FORMAT_VERSION, "passed": has_passed, "findings": msgspec.to_builtins(findings)}
        click.echo(json.dumps(document, indent=2))
    else:
        _print_findings(findings)
        click.echo(f"Errors: {counts['error']}. Warnings: {counts['warning']}.")
    sys.exit(0 if has_passed else failure_status)


def _print_findings(findings: Sequence[Finding]) -> None:
    subject = None
    for finding in findings:
        if finding.subject != subject:
            subject = finding.subject
            click.secho(subject, bold=True)
        level = click.style(finding.level.ljust(7), fg=_LEVEL_COLORS[finding.level])
        code = "" if finding.level == "ok" else click.style(f" [{finding.code}]", dim=True)
        click.echo(f"  {level}  {finding.message}{code}")
        if finding.fix:
            click.echo(f"           Fix: {finding.fix}")
