"""How each rank ended, in one word, so that no two parts of a report can disagree on it."""

from typing import Literal

from torch_vprof.analysis.job.job import Job
from torch_vprof.analysis.job.ranks import ended_by_signal, failure_time, workers
from torch_vprof.trace.model import Status, Trace

Fate = Status | Literal["failed first", "failed", "killed", "no trace"]


def fates(job: Job) -> dict[int, Fate]:
    """A rank with several traces has the fate of the one that failed, or else of its latest."""
    found: dict[int, Fate] = {}
    for member in workers(job.members):
        if found.get(member.rank) != "failed":
            found[member.rank] = _fate(member.trace)
    for member in job.members:  # a lone process beside the job, whose rank has no other trace
        found.setdefault(member.rank, _fate(member.trace))
    if job.first_failed_rank in found:
        found[job.first_failed_rank] = "failed first" if job.world_size > 1 else "failed"
    if job.rank is None:
        found.update(dict.fromkeys(job.missing_ranks, "no trace"))
    return found


def _fate(trace: Trace) -> Fate:
    if ended_by_signal(trace):
        return "killed"
    # A launcher may kill a rank before the error that PyTorch raised has unwound.
    if trace.identity.error or (trace.status == "interrupted" and failure_time(trace) is not None):
        return "failed"
    return trace.status
