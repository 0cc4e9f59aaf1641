"""The report for a terminal: each finding reads as a compiler's diagnostic does."""

import os
import textwrap
from collections.abc import Iterable, Iterator
from typing import IO, Any

from torch_vprof.analysis.findings.finding import Finding
from torch_vprof.analysis.job.job import Job
from torch_vprof.reports.prose import edit, kinds, overview, repair, wording
from torch_vprof.reports.prose.excerpt import excerpt
from torch_vprof.reports.prose.safe import cell_width, terminal_text
from torch_vprof.reports.prose.sides import Side
from torch_vprof.reports.terminal.wrapping import WIDTH, fill, fit_source, shorten_name, words, wrap
from torch_vprof.trace.model import Frame

_LABEL = 9
_JOB_LABEL = 12
_MARGIN = 2 + _LABEL
_BODY = WIDTH - _MARGIN

_BOLD, _RED, _GREEN, _BLUE = "1", "1;31", "1;32", "1;34"
_EDIT_STYLES = {"-": _RED, "+": _GREEN}


def wants_color(stream: IO[Any]) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def render(job: Job, *, color: bool = False) -> str:
    """The findings, then the job, so that the summary is what stays on the screen."""
    page = _Page(color)
    blocks = [page.finding(finding) for finding in job.findings]
    return "\n\n".join("\n".join(block) for block in (*blocks, page.job(job))) + "\n"


def render_findings(findings: Iterable[Finding]) -> str:
    """Findings alone, with no colour and no final newline."""
    page = _Page(color=False)
    return "\n\n".join("\n".join(page.finding(finding)) for finding in findings)


def render_line(finding: Finding, width: int) -> str:
    """A finding in one line, for a log. To fit, it loses its modules, then its folders, then words."""
    repaired = f"; {outcome}" if (outcome := repair.in_a_word(finding)) else ""
    what = terminal_text(f"{finding.kind}: {kinds.headline(finding)}")
    for modules, folders in ((True, True), (False, True), (False, False)):
        details = f"{kinds.places(finding, folders)}; {wording.scope(finding, modules)}{repaired}"
        details = f" ({terminal_text(details)})"
        if len(what + details) <= width:
            return what + details
    what = textwrap.shorten(what, max(width - len(details), width // 4), placeholder=" ...")
    return textwrap.shorten(what + details, width, placeholder=" ...")


class _Page:
    """Text is escaped and fitted first and coloured last, so the only escape sequences are ours."""

    def __init__(self, color: bool) -> None:
        self._color = color

    def job(self, job: Job) -> Iterator[str]:
        for line in wrap(overview.title(job)):
            yield self._paint(line, _BOLD)
        extent = [] if job.findings else overview.extent(job)
        for label, text in (*extent, *overview.outcome(job), *overview.caveats(job)):
            yield from self._labelled(label, words(text, WIDTH - 2 - _JOB_LABEL), _BOLD, _JOB_LABEL)

    def finding(self, finding: Finding) -> Iterator[str]:
        heading = words(f"{finding.kind}: {kinds.headline(finding)}", WIDTH - 2)
        first, *rest = fill(heading, WIDTH - 2, WIDTH)
        kind, colon, headline = first.partition(":")
        yield self._paint(kind + colon, _RED) + self._paint(headline, _BOLD)
        yield from (f"  {self._paint(line, _BOLD)}" for line in rest)
        yield from (f"  {line}" for line in wrap(wording.scope(finding), WIDTH - 2))
        yield ""
        for index, side in enumerate(kinds.sides_of(finding)):
            yield from self._side(side, _RED if index else _BLUE)
        for label, text in kinds.facts(finding):
            yield from self._labelled(label, words(text, _BODY), _BOLD)
        yield from self._labelled("fix", words(kinds.advise(finding), _BODY), _GREEN)
        lines = [terminal_text(line.expandtabs()) for line in edit.edit_lines(finding)]
        if all(cell_width(line) <= _BODY for line in lines):  # a part of an edit would mislead
            yield from (
                f"{' ' * _MARGIN}{self._paint(line, _EDIT_STYLES.get(line[0], '0'))}" for line in lines
            )

    def _side(self, side: Side, style: str) -> Iterator[str]:
        frame, caller = side.location.shown, side.location.caller
        if frame is None:
            text = f"not seen; {side.detail}" if side.detail else "not seen"
            yield from self._labelled(side.label, words(text, _BODY), style)
            return
        yield from self._frame(side.label, frame, side.detail, style)
        if caller:
            yield from self._frame("  from", caller, "", style)

    def _frame(self, label: str, frame: Frame, detail: str, style: str) -> Iterator[str]:
        where = shorten_name(terminal_text(wording.file_and_line(frame)), _BODY)
        clauses = [f"in {wording.function_name(frame)}", *filter(None, detail.split(", "))]
        clauses = [terminal_text(f"{clause},") for clause in clauses[:-1]] + [terminal_text(clauses[-1])]
        pieces = [piece for clause in clauses for piece in ([clause] if len(clause) < 40 else clause.split())]
        yield from self._labelled(label, [where, *pieces], style)
        for line in excerpt(frame):
            _, before, highlighted, after = fit_source(line, _BODY)
            yield f"{' ' * _MARGIN}{before}{highlighted}{after}".rstrip()
            if highlighted:
                yield " " * (_MARGIN + cell_width(before)) + self._paint("^" * cell_width(highlighted), style)

    def _labelled(self, label: str, pieces: list[str], style: str, column: int = _LABEL) -> Iterator[str]:
        first, *rest = fill(pieces, WIDTH - 2 - column)
        yield f"  {self._paint(label, style)}{' ' * (column - len(label))}{first}"
        yield from (f"  {' ' * column}{line}" for line in rest)

    def _paint(self, text: str, style: str) -> str:
        return f"\x1b[{style}m{text}\x1b[0m" if self._color else text
