"""Every sentence about a job as a whole: how its ranks ended, and what a report leaves out.

A report of findings prints `outcome` and `caveats`, and one on the log of events prints `log_notes`. A format
for programs has no room for these, so `warnings` go to standard error beside it.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from torch_vprof.analysis.findings.suppress import Rule
from torch_vprof.analysis.job.fates import fates
from torch_vprof.analysis.job.job import Job, Member, OtherRun
from torch_vprof.analysis.job.ranks import idle_ranks, last_raised, workers
from torch_vprof.reports.prose import checked, kinds, repair
from torch_vprof.reports.prose.errors import errors, escapes, is_unexplained
from torch_vprof.reports.prose.wording import file_and_line, first_few, name_ranks, plural, scope, utc
from torch_vprof.trace.model import Frame, Status

if TYPE_CHECKING:  # the ring needs numpy
    from torch_vprof.trace.ring import Coverage

_LISTED = 5
_SUPPRESSIONS_LISTED = 20
# A segfault, the out-of-memory killer and `os._exit` all leave the same trace.
_CUT_OFF = "the trace breaks off with no error, as after a kill or a crash, or while it runs on another host"


def title(job: Job) -> str:
    """With findings, the ranks that it counts are those that have one."""
    steps = plural(max((trace.steps for trace in job.traces), default=0), "step")
    if job.rank is not None:
        where = f"on rank {job.rank} of {job.world_size:,}, in {steps}"
    else:
        size = len(job.ranks) + len(job.missing_ranks)
        meant = len({rank for finding in job.findings for rank in finding.ranks} or job.ranks)
        where = f"in {f'{meant:,} of ' * (meant < size)}{plural(size, 'rank')}, {steps}"
        if job.missing_ranks:
            where += f"; {plural(len(job.missing_ranks), 'rank')} left no trace"
    if job.findings:
        return f"{plural(len(job.findings), 'finding')} {where}"
    if checked_nothing(job):
        return f"Nothing was checked {where}"
    failed = any(is_unexplained(member) for member in job.members if member.restart == job.restarts)
    return f"No findings {where}{', but the run ended in an error' if failed else ''}"


def checked_nothing(job: Job) -> bool:
    return not job.findings and idle_ranks(job.members) == job.ranks


def outcome(job: Job) -> list[tuple[str, str]]:
    """How the ranks and their traces ended."""
    repairs = repair.summary(job.findings, job.suppressed)
    return [*_endings(job), *([("repair", repairs)] if repairs else []), *_troubled_traces(job)]


def caveats(job: Job) -> list[tuple[str, str]]:
    """What was not checked, and what the report leaves out."""
    return [*checked.gaps(job), *_omissions(job)]


def extent(job: Job) -> list[tuple[str, str]]:
    """What ran, and how much of it was checked."""
    counts = [] if checked_nothing(job) else [("checked", checked.what_was_checked(job))]
    return [("ran", checked.what_ran(job)), *counts]


def doubts(job: Job) -> list[tuple[set[int], str]]:
    """Why a rank may not be sound although it shows no finding. In each sentence, `{}` stands for ranks."""
    ended = fates(job)

    def fated(*wanted: str) -> set[int]:
        return {rank for rank, fate in ended.items() if fate in wanted}

    def where(holds: Callable[[Member], object]) -> set[int]:
        return {member.rank for member in job.members if holds(member)}

    return [
        (set(job.missing_ranks), "Unknown for {}, which left no trace."),
        (set(job.whole.ranks) - set(job.ranks), "This page leaves out {}."),
        (set(idle_ranks(job.members)), "Nothing was checked on {}."),
        (fated("failed", "failed first"), "An error ended {}."),
        (set().union(*escapes(job).values()), "An error left the recording on {}."),
        (fated("killed"), "A signal ended {}."),
        (_ranks_that_are("interrupted", job) - fated("failed", "failed first"), f"On {{}}, {_CUT_OFF}."),
        (
            where(
                lambda member: member.trace.status in ("stopped", "damaged") or member.trace.dropped_evidence
            ),
            "The trace of {} lacks part of the run.",
        ),
        (where(lambda member: member.suppressed), "Findings on {} are suppressed."),
        (
            where(lambda member: member.trace.blind_spots or member.trace.unchecked),
            "There are blind spots on {}.",
        ),
    ]


def log_notes(job: Job, rings: Sequence["Coverage"]) -> Iterator[str]:
    if wrapped := [ring for ring in rings if ring.overwritten]:
        lost = plural(sum(ring.overwritten for ring in wrapped), "older event")
        step = max(ring.first_step or 0 for ring in wrapped)
        yield (
            f"The ring no longer covers the whole run on {name_ranks(ring.rank for ring in wrapped)}: "
            f"{lost} overwritten, up to step {step:,}. Record with a larger `--max-bytes` to keep more."
        )
    if gapped := [ring for ring in rings if ring.dropped]:
        lost = plural(sum(ring.dropped for ring in gapped), "event")
        yield f"{lost} dropped on {name_ranks(ring.rank for ring in gapped)} while the file system stalled."
    if damaged := [ring for ring in rings if ring.damaged]:
        lost = plural(sum(ring.damaged for ring in damaged), "damaged event")
        yield f"{lost} left out on {name_ranks(ring.rank for ring in damaged)}."
    if unnamed := [ring.rank for ring in rings if ring.symbols_lost]:
        yield f"Some lines and names are missing from the trace on {name_ranks(unnamed)}."
    for status in ("running", "interrupted", "stopped", "damaged"):
        if ranks := _ranks_that_are(status, job):
            yield f"The trace is marked {status} on {name_ranks(ranks)}."
    if job.missing_ranks and job.rank is None:
        yield f"There is no trace of {name_ranks(job.missing_ranks)}."
    if job.unreadable:
        yield f"{plural(len(job.unreadable), 'file')} could not be read: {job.unreadable[0].error}"
    if job.other_runs:
        yield f"{_runs_not_shown(job)} `--run`."


def warnings(job: Job) -> Iterator[str]:
    yield from (file.error for file in job.unreadable[:_LISTED])
    if len(job.unreadable) > _LISTED:
        yield f"{len(job.unreadable) - _LISTED:,} more files cannot be read"
    if ranks := _ranks_that_are("damaged", job):
        yield f"the trace is damaged on {name_ranks(ranks)}"
    if idle := idle_ranks(job.members):
        yield f"nothing was checked on {name_ranks(idle)}: {checked.why_idle(job)}"
    if job.other_runs:
        yield f"{_runs_not_shown(job)} --run"
    if job.suppressed:
        yield _suppressed(job)
    yield from _unused_patterns(job)


def _ranks_that_are(status: Status, job: Job) -> set[int]:
    return {member.rank for member in job.members if member.trace.status == status}


def _runs_not_shown(job: Job) -> str:
    return f"{plural(len(job.other_runs), 'other run')} not shown; choose one with"


def _suppressed(job: Job) -> str:
    return f"{plural(len(job.suppressed), 'finding')} suppressed"


def _rule(rule: Rule) -> str:
    if rule.file is not None:
        return f"the comment at {file_and_line(Frame(rule.file, rule.line or 0, '', '', 'library'))}"
    return f"the tolerance {rule.tolerance:g}" if rule.tolerance else f"the pattern `{rule.pattern}`"


def _unused_patterns(job: Job) -> Iterator[str]:
    if unused := [f"`{rule.pattern}`" for rule, findings in job.whole.suppressions.items() if not findings]:
        yield f"no finding matches the ignore pattern{'s' * (len(unused) > 1)} {', '.join(unused)}"


def _endings(job: Job) -> Iterator[tuple[str, str]]:
    """What concerns few ranks comes first."""
    if job.first_failed_rank is not None and job.world_size > 1:
        yield "failed", f"rank {job.first_failed_rank} failed first{_when_failed(job)}"
    if job.restarts:
        yield "restarts", _restarts(job)
    if job.missing_ranks:
        yield "missing", f"{name_ranks(job.missing_ranks)} left no trace"
    if job.outlier_ranks:
        yield "outliers", f"{name_ranks(job.outlier_ranks)}: findings differ from those of most ranks"
    yield from _some("error", errors(job))
    doubt = "left `record()`. Whether the program caught it is unknown."
    yield from _some(
        "error", [f"{name_ranks(ranks)}: {error} {doubt}" for error, ranks in escapes(job).items()]
    )
    with_error = {member.rank for member in job.members if member.trace.identity.error}
    rest = {rank: fate for rank, fate in fates(job).items() if rank not in with_error}
    interrupted, killed = _ranks_that_are("interrupted", job), set(job.killed_ranks) - with_error
    if ranks := {rank for rank in interrupted if rest.get(rank) == "failed"}:
        yield "failed", f"{name_ranks(ranks)}: PyTorch raised at a finding, and the trace ends there"
    if ranks := {rank for rank in interrupted if rest.get(rank) == "interrupted" or rank in killed}:
        yield "interrupted", f"{name_ranks(ranks)}: {_CUT_OFF}"
    if ranks := _ranks_that_are("running", job):
        yield "running", f"{name_ranks(ranks)}: this is the trace so far"


def _restarts(job: Job) -> str:
    last = [member for member in workers(job.whole.members) if member.restart == job.restarts]
    succeeded = len({member.rank for member in last}) == job.world_size and all(
        member.trace.status == "complete"
        and not member.trace.identity.error
        and not last_raised(member.trace)
        for member in last
    )
    ending = ", and the last attempt ended with no error on any rank" * succeeded
    return f"{plural(job.restarts, 'restart')}{ending}; the findings of all attempts are shown"


def _when_failed(job: Job) -> str:
    if (member := job.first_failure) is None:
        return ""
    attempt = f" of attempt {member.restart + 1}" if job.restarts else ""
    if raised := last_raised(member.trace):
        return f", at step {max(item.last_step for item in raised)}{attempt}"
    # Any other error may have come within the last step that began, or after it.
    return f", after {plural(member.trace.steps, 'step')}{attempt}"


def _troubled_traces(job: Job) -> Iterator[tuple[str, str]]:
    for status in ("stopped", "damaged"):
        by_reason: dict[str, list[int]] = {}
        for member in job.members:
            if member.trace.status == status:
                by_reason.setdefault(member.trace.reason or "no reason recorded", []).append(member.rank)
        yield from _some(status, [f"{name_ranks(ranks)}: {reason}" for reason, ranks in by_reason.items()])
    yield from _some("unreadable", [file.error for file in job.unreadable])


def _omissions(job: Job) -> Iterator[tuple[str, str]]:
    if job.suppressed:
        yield "suppressed", f"{_suppressed(job)}:"
    hidden = [
        f"by {_rule(rule)}: {finding.kind} ({kinds.places(finding)}; {scope(finding)})"
        for rule, findings in job.suppressions.items()
        for finding in findings
    ]
    yield from _some("", hidden, _SUPPRESSIONS_LISTED)
    yield from (("unused", line) for line in _unused_patterns(job))
    if job.unchecked:
        yield "unchecked", _unchecked(job)
    if job.dropped_evidence:
        dropped = plural(job.dropped_evidence, "occurrence")
        yield "dropped", f"{dropped} of findings did not fit in the trace; raise `--max-bytes`"
    if symbols := sum(trace.dropped_symbols for trace in job.traces):
        yield "dropped", f"{plural(symbols, 'name')} of logged events did not fit; findings do not need them"
    if events := sum(trace.dropped_events for trace in job.traces):
        yield (
            "dropped",
            f"{plural(events, 'event')}, while the file system stalled; findings do not need them",
        )
    if events := sum(trace.overwritten for trace in job.traces):
        yield "ring", f"{plural(events, 'older event')} overwritten; findings do not need them"
    yield from _some("other run", [_other_run(run) for run in job.other_runs])


def _unchecked(job: Job) -> str:
    if any(trace.identity.nan or trace.identity.deep for trace in job.traces):
        what = f"{plural(job.unchecked, 'save')} or gradients could not be examined, so findings"
    else:
        what = f"{plural(job.unchecked, 'overwritten save')} could not be compared, so silent changes"
    return f"{what} may be missing"


def _other_run(run: OtherRun) -> str:
    found = f"{plural(run.findings, 'finding')} in {plural(len(run.ranks), 'rank')}"
    return f"not shown: {found}, started {utc(run.start)}, in {first_few(run.paths, 1)}"


def _some(label: str, lines: list[str], most: int = _LISTED) -> Iterator[tuple[str, str]]:
    for line in lines[:most]:
        yield label, line
    if len(lines) > most:
        yield label, f"and {len(lines) - most:,} more"
