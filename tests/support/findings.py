"""Run `mcpguard check` or `mcpguard doctor` in a thread, so that the test's servers keep responding."""

import asyncio
import json
from dataclasses import dataclass

from click.testing import CliRunner

from mcpguard.cli import main


@dataclass
class Findings:
    status: int
    all: list

    def get_codes(self, level):
        return {finding["code"] for finding in self.all if finding["level"] == level}

    def get_text(self, code):
        return " ".join(f"{finding['message']} {finding['fix']}" for finding in self.all if finding["code"] == code)


async def run_command(*arguments, input=None):
    options = {"input": input, "catch_exceptions": False, "color": True}
    return await asyncio.to_thread(CliRunner().invoke, main, list(map(str, arguments)), **options)


async def collect_findings(*arguments, input=None):
    result = await run_command(*arguments, "--json", input=input)
    document = json.loads(result.stdout)
    assert document["passed"] == (result.exit_code == 0)
    return Findings(result.exit_code, document["findings"])
