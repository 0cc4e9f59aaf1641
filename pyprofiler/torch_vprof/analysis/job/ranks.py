"""What sets ranks apart within a job."""

from collections import Counter
from collections.abc import Iterable, Sequence

from torch_vprof import torch_facts
from torch_vprof.analysis.findings.finding import Finding
from torch_vprof.analysis.job.job import Member
from torch_vprof.trace.model import Evidence, Trace

# The world size may come from an environment variable with any value, and listing a billion missing ranks
# would exhaust memory.
_LARGEST_WORLD = 1 << 20
# The exceptions that Python and torchrun raise for a signal. They mean that the process was killed.
_SIGNALS = ("KeyboardInterrupt", torch_facts.ELASTIC_SIGNAL_ERROR.text)


def spans(numbers: Iterable[int]) -> list[tuple[int, int]]:
    """The first and the last of each run of consecutive numbers."""
    distinct = set(numbers)
    firsts = sorted(number for number in distinct if number - 1 not in distinct)
    lasts = sorted(number for number in distinct if number + 1 not in distinct)
    return list(zip(firsts, lasts, strict=True))


def format_spans(numbers: Iterable[int], between: str = "-") -> list[str]:
    return [str(first) if first == last else f"{first}{between}{last}" for first, last in spans(numbers)]


def format_ranges(ranks: Iterable[int]) -> str:
    """Write ranks as `0-616, 618-1023`."""
    return ", ".join(format_spans(ranks))


def workers(members: Sequence[Member]) -> Sequence[Member]:
    """Leave out the lone processes beside a job of several ranks, such as the parent of `mp.spawn`."""
    return [member for member in members if member.trace.identity.world_size > 1] or members


def without_failed_helpers(members: Sequence[Member]) -> list[Member]:
    """Leave out a process that failed before its first save, such as a probe, where its rank trained on."""
    trained: dict[object, list[Trace]] = {}

    def key(trace: Trace) -> object:
        return trace.identity.run_id, trace.identity.launcher_id, trace.identity.attempt, trace.identity.rank

    def is_helper(trace: Trace) -> bool:
        if trace.saves != 0 or trace.passes or trace.evidence or not trace.identity.error:
            return False
        return any(
            trace.start <= other.start + other.updated
            and (trace.identity.run_id or other.start <= trace.start)
            for other in trained.get(key(trace), ())
        )

    for member in members:
        if member.trace.passes:
            trained.setdefault(key(member.trace), []).append(member.trace)
    return [member for member in members if not is_helper(member.trace)]


def world_size(members: Sequence[Member]) -> int:
    """Give the size of the latest launch."""
    return max(workers(members), key=lambda member: member.trace.start).trace.identity.world_size


def missing_ranks(members: Sequence[Member]) -> tuple[int, ...]:
    size = world_size(members)
    if not 1 < size <= _LARGEST_WORLD:
        return ()
    present = {member.rank for member in workers(members)}
    return tuple(rank for rank in range(size) if rank not in present)


def idle_ranks(members: Sequence[Member]) -> tuple[int, ...]:
    """List the ranks that recorded no save or no backward pass, and so had nothing to find."""
    busy = {
        member.rank
        for member in workers(members)
        if member.findings or member.suppressed or (member.trace.passes and member.trace.saves != 0)
    }
    return tuple(sorted({member.rank for member in workers(members)} - busy))


def ended_by_signal(trace: Trace) -> bool:
    return (trace.identity.error or "").endswith(_SIGNALS)


def last_raised(trace: Trace) -> list[Evidence]:
    """The evidence at which PyTorch raised in the last step of the process."""
    return [item for item in trace.evidence if item.raised and item.last_step >= trace.steps - 1]


def failure_time(trace: Trace) -> int | None:
    """Give the Unix time of the error that a process did not get past, if it met one."""
    error = None if ended_by_signal(trace) else trace.identity.error
    if error is None and trace.status == "running":
        return None
    # `mp.spawn` catches its children's errors, and a launcher may kill a rank before it has unwound.
    if last := last_raised(trace):
        return trace.start + (trace.failed or max(item.last_time for item in last))
    # Any other error is timed by the process's exit, even if a backward pass raised it. A rank that fails in
    # backward only because its peer died can raise before that peer has written its last status. Timing it
    # by the raise would make the victim look like the first to fail.
    return None if error is None else trace.start + trace.updated


def first_failure(members: Sequence[Member]) -> Member | None:
    failed = [member for member in workers(members) if failure_time(member.trace) is not None]
    return min(failed, key=lambda member: (failure_time(member.trace), member.rank), default=None)


def killed_ranks(members: Sequence[Member]) -> tuple[int, ...]:
    killed, involved = set(), set()
    for member in workers(members):
        trace = member.trace
        if member.findings or failure_time(trace) is not None:
            involved.add(member.rank)
        elif trace.status == "interrupted" or ended_by_signal(trace):
            killed.add(member.rank)
    return tuple(sorted(killed - involved))


def outlier_ranks(members: Sequence[Member], findings: Sequence[Finding]) -> tuple[int, ...]:
    """List the ranks that differ from a majority that agrees in its findings."""
    found: dict[int, list[int]] = {member.rank: [] for member in members}
    for index, finding in enumerate(findings):
        for rank in finding.ranks:
            found[rank].append(index)
    usual, count = Counter(map(tuple, found.values())).most_common(1)[0]
    if 2 * count <= len(found):
        return ()
    # A trace that lost part of its run may lack a finding for that reason alone.
    unsure = {
        member.rank
        for member in members
        if member.trace.status in ("damaged", "stopped") or member.trace.dropped_evidence
    }
    return tuple(
        rank
        for rank, own in sorted(found.items())
        if tuple(own) != usual and not (rank in unsure and set(own) <= set(usual))
    )
