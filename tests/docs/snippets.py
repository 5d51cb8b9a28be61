"""Find the fenced code blocks in the docs, and record which of them are tested."""

import re
from dataclasses import dataclass
from textwrap import dedent

import pytest

from tests.support.programs import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
FENCED = re.compile(r"^( *)(`{3,}|~{3,})(?P<language>[^\n]*)\n(?P<text>.*?)^\1\2$", re.DOTALL | re.MULTILINE)

BLOCKS = [
    (page.stem, block["language"], dedent(block["text"]))
    for page in PAGES
    for block in FENCED.finditer(page.read_text())
]
TESTED_SNIPPETS = []


@dataclass
class Snippet:
    """The only block on `page` that equals `phrase` or, if none does, the only one that contains it."""

    page: str
    phrase: str

    def get_text(self, replacements=None):
        """Return the block's text after applying `replacements`, which map example addresses to the test's own."""
        texts = [text for page, _, text in BLOCKS if page == self.page]
        matches = [self.phrase] if self.phrase in texts else [text for text in texts if self.phrase in text]
        assert len(matches) == 1, f"{len(matches)} blocks match {self}"
        text = matches[0]
        for old, new in (replacements or {}).items():
            assert old in text, f"{self} no longer has {old!r}"
            text = text.replace(old, str(new))
        return text

    def get_commands(self, replacements=None):
        """Return the block's lines without their comments."""
        return [re.sub(r"\s+# .*", "", line) for line in self.get_text(replacements).splitlines()]


def use_snippets(page, **phrases):
    """Pass snippets of `page` to a test: `code="OAuth(url)"` passes the block with that phrase as `code`."""
    snippets = [Snippet(page, phrase) for phrase in phrases.values()]
    TESTED_SNIPPETS.extend(snippets)
    return pytest.mark.parametrize(list(phrases), [snippets], ids=[page])


def use_all_snippets(language):
    """Parametrize a test with the `page` and `text` of every block in `language`."""
    blocks = [(page, text) for page, block_language, text in BLOCKS if block_language == language]
    TESTED_SNIPPETS.extend(Snippet(page, text) for page, text in blocks)
    return pytest.mark.parametrize(("page", "text"), blocks, ids=[page for page, _ in blocks])
