"""The uncaught exceptions that ended ranks, and whether a finding explains each."""

import re

from torch_vprof.analysis.job.job import Job, Member
from torch_vprof.analysis.job.ranks import ended_by_signal, last_raised
from torch_vprof.reports.prose.kinds import kinds_that_raise
from torch_vprof.reports.prose.wording import name_ranks

_STRICT_ERROR = "FindingError"


def errors(job: Job) -> list[str]:
    """One line for each error. That of the first rank to fail leads, as the rest may be its echo."""
    alike: dict[object, list[Member]] = {}
    for member in sorted(job.members, key=lambda member: member.rank != job.first_failed_rank):
        identity = member.trace.identity
        if identity.error:
            # An older release kept the whole line, where each peer of a dead rank has another address.
            words = re.sub(r"[0-9]+", "0", identity.message or "")
            details = (words, identity.error_place) if is_unexplained(member) else None
            alike.setdefault((identity.error, details), []).append(member)
    return [_describe(members, job) for members in alike.values()]


def escapes(job: Job) -> dict[str, set[int]]:
    """The errors that left `record()` in children that were not seen to end by an error, with their ranks."""
    found: dict[str, set[int]] = {}
    for member in job.members:
        identity = member.trace.identity
        if identity.escaped and not identity.error and member.trace.status != "running":
            found.setdefault(identity.escaped, set()).add(member.rank)
    return found


def is_unexplained(member: Member) -> bool:
    """Tell whether the process ended in an error that was not raised for one of its findings."""
    trace = member.trace
    if trace.identity.error is None or ended_by_signal(trace):
        return False
    if trace.identity.error == _STRICT_ERROR and any(
        finding.let_pass for finding in (*member.findings, *member.suppressed)
    ):
        return False
    if trace.identity.message is None:  # an older release kept only the type
        return not last_raised(trace)
    raised = {finding.kind for finding in (*member.findings, *member.suppressed) if finding.raised}
    return not raised & kinds_that_raise(trace.identity.message)


def _describe(members: list[Member], job: Job) -> str:
    first, ranks = members[0], {member.rank for member in members}
    identity = first.trace.identity
    text = f"{name_ranks(ranks)} ended with {identity.error}"
    if not is_unexplained(first):
        return text + ", which a strict recording raises at a finding" * (identity.error == _STRICT_ERROR)
    if identity.message:
        same = all(member.trace.identity.message == identity.message for member in members)
        whose = "" if same else f", on rank {first.rank}"
        text += f'{whose}: "{identity.message}"'
    if identity.error_place:
        text += f" at {identity.error_place}"
    doubt = ""
    if last_raised(first.trace):  # a framework may catch PyTorch's error and raise one of its own
        doubt = ", but it may follow from one that a finding raised"
    elif job.first_failed_rank is not None and job.first_failed_rank not in ranks:
        doubt = f", but it may follow from the failure of rank {job.first_failed_rank}"
    return f"{text}. This tool does not explain that error{doubt}."
