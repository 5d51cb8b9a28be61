"""Check that every snippet is tested, that links resolve, and that the reference tables are complete."""

import importlib
import re
import tomllib
from pathlib import Path

import pytest

import mcpguard
from mcpguard import Policy
from mcpguard.wire.errors import Reason
from tests.docs.snippets import BLOCKS, FENCED, PAGES, TESTED_SNIPPETS, Snippet
from tests.support.programs import ROOT

DIAGRAMS = [Snippet("architecture", "▼")]


def test_every_code_block_is_tested():
    """For a new block, add a test to this directory that selects it with `@use_snippets`."""
    for module in Path(__file__).parent.glob("test_*.py"):
        importlib.import_module(f"tests.docs.{module.stem}")
    covered = {(snippet.page, snippet.get_text()) for snippet in TESTED_SNIPPETS + DIAGRAMS}
    assert [(page, text) for page, _, text in BLOCKS if (page, text) not in covered] == []
    assert [page.name for page in PAGES if re.search("```|~~~", FENCED.sub("", page.read_text()))] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_page_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_index_lists_every_page():
    """The index and the site's navigation have the same groups, with the same pages in the same order."""
    _, *sections = (ROOT / "docs/index.md").read_text().split("\n## ")
    index = {section.partition("\n")[0]: re.findall(r"\]\((.+?\.md)\)", section) for section in sections}
    listed = ["index.md", *(page for pages in index.values() for page in pages)]
    assert sorted(listed) == sorted(page.name for page in ROOT.glob("docs/*.md"))

    navigation = {
        title: [page for entry in entries for page in entry.values() if page != "index.md"]
        for group in tomllib.loads((ROOT / "zensical.toml").read_text())["project"]["nav"]
        for title, entries in group.items()
    }
    assert navigation == index


def test_api_page_lists_every_top_level_name():
    members = re.search(r"members: \[(.*?)\]", (ROOT / "docs/api.md").read_text(), re.DOTALL)[1]
    assert sorted(re.findall(r"\w+", members)) == sorted(mcpguard.__all__)


def test_policy_page_lists_every_key():
    page = (ROOT / "docs/policy.md").read_text()
    assert [key for key in Policy.get_field_types() if not re.search(rf"`\[*{key}\]*`", page)] == []


def test_reasons_page_lists_every_reason():
    first_cells = re.findall(r"^\| (.*?) \|", (ROOT / "docs/reasons.md").read_text(), re.MULTILINE)
    assert len(Reason) > 40
    assert set(Reason) - set(re.findall(r"\w+", " ".join(first_cells))) == set()


def test_specification_page_names_existing_tests():
    named = re.findall(r"\[(test_\w+)\]\(\.\./(tests/[^)]+)\)", (ROOT / "docs/specification.md").read_text())
    assert len(named) > 40
    assert [name for name, path in named if f"def {name}(" not in (ROOT / path).read_text()] == []
