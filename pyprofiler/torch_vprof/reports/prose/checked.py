"""What ran and how much of it was checked, without which "No findings" would say little."""

from collections.abc import Iterable, Iterator, Sequence

from torch_vprof.analysis.job.blind_spots import blind_spots
from torch_vprof.analysis.job.job import Job
from torch_vprof.analysis.job.ranks import idle_ranks, workers
from torch_vprof.reports.prose import replicas
from torch_vprof.reports.prose.blind_spots import describe
from torch_vprof.reports.prose.wording import first_few, name_ranks, plural, utc
from torch_vprof.trace.model import Trace

_NAMED = 3


def what_ran(job: Job) -> str:
    identities = [member.trace.identity for member in workers(job.members)]
    commands = list(dict.fromkeys(identity.command for identity in identities if identity.command))
    command = f"`{commands[0]}`" if commands else "an unknown command"
    others = f" and {plural(len(commands) - 1, 'other command')}" if len(commands) > 1 else ""
    hosts = _few(identity.host for identity in identities) or "an unknown host"
    torch = _few(identity.torch for identity in identities) or "unknown"
    start = utc(min(trace.start for trace in job.traces))
    return f"{command}{others} on {hosts}, with torch {torch}, started {start}"


def what_was_checked(job: Job) -> str:
    counted = [trace for trace in job.traces if trace.saves is not None]
    unknown = "an unknown number of saves, writes and blind spots"
    if not counted:
        return f"{unknown}: an older release, which did not count them, made the trace"
    saves, writes = sum(trace.saves or 0 for trace in counted), sum(trace.writes or 0 for trace in counted)
    in_all = f" in {len(counted):,} traces" * (len(counted) > 1)
    text = f"{plural(saves, 'save')} and {plural(writes, 'write')}{in_all}; {_audits(counted)}"
    text += replicas.compared(job)
    if older := [trace.identity.rank for trace in job.traces if trace.saves is None]:
        text += f"; {unknown} on {name_ranks(older)}"
    return text


def why_idle(job: Job) -> str:
    idle = set(idle_ranks(job.members))
    traces = [trace for trace in job.traces if trace.identity.rank in idle]
    if all(trace.saves == 0 for trace in traces):
        return "no save for backward was recorded"
    if all(trace.passes == 0 for trace in traces):
        return "no backward pass was recorded"
    return "no save for backward, or no backward pass, was recorded"


def gaps(job: Job) -> Iterator[tuple[str, str]]:
    if idle := idle_ranks(job.members):
        failed = {trace.identity.rank for trace in job.traces if trace.identity.error}
        remedy = " The recording must cover a forward with gradients on, and its backward."
        remedy = "" if failed.issuperset(idle) else remedy
        yield "idle", f"{name_ranks(idle)}: {why_idle(job)}, so nothing was checked.{remedy}"
    yield from replicas.gaps(job)
    for spot in blind_spots(job.traces):
        yield "blind spot", describe(spot)


def _audits(traces: Sequence[Trace]) -> str:
    """Of one trace, as the title's steps are. Audits go by backward passes, also where steps are marked."""
    trained = [trace for trace in traces if trace.passes] or traces
    audited, passes = {trace.audited_steps or 0 for trace in trained}, {trace.passes for trace in trained}
    nouns = (
        ("step", "steps")
        if all(t.steps == t.passes for t in trained)
        else ("backward pass", "backward passes")
    )
    each = " in each that trained" if len(trained) < len(traces) else " in each" * (len(traces) > 1)
    return f"{_between(audited)} of {_between(passes)} {nouns[passes != {1}]} audited{each}"


def _between(counts: set[int]) -> str:
    return f"{min(counts):,}" + f"-{max(counts):,}" * (len(counts) > 1)


def _few(names: Iterable[str | None]) -> str:
    return first_few(list(dict.fromkeys(filter(None, names))), _NAMED)
