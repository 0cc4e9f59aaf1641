"""From files to a `Job`. Imports no pandas, so a recorded process and `vprof run` can afford it."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from torch_vprof.analysis.findings.alike import diagnose_alike
from torch_vprof.analysis.findings.merge import merge
from torch_vprof.analysis.findings.suppress import split
from torch_vprof.analysis.job import ranks
from torch_vprof.analysis.job.job import Job, Member, OtherRun, Unreadable
from torch_vprof.analysis.job.replicas import with_drift
from torch_vprof.analysis.job.runs import split_runs
from torch_vprof.analysis.job.scheduling import ALL_CORES, Progress, map_traces
from torch_vprof.trace.model import TraceError
from torch_vprof.trace.reader import is_alive, summarize_trace

# Findings do not depend on the rings, so a large job's report does not wait to check gigabytes of them.
_RINGS_CHECKED_UP_TO = 256 << 20
_ERRORS_SHOWN = 5


def load_job(
    files: Iterable[str | os.PathLike[str]],
    *,
    run_id: str | None = None,
    run: int = 0,
    rank: int | None = None,
    ignore: Sequence[str] = (),
    tolerance: float = 0.0,
    check_rings: bool = False,
    scheduler: object = None,
    progress: Progress | None = None,
) -> Job:
    """Analyse exactly these files, or raise `TraceError` if that leaves nothing to report.

    `run_id` keeps all traces of one `vprof run` and drops the others. Otherwise `run` picks among the
    runs, counted from the newest. `check_rings` also looks for damage there, if that is quick.
    """
    paths = [os.path.abspath(file) for file in files]
    check_rings = check_rings and _total_size(paths) <= _RINGS_CHECKED_UP_TO
    results = map_traces(
        partial(examine, ignore=tuple(ignore), tolerance=tolerance, check_ring=check_rings),
        paths,
        scheduler,
        progress,
    )
    unreadable = tuple(result for result in results if isinstance(result, Unreadable))
    members = [result for result in results if isinstance(result, Member)]
    if scheduler not in (None, ALL_CORES):
        members = [_as_seen_here(member) for member in members]
    if not members:
        raise TraceError(_nothing_readable(unreadable))

    members = ranks.without_failed_helpers(members)
    if run_id is None:
        runs = split_runs(members)
    else:
        runs = split_runs(member for member in members if member.trace.identity.run_id == run_id)
        if not runs:
            raise TraceError(f"none of the {len(members)} traces is of the run {run_id}")
    if not 0 <= run < len(runs):
        numbers = ranks.format_ranges(range(len(runs)))
        raise TraceError(
            f"there is no run {run} among these traces; choose from {numbers}, where 0 is the newest"
        )
    runs = [with_drift(each, ignore) for each in runs]
    chosen = runs.pop(run)
    job = replace(_assemble(chosen), other_runs=tuple(map(_other_run, runs)), unreadable=unreadable)
    job = replace(job, ignore=tuple(ignore), tolerance=tolerance)
    return job if rank is None else only_rank(job, rank)


def examine(
    path: str, ignore: tuple[str, ...], check_ring: bool, tolerance: float = 0.0
) -> Member | Unreadable:
    """Do all the work that needs one file. This is what a Dask worker runs."""
    try:
        trace, summaries = summarize_trace(path)
    except TraceError as error:
        return Unreadable(path, str(error))
    if check_ring and trace.status != "damaged":
        from torch_vprof.trace.ring import ring_damage

        # A rerun may take the file away at this moment; what we have read of it stays true.
        with suppress(TraceError):
            if damage := ring_damage(trace):
                reason = "; ".join(filter(None, (damage, trace.reason)))
                trace = replace(trace, status="damaged", reason=reason)
    kept, suppressed = split(diagnose_alike(summaries, trace.identity), ignore, tolerance)
    raised = tuple(summary.decode() for summary in summaries if summary.pattern.evidence.raised)
    trace = replace(trace, evidence=raised)
    return Member(trace, tuple(kept), tuple(suppressed))


def only_rank(job: Job, rank: int) -> Job:
    members = tuple(member for member in job.members if member.rank == rank)
    if not members:
        lost = "".join(f"\n{file.error}" for file in job.unreadable[:_ERRORS_SHOWN])
        raise TraceError(f"no trace of rank {rank}; choose from {ranks.format_ranges(job.ranks)}{lost}")
    return replace(
        job,
        rank=rank,
        all_ranks=job.whole,
        members=members,
        findings=tuple(merge(finding for member in members for finding in member.findings)),
        suppressed=tuple(merge(finding for member in members for finding in member.suppressed)),
    )


def _assemble(members: list[Member]) -> Job:
    members.sort(key=lambda member: (member.rank, member.trace.start, member.trace.path))
    findings = tuple(merge(finding for member in members for finding in member.findings))
    failure = ranks.first_failure(members)
    return Job(
        members=tuple(members),
        findings=findings,
        suppressed=tuple(merge(finding for member in members for finding in member.suppressed)),
        world_size=ranks.world_size(members),
        restarts=max(member.restart for member in members),
        missing_ranks=ranks.missing_ranks(members),
        first_failed_rank=failure.rank if failure else None,
        first_failure=failure,
        killed_ranks=ranks.killed_ranks(members),
        outlier_ranks=ranks.outlier_ranks(members, findings),
    )


def _other_run(members: list[Member]) -> OtherRun:
    return OtherRun(
        start=min(member.trace.start for member in members),
        paths=tuple(sorted(member.trace.path for member in members)),
        ranks=tuple(sorted({member.rank for member in members})),
        findings=len({finding.key for member in members for finding in member.findings}),
    )


def _as_seen_here(member: Member) -> Member:
    """`running` means alive on this host, which a worker on another cannot judge."""
    trace = member.trace
    if trace.status not in ("running", "interrupted"):
        return member
    return replace(
        member, trace=replace(trace, status="running" if is_alive(trace.identity) else "interrupted")
    )


def _total_size(paths: Sequence[str]) -> int:
    total = 0
    for path in paths:
        with suppress(OSError):  # reading it will say what is wrong
            total += os.path.getsize(path)
        if total > _RINGS_CHECKED_UP_TO:
            break
    return total


def _nothing_readable(unreadable: Sequence[Unreadable]) -> str:
    lines = [file.error for file in unreadable[:_ERRORS_SHOWN]]
    if len(unreadable) > _ERRORS_SHOWN:
        lines.append(f"and {len(unreadable) - _ERRORS_SHOWN} more files that cannot be read")
    return "\n".join(lines) or "no trace was named"
