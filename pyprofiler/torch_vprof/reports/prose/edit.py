"""The suggested fix as lines to take out and put in."""

import difflib

from torch_vprof.analysis.findings.finding import Finding
from torch_vprof.analysis.fixes.edits import Source
from torch_vprof.reports.prose.kinds import first_remedy

NOT_VERIFIED = "Not verified: `vprof fix` tries an edit on the program before it offers it."


def edit_lines(finding: Finding) -> list[str]:
    """Each begins with `-`, `+` or a space. There are none where the advice has no one spelling."""
    remedy = first_remedy(finding)
    source = Source.recorded(remedy.line) if remedy.line and remedy.edits else None
    if source is None or remedy.line is None:
        return []
    before, after = (source.edited(e).split("\n")[remedy.line.line - 1 : -1] for e in ((), remedy.edits))
    margin = min(len(line) - len(line.lstrip()) for line in before if line.strip())
    return [f"{line[0]} {line[2 + margin :]}" for line in difflib.ndiff(before, after) if line[0] != "?"]
