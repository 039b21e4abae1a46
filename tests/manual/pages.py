"""The manual as a reader's browser parses it: its blocks of code, its links and its headings."""

import re
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "pipelines" / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
# A block without any of these is a sample of a file or of output.
COMMAND = re.compile(r"^\s*(\w+=\S+ )*(vltk|python|torchrun|pip|make|bash) ", re.MULTILINE)
# It shows a command's form, as in `vltk export [MODEL]`. Its options are checked with those of the prose.
SYNOPSIS = re.compile(r"^vltk .*(\[[A-Z-]|[A-Z]\.\.\.).*$", re.MULTILINE)


@dataclass(frozen=True)
class Block:
    page: str  # within docs/, or the repository for a README
    anchor: str  # of the heading above it
    line: int
    text: str
    is_python: bool

    def __str__(self):
        return f"{self.page}:{self.line}"


def name_of(page):
    return page.relative_to(ROOT).as_posix().removeprefix("docs/")


@cache
def _tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def _inline(page):
    return [child for token in _tokens(page) for child in token.children or ()]


def _anchor(heading):
    return re.sub(r"[^\w -]", "", "".join(part.content for part in heading.children).lower()).replace(
        " ", "-"
    )


def anchors(page):
    return {_anchor(text) for start, text in pairwise(_tokens(page)) if start.type == "heading_open"}


def links(page):
    found = (one.attrs.get("href") or one.attrs.get("src") for one in _inline(page))
    return [link for link in found if link and "://" not in link]


def spans(page):
    """The code within its sentences and tables, and its synopses."""
    synopses = (found[0] for token in _tokens(page) for found in SYNOPSIS.finditer(token.content))
    return [*(one.content for one in _inline(page) if one.type == "code_inline"), *synopses]


def blocks(page):
    anchor = ""
    for before, token in pairwise(_tokens(page)):
        if before.type == "heading_open":
            anchor = _anchor(token)
        elif token.type in ("code_block", "fence"):
            text, is_python = SYNOPSIS.sub("", token.content), token.info == "python"
            if is_python or COMMAND.search(text):
                yield Block(name_of(page), anchor, token.map[0] + 1, text, is_python)
