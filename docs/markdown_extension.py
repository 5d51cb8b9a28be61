"""A Python-Markdown extension that lets the site use pages that are written for a git host."""

import os
from pathlib import Path
from xml.etree.ElementTree import Element

from markdown import Extension, Markdown
from markdown.treeprocessors import Treeprocessor
from markdown.util import AtomicString

REPOSITORY_ROOT = Path(__file__).parent.parent
# Links and code spans exist after the inline processor (20), and the site generator rewrites links later.
PRIORITY = 15


class RepositoryLinkProcessor(Treeprocessor):
    """Rewrite links to repository files, such as `../examples/basket.py`, which are not part of the site.

    If `DOCS_SOURCE_URL` is set, a link points below that URL. Otherwise it is replaced by its text and the file's path.
    A missing target fails the build.
    """

    def run(self, root: Element) -> None:
        source_url = os.environ.get("DOCS_SOURCE_URL", "").rstrip("/")
        for link in list(root.iter("a")):
            href = link.get("href", "")
            if not href.startswith("../"):
                continue
            target = href.removeprefix("../")
            if not (REPOSITORY_ROOT / target.partition("#")[0]).exists():
                raise FileNotFoundError(f"The link target {href!r} is not in the repository")
            if source_url:
                link.set("href", f"{source_url}/{target}")
            else:
                link.tag, link.attrib = "span", {}
                if "".join(link.itertext()) != target:
                    link.tail = f" ({target}){link.tail or ''}"


class TablePipeProcessor(Treeprocessor):
    """Remove the backslash that GitHub Flavored Markdown requires before a pipe in a table's code span."""

    def run(self, root: Element) -> None:
        for code in root.iterfind(".//td//code"):
            code.text = AtomicString((code.text or "").replace("\\|", "|"))


class GitHostExtension(Extension):
    def extendMarkdown(self, md: Markdown) -> None:
        md.treeprocessors.register(RepositoryLinkProcessor(md), "repository_links", PRIORITY)
        md.treeprocessors.register(TablePipeProcessor(md), "table_pipes", PRIORITY)


def makeExtension(**options: object) -> GitHostExtension:
    return GitHostExtension(**options)
