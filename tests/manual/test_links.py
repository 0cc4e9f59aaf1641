"""Every link between pages leads to a file and a heading, and so does every page that the code names."""

import re

from support.manual import DOCS
from support.processes import ROOT

PAGES = [*ROOT.glob("*.md"), *DOCS.rglob("*.md"), *(ROOT / "tests").rglob("*.md")]
CODE = [
    path
    for folder in ("benchmarks", "csrc", "examples", "pyprofiler", "tests")
    for path in (ROOT / folder).rglob("*")
    if path.suffix in (".py", ".h", ".cpp", ".html")
]


def prose(page):
    return re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(link, start):
    name, _, anchor = link.partition("#")
    target = start.parent / name if name else start
    return target.exists() and (not anchor or anchor in anchors(target))


def test_links_between_pages():
    links = [(link, page) for page in PAGES for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))]
    assert links and [each for each in links if not leads_somewhere(*each)] == []


def test_pages_that_the_code_names():
    names = {name for path in CODE for name in re.findall(r"\bdocs/[\w/]+\.md", path.read_text())}
    assert names and [name for name in names if not (ROOT / name).exists()] == []
