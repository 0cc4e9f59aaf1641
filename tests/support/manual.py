"""Read the code and the reports that a page of the manual shows."""

import re

from support.processes import ROOT

DOCS = ROOT / "docs"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE)


def patched(source, diff):
    """The source after a diff that has one hunk, and no header."""
    lines = diff.splitlines(keepends=True)
    old, new = ("".join(line[1:] for line in lines if line[0] != other) for other in "+-")
    assert source.count(old) == 1
    return source.replace(old, new)


def assert_shows(excerpt, output):
    """The excerpt is part of the output, however that is wrapped. A line of `...` stands for any lines."""
    parts = re.split(r"^ *\.\.\.$", excerpt, flags=re.MULTILINE)
    pattern = ".*".join(re.escape(" ".join(part.split())) for part in parts)
    assert excerpt.strip() and re.search(pattern, " ".join(output.split())), f"It now prints:\n{output}"
