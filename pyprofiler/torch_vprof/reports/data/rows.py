"""A job's tables as plain values, so that JSON and CSV need no pandas."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

from torch_vprof.analysis.findings.finding import Finding
from torch_vprof.analysis.findings.merge import merge
from torch_vprof.analysis.job.blind_spots import blind_spots as joined_blind_spots
from torch_vprof.analysis.job.job import Job
from torch_vprof.reports.data.findings_json import stack_to_list
from torch_vprof.reports.data.json import member_to_dict
from torch_vprof.trace.model import Frame

_FINDING = (
    *("kind", "cause", "write_file", "write_line", "write_op", "saved_file", "saved_line", "tensor"),
    *("module", "count", "first_step", "last_step", "effect"),
)
_RANKS = (
    *("rank", "host", "status", "steps", "events", "overwritten", "findings", "restart", "reason", "path"),
    *("saves", "writes", "audited_steps"),
)


class Table(NamedTuple):
    """A column's name decides its type, in tables.py."""

    columns: Sequence[str]
    rows: Iterable[Sequence[object]]

    def records(self) -> list[dict[str, object]]:
        return [dict(zip(self.columns, row, strict=True)) for row in self.rows]


def findings(job: Job) -> Table:
    return Table(("ranks", *_FINDING), ((list(each.ranks), *_cells(each)) for each in job.findings))


def offenders(job: Job) -> Table:
    rows = (
        (rank, *_cells(finding))
        for rank, members in groupby(job.members, lambda member: member.rank)
        for finding in merge(finding for member in members for finding in member.findings)
    )
    return Table(("rank", *_FINDING), rows)


def ranks(job: Job) -> Table:
    return Table(_RANKS, ([each[column] for column in _RANKS] for each in map(member_to_dict, job.members)))


def blind_spots(job: Job) -> Table:
    rows = []
    for spot in joined_blind_spots(job.traces):
        stacks = stack_to_list(spot.location), stack_to_list(spot.write)
        rows.append((spot.reason, spot.occurrences, list(spot.ranks), *_place(spot.location.shown), *stacks))
    return Table(("reason", "count", "ranks", "file", "line", "stack", "write_stack"), rows)


def encodable(text: str) -> str:
    """Spell out the bytes of a file name that is not UTF-8, which Arrow's strings cannot hold."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def _cells(finding: Finding) -> tuple[object, ...]:
    tensor, module, cause, op = finding.onset
    places = *_place(finding.write.frame), op, *_place(finding.saved.frame)
    counts = finding.count, finding.first_step, finding.last_step
    return finding.kind, cause, *places, tensor, module, *counts, finding.effect


def _place(frame: Frame | None) -> tuple[str | None, int | None]:
    return (frame.file, frame.line) if frame else (None, None)
