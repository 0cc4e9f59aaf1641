"""The rows of a job's tables as plain values, so that JSON and CSV need no pandas."""

from collections.abc import Iterator
from itertools import groupby

from torch_vprof.analysis.findings.finding import Finding
from torch_vprof.analysis.findings.merge import merge
from torch_vprof.analysis.job.blind_spots import blind_spots as joined_blind_spots
from torch_vprof.analysis.job.job import Job
from torch_vprof.reports.data.findings_json import stack_to_list

Columns = dict[str, type]
Cells = tuple[object, ...]

_FINDING: Columns = {
    "kind": str,
    "cause": str,
    "write_file": str,
    "write_line": int,
    "write_op": str,
    "saved_file": str,
    "saved_line": int,
    "tensor": str,
    "module": str,
    "count": int,
    "first_step": int,
    "last_step": int,
    "effect": float,
}
FINDINGS: Columns = {"ranks": list, **_FINDING}
OFFENDERS: Columns = {"rank": int, **_FINDING}
RANKS: Columns = {
    "rank": int,
    "host": str,
    "status": str,
    "steps": int,
    "events": int,
    "overwritten": int,
    "findings": int,
    "restart": int,
    "reason": str,
    "path": str,
    "saves": int,
    "writes": int,
    "audited_steps": int,
}
BLIND_SPOTS: Columns = {
    "reason": str,
    "count": int,
    "ranks": list,
    "file": str,
    "line": int,
    "stack": list,
    "write_stack": list,
}


def findings(job: Job) -> Iterator[Cells]:
    for finding in job.findings:
        yield (list(finding.ranks), *_cells(finding))


def offenders(job: Job) -> Iterator[Cells]:
    for rank, members in groupby(job.members, lambda member: member.rank):
        for finding in merge(finding for member in members for finding in member.findings):
            yield (rank, *_cells(finding))


def ranks(job: Job) -> Iterator[Cells]:
    for member in job.members:
        trace = member.trace
        yield (
            member.rank,
            trace.identity.host,
            trace.status,
            trace.steps,
            trace.events,
            trace.overwritten,
            len(member.findings),
            member.restart,
            trace.reason,
            trace.path,
            trace.saves,
            trace.writes,
            trace.audited_steps,
        )


def blind_spots(job: Job) -> Iterator[Cells]:
    for spot in joined_blind_spots(job.traces):
        frame = spot.location.shown
        stacks = stack_to_list(spot.location), stack_to_list(spot.write)
        place = (frame.file, frame.line) if frame else (None, None)
        yield (spot.reason, spot.occurrences, list(spot.ranks), *place, *stacks)


def encodable(text: str) -> str:
    """Spell out the bytes of a file name that is not UTF-8, which Arrow's strings cannot hold."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def _cells(finding: Finding) -> Cells:
    onset = finding.onset
    return tuple(getattr(onset if column in onset._fields else finding, column) for column in _FINDING)
