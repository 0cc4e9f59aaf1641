"""Compare the replicas of a job's ranks, and give each rank its part of the findings."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from torch_vprof import torch_facts
from torch_vprof.analysis.findings.drift import Comparison, Culprit, Writer, find_culprit, hashes
from torch_vprof.analysis.findings.example import Example
from torch_vprof.analysis.findings.finding import Finding, Share
from torch_vprof.analysis.findings.locations import locate
from torch_vprof.analysis.findings.merge import merge, sorted_tensors
from torch_vprof.analysis.findings.stacks import Stack, passes_through, runs
from torch_vprof.analysis.findings.suppress import split
from torch_vprof.analysis.job.job import Member, ReplicaCoverage
from torch_vprof.trace.model import Drift, Evidence, Moment, ReplicaCheck, TensorInfo, Trace, Values

# Replicas that were averaged once may go this many times as long before they are again.
_PATIENCE = 4


@dataclass
class _Episode:
    """A run of comparisons at which a parameter differed."""

    name: str
    agreed: Comparison | None
    widest: Comparison  # the first of those with the most ranks
    differed: list[Comparison]
    healed: Comparison | None

    @cached_property
    def culprit(self) -> Culprit:
        culprit = find_culprit(self.name, self.agreed, self.widest)
        # A parameter that was put in after wrapping differs from the start, and is never reduced either.
        if culprit.writer is None and self.widest.first.set.ddp and self.widest is not self.differed[-1]:
            later = find_culprit(self.name, self.widest, self.differed[-1])
            return later._replace(certain=False) if later.cause == "unreduced_gradient" else culprit
        return culprit


def with_drift(members: Sequence[Member], ignore: Sequence[str]) -> list[Member]:
    found: defaultdict[str, list[Finding]] = defaultdict(list)  # by path, as is the coverage
    coverage: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for by_rank, checks in _replica_sets(members):
        comparisons = _comparisons(by_rank, checks)
        names = dict.fromkeys(name for each in comparisons for name in each.first.set.names)
        unequal = names if any(len(each.distinct) > 1 for each in comparisons) else ()
        episodes = [own for name in unequal if (own := list(_episodes(name, comparisons)))]
        drifts = list(filter(None, map(_drift, episodes)))
        for group in _by_line(drifts):
            for finding in _findings(group, by_rank):
                found[by_rank[finding.example.rank].trace.path].append(finding)
        counted = Counter(rank for each in comparisons for rank in each.checks)
        unread = sum(
            not any(hashes(each.first, each.first.samples, name) for each in comparisons) for name in names
        )
        for rank, member in by_rank.items():
            own_coverage = coverage[member.trace.path]
            own_coverage.update(checks=counted[rank], models_left_out=not counted[rank])
            own_coverage.update(healed=len(episodes) - len(drifts), parameters_left_out=unread)
            last = next((each.checks[rank] for each in reversed(comparisons) if rank in each.checks), None)
            if last and last.phase != "final":
                own_coverage["last_step"] = min(last.step, own_coverage.get("last_step", last.step))

    def updated(member: Member) -> Member:
        member = replace(member, replicas=ReplicaCoverage(**coverage[member.trace.path]))
        if member.trace.path not in found:
            return member
        kept, suppressed = split(merge(found[member.trace.path]), ignore)
        return replace(
            member, findings=(*member.findings, *kept), suppressed=(*member.suppressed, *suppressed)
        )

    return [updated(member) if member.trace.path in coverage else member for member in members]


def ranks_without_replicas(members: Sequence[Member]) -> set[int]:
    """The ranks that trained as part of a larger job, and have no check of any replica."""
    trained = {
        member.rank
        for member in members
        if member.trace.identity.world_size > 1 and _has_trained(member.trace)
    }
    return trained - {member.rank for member in members if member.trace.replicas.checks}


def _has_trained(trace: Trace) -> bool:
    """No check is due before the first backward pass has ended."""
    return trace.passes > 1 or (trace.passes == 1 and trace.status == "complete" and not trace.failed)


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

    def order(each: Comparison) -> tuple[int, bool, int, bool]:
        return (
            each.first.collectives,
            each.first.phase != "synchronised",
            each.first.round,
            each.first.phase == "final",
        )

    kept: list[Comparison] = []
    for each in sorted(comparisons, key=order):
        if len(each.distinct) == 1 or _is_fair(each, kept) or _agrees(each):
            kept.append(each)
    return kept


def _is_fair(comparison: Comparison, earlier: list[Comparison]) -> bool:
    """After training, a rank may load, convert or tune its model. It may also have stopped early.

    So the last comparison counts only where all ranks have since made the same writes, and those are the
    training loop's: an optimizer's, or those of a line that also wrote between the two comparisons before.
    """
    if comparison.first.phase != "final":
        return True
    in_loop = {writer.place for writer in _writers(*earlier[-2:])} if len(earlier) > 1 else set()
    latest = {writer for writes in comparison.writes.values() for writer in writes.latest}
    moments = {(check.samples[0].after, check.digest) for check in comparison.checks.values()}
    return len(moments) == 1 and all(writer.optimizer or writer.place in in_loop for writer in latest)


def _agrees(comparison: Comparison) -> bool:
    return not any(map(comparison.differs, comparison.first.set.names))


def _episodes(name: str, comparisons: list[Comparison]) -> Iterator[_Episode]:
    agreed: list[Comparison] = []
    differed: list[Comparison] = []

    def episode(healed: Comparison | None) -> _Episode:
        # Some ranks make checks of their own, and those say nothing of the others.
        widest = max(differed, key=lambda each: len(each.checks))
        before = (each for each in reversed(agreed) if widest.checks.keys() <= each.checks.keys())
        return _Episode(name, next(before, None), widest, differed, healed)

    for comparison in comparisons:
        differs = comparison.differs(name)
        if differs:
            differed.append(comparison)
        elif differs is False and all(each.checks.keys() <= comparison.checks.keys() for each in differed):
            if differed:
                yield episode(comparison)
            agreed.append(comparison)
            differed = []
    if differed:
        yield episode(None)


def _drift(episodes: list[_Episode]) -> _Episode | None:
    """The episode to report, if any."""
    for each in episodes:
        # `Join` hides at the end of each epoch that it has left the optimizers with different states.
        healers = _writers(each.differed[-1], each.healed) if each.healed else ()
        is_join = any(passes_through(writer.line.stack, torch_facts.DDP_JOIN_BROADCAST) for writer in healers)
        if is_join and each.culprit.cause == "optimizer_step":
            return each
    *earlier, last = episodes
    # Weights that were perturbed for one pass would have been put back before its update.
    is_unfinished = len(last.differed) == 1 and last.widest.first.phase != "final"
    if last.healed or (is_unfinished and all(len(each.samples) == 1 for each in last.widest.checks.values())):
        return None
    return None if any(_will_heal(each, last) for each in earlier[-_PATIENCE:]) else last


def _will_heal(earlier: _Episode, last: _Episode) -> bool:
    """Local SGD parts its replicas in the same way again and again, and a recording may end in between."""
    assert earlier.healed is not None
    then, now = earlier.culprit, last.culprit
    if then.cause != now.cause or (then.cause != "unreduced_gradient" and then.writer != now.writer):
        return False
    period = earlier.healed.first.round - (earlier.agreed or earlier.widest).first.round
    since = last.agreed or earlier.healed
    if last.differed[-1].first.round - since.first.round <= _PATIENCE * period:
        return True
    healers = {each.place for each in _writers(earlier.differed[-1], earlier.healed)}
    healers -= {then.writer.place} if then.writer else set()
    return not healers or any(each.place in healers for each in _writers(since, last.differed[-1]))


def _writers(start: Comparison, end: Comparison) -> set[Writer]:
    """Those that wrote to a parameter in between."""
    return {
        writer
        for rank in start.checks.keys() & end.checks.keys()
        for writer, counts in end.writes[rank].counts.items()
        if not writer.gradient and counts != start.writes[rank].counts.get(writer)
    }


def _by_line(drifts: Iterable[_Episode]) -> Iterable[list[_Episode]]:
    groups: dict[object, list[_Episode]] = {}
    for each in sorted(drifts, key=lambda each: (each.differed[0].first.round, not each.culprit.certain)):
        culprit = each.culprit
        key = culprit.cause, culprit.writer and culprit.writer.place
        # A difference in one parameter spreads to the others, where no reduction evens their gradients.
        stands_alone = culprit.certain and (culprit.uneven or each.widest.first.set.ddp)
        groups.setdefault(key if stands_alone or key in groups else next(iter(groups), key), []).append(each)
    return groups.values()


def _findings(episodes: list[_Episode], by_rank: dict[int, Member]) -> Iterator[Finding]:
    """One for each rank that differs."""
    first, culprit = episodes[0], episodes[0].culprit
    alike = (each.culprit for each in episodes if each.culprit.writer == culprit.writer)
    tensors = sorted_tensors(TensorInfo(each.name, "parameter", None, None, None) for each in episodes)
    drift = Drift(
        None,
        first.widest.first.set.ranks,
        len(tensors),
        culprit.certain,
        culprit.uneven,
        first.widest.first.set.ddp,
        not (culprit.writer and culprit.writer.unreduced),
        first.differed[0].first.phase == "final",
    )
    for rank in sorted({rank for each in alike for rank in each.ranks}):
        steps = sorted({each.checks.get(rank, each.first).step for each in first.differed})
        agreed = first.agreed.checks.get(rank, first.agreed.first).step if first.agreed else None
        evidence = _evidence(culprit, tensors[0], drift._replace(last_agreed=agreed), steps)
        saved, write = locate(evidence.saved.stack), locate(evidence.write.stack)
        example = Example(evidence, culprit.cause, saved, write, rank, by_rank[rank].trace.identity.torch)
        yield Finding(example, (Share(rank, len(steps), steps[0], steps[-1]),), tensors, (), (), False)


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
