"""Words for replicas: a finding's headline, sides and note, and how much of a job was compared."""

from collections.abc import Iterator

from torch_vprof.analysis.findings.finding import Finding
from torch_vprof.analysis.job.job import Job
from torch_vprof.analysis.job.replicas import ranks_without_replicas
from torch_vprof.reports.prose.sides import Side
from torch_vprof.reports.prose.wording import name_ranks, plural, times
from torch_vprof.trace.model import Evidence

_HOW = {
    "unreduced_gradient": "with a gradient that was not reduced",
    "gradient_update": "to the gradient, after its reduction",
}


def headline(evidence: Evidence) -> str:
    assert evidence.drift is not None and evidence.tensor is not None
    others = evidence.drift.parameters - 1
    subject = f"parameter {evidence.tensor.name}" + (f" and {others:,} more differ" if others else " differs")
    return f"{subject} between the replicas on {name_ranks(evidence.drift.group)}"


def sides(finding: Finding) -> list[Side]:
    evidence = finding.example.evidence
    assert evidence.drift is not None
    uneven = {"made": "more often on {}", "skipped": "less often on {}"}.get(evidence.drift.uneven or "", "")
    details = (
        f"by {evidence.write.op}" if evidence.write.op else "",
        _HOW.get(finding.cause or "", ""),
        uneven.format(name_ranks(finding.ranks)),
        "" if evidence.drift.certain or not finding.write.stack else "not certain",
    )
    forward = [Side("forward", finding.saved, "not through DDP")] if finding.saved.stack else []
    return [*forward, Side("written", finding.write, ", ".join(filter(None, details)))]


def note(finding: Finding) -> str:
    evidence = finding.example.evidence
    assert evidence.drift is not None
    agreed = evidence.drift.last_agreed
    when = f"{'after' if evidence.drift.at_end else 'at'} step {evidence.first_step}"
    text = f"The replicas last agreed at step {agreed}, and differed {when}."
    if agreed is None:
        text = f"The replicas differed at their first comparison, {when}."
    if evidence.drift.certain or not finding.write.stack:
        return text
    return f"{text} This is the likeliest line, but another write in that time may have parted them."


def compared(job: Job) -> str:
    counts = {member.replicas.checks for member in job.members} - {0}
    if not counts:
        return ""
    healed = any(member.replicas.healed for member in job.members)
    often = times(max(counts)) if len(counts) == 1 else f"{min(counts):,}-{max(counts):,} times"
    steps = [member.replicas.last_step for member in job.members if member.replicas.last_step is not None]
    until = f", but not all of them after step {min(steps):,}" if steps else ""
    return f"; replicas compared {often}{until}" + ", and they differed only for a while" * healed


def gaps(job: Job) -> Iterator[tuple[str, str]]:
    if ranks := {member.rank for member in job.members if member.replicas.models_left_out}:
        yield (
            "replicas",
            f"{name_ranks(ranks)}: a model's replicas were not compared. That takes audits (`--audit` on an "
            "accelerator), and the traces of two ranks that began to record at the same point.",
        )
    if ranks := ranks_without_replicas(job.members):
        yield (
            "replicas",
            f"{name_ranks(ranks)}: none were compared. That takes DDP or DTensors, this version's recorder, "
            "and a few steps.",
        )
    if count := max(member.replicas.parameters_left_out for member in job.members):
        yield "replicas", f"{plural(count, 'parameter')} could not be read, and so not be compared"
