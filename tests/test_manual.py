"""The manual's links, and the repository paths that it names, lead somewhere."""

import re

import pytest

from tests import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("notebooks/*.ipynb")])
SOURCE = "fit", "placement", "serve_apps", "roost", "benchmarks"
LINK = re.compile(r"\]\((?!\w+:)([^)#\s]*)(?:#([^)\s]+))?\)")
PATH = re.compile(rf"`((?:{'|'.join(SOURCE)}|tests|docs/deploy)/[\w/.-]*(?:\.\w+|/))`")


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors(page):
    """The names that GitHub gives to a page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(page, path, anchor):
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_paths_exist(page):
    links = [link for link in LINK.findall(prose(page)) if not leads_somewhere(page, *link)]
    paths = [path for path in PATH.findall(prose(page)) if not (ROOT / path).exists()]
    assert not links + paths


def test_the_readme_lists_every_page():
    listed = {ROOT / path for path, _ in LINK.findall(prose(ROOT / "README.md"))}
    assert not set(ROOT.glob("docs/**/*.md")) - listed


def test_pages_named_in_messages_and_comments_exist():
    files = [file for package in SOURCE for file in (ROOT / package).rglob("*.py")]
    named = {page for file in files for page in re.findall(r"docs/[\w/-]+\.md", file.read_text())}
    assert named
    assert not {page for page in named if not (ROOT / page).exists()}
