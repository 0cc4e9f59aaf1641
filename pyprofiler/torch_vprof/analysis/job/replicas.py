"""Compare the replicas of a job's ranks, and give each rank its part of the findings."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from torch_vprof import torch_facts
from torch_vprof.analysis.findings.drift import Comparison, Culprit, find_culprit, hashes
from torch_vprof.analysis.findings.example import Example
from torch_vprof.analysis.findings.finding import Finding, Share
from torch_vprof.analysis.findings.locations import locate
from torch_vprof.analysis.findings.merge import merge, sorted_tensors
from torch_vprof.analysis.findings.stacks import Stack, runs
from torch_vprof.analysis.findings.suppress import split
from torch_vprof.analysis.job.job import Member, ReplicaCoverage
from torch_vprof.trace.model import Drift, Evidence, Moment, ReplicaCheck, TensorInfo, Values

# Replicas that were averaged once may go this many times as long before they are again.
_PATIENCE = 4


class _Episode(NamedTuple):
    """A run of comparisons at which a parameter differed."""

    agreed: Comparison | None
    differed: list[Comparison]
    healed: Comparison | None


def with_drift(members: Sequence[Member], ignore: Sequence[str]) -> list[Member]:
    found: defaultdict[str, list[Finding]] = defaultdict(list)  # by path, as is the coverage
    coverage: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for by_rank, checks in _replica_sets(members):
        comparisons = _comparisons(by_rank, checks)
        names = dict.fromkeys(
            name for each in comparisons for check in each.distinct for name in check.set.names
        )
        episodes = _all_episodes(list(names), comparisons)
        drifts = {name: own[-1] for name, own in episodes.items() if _is_drift(name, own)}
        counted = Counter(rank for each in comparisons for rank in each.checks)
        last = comparisons[-1] if comparisons else None
        unread = sum(not hashes(last.first, last.first.samples, name) for name in names) if last else 0
        for rank, member in by_rank.items():
            own = coverage[member.trace.path]
            own.update(checks=counted[rank], models_left_out=not counted[rank], parameters_left_out=unread)
            own.update(healed=len(episodes) - len(drifts))
        for rank, finding in _findings(drifts, by_rank):
            found[by_rank[rank].trace.path].append(finding)

    def updated(member: Member) -> Member:
        member = replace(member, replicas=ReplicaCoverage(**coverage[member.trace.path]))
        if member.trace.path not in found:
            return member
        kept, suppressed = split(merge(found[member.trace.path]), ignore)
        return replace(
            member, findings=(*member.findings, *kept), suppressed=(*member.suppressed, *suppressed)
        )

    return [updated(member) if member.trace.path in coverage else member for member in members]


def _replica_sets(
    members: Sequence[Member],
) -> Iterator[tuple[dict[int, Member], dict[int, list[ReplicaCheck]]]]:
    """The traces of one model in one launch. One command may launch a job twice, so they must overlap."""
    alike: defaultdict[object, list[tuple[Member, list[ReplicaCheck]]]] = defaultdict(list)
    for member in sorted(members, key=lambda member: member.trace.start):
        who = member.trace.identity
        by_set: defaultdict[object, list[ReplicaCheck]] = defaultdict(list)
        for check in member.trace.replicas.checks:
            by_set[check.set.id or member.trace.path].append(check)
        for key, checks in by_set.items():
            alike[member.restart, who.launcher_id, who.rendezvous, who.world_size, key].append(
                (member, checks)
            )
    for entries in alike.values():
        launches: list[list[tuple[Member, list[ReplicaCheck]]]] = []
        end = -1
        for member, checks in entries:
            launches += [[]] if member.trace.start > end else []
            launches[-1].append((member, checks))
            end = max(end, member.trace.start + member.trace.updated)
        for launch in launches:
            processes = {(member.rank, member.trace.identity.pid) for member, _ in launch}
            is_one_job = len(processes) == len({rank for rank, _ in processes})
            for part in [launch] if is_one_job else [[entry] for entry in launch]:
                # Nested recordings of one process have the same checks.
                part.sort(key=lambda entry: (entry[0].rank, len(entry[1])))
                yield {member.rank: member for member, _ in part}, {member.rank: own for member, own in part}


def _comparisons(by_rank: dict[int, Member], checks: dict[int, list[ReplicaCheck]]) -> list[Comparison]:
    moments: defaultdict[object, dict[int, ReplicaCheck]] = defaultdict(dict)
    for rank, own in checks.items():
        for check in own:
            if check.samples[0].parameters.strip(b"\0"):
                moments[check.collectives, check.phase, check.phase == "local" and check.digest][rank] = check
    lines = {rank: member.trace.replicas.lines for rank, member in by_rank.items()}
    comparisons = [Comparison(each, lines) for each in moments.values() if len(each) > 1]
    comparisons = [each for each in comparisons if len(each.distinct) == 1 or _is_fair(each) or _agrees(each)]

    def order(each: Comparison) -> tuple[int, bool, int, bool]:
        return (
            each.first.collectives,
            each.first.phase != "synchronised",
            each.first.round,
            each.first.phase == "final",
        )

    return sorted(comparisons, key=order)


def _is_fair(comparison: Comparison) -> bool:
    """After training, a rank may load, convert or tune its model. It may also have stopped early."""
    return comparison.first.phase != "final" or (
        len({(check.round, check.digest) for check in comparison.checks.values()}) == 1
        and all(writer.optimizer for writes in comparison.writes.values() for writer in writes.latest)
    )


def _agrees(comparison: Comparison) -> bool:
    return not any(map(comparison.differs, comparison.first.set.names))


def _all_episodes(names: list[str], comparisons: list[Comparison]) -> dict[str, list[_Episode]]:
    if all(len(each.distinct) == 1 for each in comparisons):
        return {}
    return {name: episodes for name in names if (episodes := list(_episodes(name, comparisons)))}


def _episodes(name: str, comparisons: list[Comparison]) -> Iterator[_Episode]:
    agreed = None
    differed: list[Comparison] = []
    for comparison in comparisons:
        differs = comparison.differs(name)
        if differs:
            differed.append(comparison)
        # That the others agree says nothing of a rank that has left.
        elif differs is False and (not differed or differed[-1].checks.keys() <= comparison.checks.keys()):
            if differed:
                yield _Episode(agreed, differed, comparison)
            agreed, differed = comparison, []
    if differed:
        yield _Episode(agreed, differed, None)


def _is_drift(name: str, episodes: list[_Episode]) -> bool:
    *earlier, last = episodes
    if last.healed:
        return False
    # Weights that were perturbed for this one pass would have been put back before the update.
    (only, *more), unfinished = last.differed, last.differed[0].first.phase != "final"
    if not more and unfinished and all(len(check.samples) == 1 for check in only.checks.values()):
        return False
    return not any(_will_heal(name, healed, last) for healed in earlier[-_PATIENCE:])


def _will_heal(name: str, earlier: _Episode, last: _Episode) -> bool:
    """Local SGD parts its replicas in the same way again and again, and a recording may end between."""
    assert earlier.healed is not None
    then, now = (find_culprit(name, each.agreed, each.differed[0]) for each in (earlier, last))
    if then.cause != now.cause or (then.cause != "unreduced_gradient" and then.writer != now.writer):
        return False
    period = earlier.healed.first.round - (earlier.agreed or earlier.differed[0]).first.round
    since = last.agreed or earlier.healed
    if last.differed[-1].first.round - since.first.round <= _PATIENCE * period:
        return True

    def writers(start: Comparison, end: Comparison) -> set[object]:
        return {
            writer.place
            for rank in start.checks.keys() & end.checks.keys()
            for writer, counts in end.writes[rank].counts.items()
            if not writer.gradient and counts != start.writes[rank].counts.get(writer)
        }

    healers = writers(earlier.differed[-1], earlier.healed) - {then.writer and then.writer.place}
    return not healers or bool(healers & writers(since, last.differed[-1]))


def _findings(drifts: dict[str, _Episode], by_rank: dict[int, Member]) -> Iterator[tuple[int, Finding]]:
    culprits = {name: find_culprit(name, each.agreed, each.differed[0]) for name, each in drifts.items()}
    groups: dict[object, list[str]] = {}
    for name in sorted(
        drifts, key=lambda name: (drifts[name].differed[0].first.round, not culprits[name].certain)
    ):
        culprit = culprits[name]
        key = culprit.cause, culprit.writer and culprit.writer.place
        # A difference in one parameter can spread to the others, where no reduction evens their gradients.
        is_own = culprit.certain and (culprit.uneven or drifts[name].differed[0].first.set.ddp)
        groups.setdefault(key if is_own or key in groups else next(iter(groups), key), []).append(name)
    for names in groups.values():
        culprit, (agreed, differed, _) = culprits[names[0]], drifts[names[0]]
        own = [name for name in names if culprits[name].cause == culprit.cause]
        ranks = sorted(
            {rank for name in own if culprits[name].certain for rank in culprits[name].ranks}
            | {*culprit.ranks}
        )
        tensors = sorted_tensors(TensorInfo(name, "parameter", None, None, None) for name in names)
        for rank in ranks:
            steps = [each.checks[rank].step for each in differed if rank in each.checks] or [
                differed[0].first.step
            ]
            last_agreed = agreed.checks.get(rank, agreed.first).step if agreed else None
            drift = Drift(
                last_agreed,
                differed[0].first.set.ranks,
                len(names),
                culprit.certain,
                culprit.uneven,
                differed[0].first.set.ddp,
                not (culprit.writer and culprit.writer.unreduced),
            )
            evidence = _evidence(culprit, tensors[0], drift, steps)
            saved, write = locate(evidence.saved.stack), locate(evidence.write.stack)
            example = Example(evidence, culprit.cause, saved, write, rank, by_rank[rank].trace.identity.torch)
            yield (
                rank,
                Finding(example, (Share(rank, len(steps), steps[0], steps[-1]),), tensors, (), (), False),
            )


def _evidence(culprit: Culprit, tensor: TensorInfo, drift: Drift, steps: list[int]) -> Evidence:
    line = culprit.writer.line if culprit.writer else None
    bypassed = line is not None and drift.ddp and culprit.cause == "unreduced_gradient"
    return Evidence(
        kind="replica_drift",
        raised=False,
        node=None,
        role=None,
        needed=(),
        tensor=tensor,
        saved=Moment(_model_call(line.forward) if line and bypassed else ()),
        write=Moment(line.stack, op=line.op) if line else Moment(),
        read=Moment(),
        later=(),
        checkpoint=None,
        hooked=False,
        recomputed=False,
        approximate=False,
        updated=False,
        values=Values(),
        count=len(steps),
        first_step=steps[0],
        last_step=steps[-1],
        last_time=0,
        sampled=True,
        drift=drift,
    )


def _model_call(stack: Stack) -> Stack:
    """Up to the call of the outermost module, which should have been one of the wrapper."""
    calls = (index for index, frame in enumerate(stack) if runs(frame, torch_facts.MODULE_ENTRY))
    return stack[: next(calls, len(stack))]
