"""The snippets that install mcpguard."""

import json
import os
import re
import shlex
import shutil
import sys

import pytest

from tests.docs.installs import build_install_command, create_environment
from tests.docs.snippets import use_snippets
from tests.support.logins import create_notes_server
from tests.support.ports import reserve_port
from tests.support.programs import ROOT
from tests.support.serving import post_rpc

pytestmark = pytest.mark.timeout(600)


@use_snippets("README", script="make demo")
async def test_readme_commands_run_demo_install_and_test(script, run_shell, tmp_path, monkeypatch):
    """The commands run in this checkout. `make test` gets one test, because the whole suite would recurse."""
    for name in "MAKEFLAGS", "PYTEST_ADDOPTS":  # These belong to the outer test run.
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PYTEST_ARGS", f"-n0 -p no:cacheprovider {ROOT}/tests/docs/test_pages.py -k lists_every_page")
    environment = create_environment(tmp_path / "env", "{}.{}".format(*sys.version_info))
    # make must not rebuild the environments that the other tests are using.
    replacements = {"make ": "make --assume-old=pyproject.toml ", "pip install": build_install_command(environment)}

    run_demo, activate, install, run_tests = script.get_commands(replacements)
    assert await run_shell(f"{activate} && command -v pip", cwd=tmp_path) == f"{tmp_path}/venv/bin/pip\n"
    demo, _, tests = [await run_shell(command, cwd=ROOT) for command in (run_demo, install, run_tests)]
    assert "cache hit" in demo
    await run_shell(f"{environment}/bin/python -I -c 'import mcpguard, cel, httptools, limits, mcp, redis, uvicorn'")
    assert " 1 passed" in tests


@use_snippets("deployment", dockerfile="FROM python")
async def test_dockerfile_steps_start_guarded_proxy(
    dockerfile, run_shell, start_command, policy_file, live_server, issuer, tmp_path
):
    """Replay the steps without Docker, in a directory that represents the image's root.

    FROM creates an empty environment of that Python version. USER only removes the home directory.
    """
    clone, image, port = tmp_path / "clone", tmp_path / "image", reserve_port()
    ignored = [pattern.rstrip("/") for pattern in (ROOT / ".gitignore").read_text().split()]
    shutil.copytree(ROOT, clone, ignore=shutil.ignore_patterns(".git", *ignored))
    shutil.copy(policy_file('unmatched = "allow"\nrules = [{tools = ["write"], when = "has(claims.admin)"}]'), clone)
    await live_server.serve(create_notes_server().streamable_http_app())
    replacements = {
        "/src": image / "src",
        "/etc/": f"{image}/etc/",
        "pip install": build_install_command(image),
        "0.0.0.0": "127.0.0.1",
        "http://127.0.0.1:3000": live_server.url,
    }

    command, variables = [], {"PATH": f"{image}/bin:{os.defpath}"}
    for line in dockerfile.get_commands(replacements):
        match line.split(maxsplit=1):
            case "FROM", base:
                create_environment(image, re.fullmatch(r"python:([\d.]+)-slim", base)[1])
            case "COPY", paths:
                await run_shell(f"mkdir -p $(dirname {paths.split()[1]}); cp -R {paths}", cwd=clone)
            case "RUN", script:
                await run_shell(script, cwd=image)
            case "USER", "nobody":
                variables["HOME"] = os.devnull
            case "ENTRYPOINT" | "CMD", arguments:
                command += json.loads(arguments)
            case _:
                pytest.fail(f"This test cannot replay {line}")

    server = await start_command(f"{shlex.join(command)} --port {port}", port=port, env=variables)
    assert (await post_rpc(server.url, "tools/list")).status == 401
    listed = (await post_rpc(server.url, "tools/list", token=issuer.create_token())).result["tools"]
    assert [tool["name"] for tool in listed] == ["whoami", "read"]
    server.process.kill()  # A graceful shutdown would drain for five seconds.
