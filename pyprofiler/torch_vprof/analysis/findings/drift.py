"""Why one parameter came to differ between ranks, from the checks on either side of that.

csrc/values/replicas.h says what a check holds. Hashes prove that the replicas differ, but between two checks
there are only counts of writes. So the line is chosen by the strongest evidence there is, and is called
certain only if nothing else that was seen could have done it.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from torch_vprof import torch_facts
from torch_vprof.analysis.findings.causes import is_optimizer_step
from torch_vprof.analysis.findings.locations import locate
from torch_vprof.analysis.findings.stacks import passes_through
from torch_vprof.trace.model import ReplicaCheck, ReplicaLine, ReplicaSample
from torch_vprof.trace.records import BadRecord
from torch_vprof.trace.replicas import writes_of

Lines = Mapping[int, ReplicaLine]


@dataclass(frozen=True)
class Writer:
    """The lines that a report would name alike, with one of them."""

    place: tuple[str, int, str, int]
    gradient: bool
    optimizer: bool
    unreduced: bool
    line: ReplicaLine = field(compare=False)


class Writes(NamedTuple):
    counts: dict[Writer, list[int]]  # so far, by parameter
    latest: set[Writer]  # wrote since the last pass


@dataclass(eq=False)
class Comparison:
    """The checks that two or more ranks made at one moment."""

    checks: dict[int, ReplicaCheck]
    lines: Mapping[int, Lines]  # by rank

    @cached_property
    def first(self) -> ReplicaCheck:
        return min(self.checks.values(), key=lambda check: check.round)

    @cached_property
    def distinct(self) -> list[ReplicaCheck]:
        alike = {tuple(each.parameters for each in check.samples): check for check in self.checks.values()}
        return list(alike.values())

    @cached_property
    def writes(self) -> dict[int, Writes]:
        """Ranks that wrote alike share one object."""
        known: dict[object, Writes] = {}
        by_rank = {}
        for rank, check in self.checks.items():
            key = check.writes, check.round, len(check.set.names), tuple(self.lines[rank].items())
            by_rank[rank] = known[key] = known.get(key) or _writes(check, self.lines[rank])
        return by_rank

    def differs(self, name: str) -> bool | None:
        """Values that agree at any point of the step were only perturbed. None where it is not known."""
        known = [own for check in self.distinct if (own := hashes(check, check.samples, name))]
        if len(known) < min(2, len(self.distinct)):
            return None
        return not set.intersection(*known)

    def gradient_cause(self, name: str) -> str | None:
        """What made the gradients differ that the next update used; "" if they did not, None if unknown."""
        updates = [(check, update) for check in self.checks.values() if (update := _update(check))]
        if len(updates) < len(self.checks) or len({update.after for _, update in updates}) > 1:
            return None
        used = {_hash(check, update.gradients, name) for check, update in updates}
        if used == {0}:
            return None
        if len(used) == 1:
            return ""
        reduced = {_hash(check, check.samples[0].gradients, name) for check, _ in updates}
        return "unreduced_gradient" if len(reduced) > 1 else "gradient_update"

    def survived_optimizer(self, name: str) -> bool | None:
        """Whether the values agreed when the next line wrote, after the optimizer. None if no line did."""
        after = set()
        for check in self.checks.values():
            samples = zip(check.samples, check.samples[1:], strict=False)
            later = [sample for before, sample in samples if before.optimizer and not sample.optimizer]
            if not later:
                return None
            after |= hashes(check, later[:1], name)
        return len(after) == 1


class Culprit(NamedTuple):
    cause: str
    writer: Writer | None
    ranks: tuple[int, ...]
    certain: bool
    uneven: str | None = None  # "made" or "skipped", where those ranks alone did


def hashes(check: ReplicaCheck, samples: Iterable[ReplicaSample], name: str) -> set[int]:
    return {_hash(check, sample.parameters, name) for sample in samples} - {0}


def find_culprit(name: str, agreed: Comparison | None, differed: Comparison) -> Culprit:
    before, since = _counts(name, agreed, differed)
    writers = [writer for writer, counts in since.items() if any(counts.values())]
    updates = [writer for writer in writers if not writer.gradient]
    steps = [writer for writer in updates if writer.optimizer] or updates
    others = [writer for writer in updates if not writer.optimizer]
    on_gradient = [writer for writer in writers if writer.gradient and not writer.optimizer]
    # Clipping gives equal gradients the same result, unless its norm includes one that is not replicated.
    on_gradient.sort(key=lambda writer: passes_through(writer.line.stack, torch_facts.GRADIENT_CLIPPING))
    ranks, is_ddp = _minority(name, differed), differed.first.set.ddp
    early, late = agreed.gradient_cause(name) if agreed else None, differed.gradient_cause(name)
    # A job that reduces its gradients by hand has no synchronised pass.
    is_by_hand = (
        differed.first.phase != "synchronised" and agreed is not None and agreed.first.phase == "local"
    )
    unreduced = [
        writer for writer in steps if writer.unreduced and is_ddp and not (is_by_hand and early is not None)
    ]

    def among(cause: str, candidates: list[Writer], certain: bool = True) -> Culprit:
        writer = next(iter(candidates), None)
        certain = certain and len({each.place for each in candidates}) == 1
        return Culprit(cause if writer else "unknown", writer, ranks or tuple(differed.checks), certain)

    def by_gradient(cause: str) -> Culprit:
        # A local pass after the synchronised one adds to the gradient too.
        if cause == "unreduced_gradient" or unreduced:
            return among("unreduced_gradient", unreduced or steps)
        # Without a line, `.grad` was assigned. The step is where that took effect.
        return among(cause, on_gradient or steps, certain=bool(on_gradient))

    # DDP averages whatever the weights are. Other replicated gradients differ once the weights do.
    if steps and "unreduced_gradient" in (early, late if is_ddp and agreed else None):
        # DDP reduces memory, so a rank that alone has changed a parameter's layout gets a shuffled gradient.
        if is_ddp and not unreduced and (assigned := _uneven_assignments(since, before)):
            return _by_counts(assigned, ranks)._replace(certain=False)
        return by_gradient("unreduced_gradient")
    uneven = _uneven(since, before, ranks)
    if uneven and (not early or uneven[0][0].gradient):
        return _by_counts(uneven, ranks)
    if early or unreduced:
        return by_gradient(early or "unreduced_gradient")

    # The update after the last check that agreed was watched. If it is the only one, it tells.
    is_next = agreed is not None and differed.first.round == agreed.first.round + 1
    survived = agreed.survived_optimizer(name) if agreed else None
    if survived is False and steps:
        return among("optimizer_step", steps, certain=early == "")
    if others and (not agreed or (is_next and survived)):
        return among("parameter_update", others)
    is_watched = is_next and early == ""
    new = [each for each in others + ([] if is_watched else on_gradient) if each not in before]
    if new and not (late and new[0].gradient):
        return among(_cause(new[0]), new, certain=False)
    if late and steps and not is_watched:
        on_gradient.sort(key=lambda writer: writer in before)
        return by_gradient(late)
    return among(_cause(steps[0]) if steps else "unknown", steps, certain=False)


def _by_counts(uneven: list[tuple[Writer, dict[int, int]]], ranks: tuple[int, ...]) -> Culprit:
    writer, counts = uneven[0]
    most = max(counts.values())
    # A step, or a write that all ranks make often, is missed by some. Any other is made by some.
    is_skipped = writer.optimizer or 2 * min(counts.values()) > most
    odd = ranks or tuple(rank for rank, own in counts.items() if (own < most) == is_skipped)
    how = "skipped" if all(counts.get(rank, 0) < most for rank in odd) else "made"
    suspects = {each.place for each, _ in uneven if each.gradient <= writer.gradient}
    return Culprit(_cause(writer), writer, odd, len(suspects) == 1 and bool(writer.line.stack), how)


_ByRank = dict[Writer, dict[int, int]]


def _counts(name: str, agreed: Comparison | None, differed: Comparison) -> tuple[_ByRank, _ByRank]:
    """The writes up to the check that agreed, and those since."""
    before: _ByRank = {}
    since: _ByRank = {}
    ranks = [rank for rank in differed.checks if agreed is None or rank in agreed.checks]
    for comparison, sign in ((differed, 1), (agreed, -1)):
        for rank in ranks if comparison else ():
            assert comparison is not None
            index = comparison.checks[rank].set.names.get(name)
            for writer, counts in comparison.writes[rank].counts.items():
                if index is not None and counts[index]:
                    if writer not in since:
                        since[writer] = dict.fromkeys(ranks, 0)
                    since[writer][rank] += sign * counts[index]
                    if sign < 0:
                        before.setdefault(writer, {})[rank] = counts[index]
    return before, since


def _uneven(since: _ByRank, before: _ByRank, ranks: tuple[int, ...]) -> list[tuple[Writer, dict[int, int]]]:
    """The lines that did not write equally often on all ranks, the likeliest first.

    One that had done so before, while the replicas stayed equal, is harmless: it is undone, or it is how a
    sharded optimizer works.
    """
    joined: _ByRank = {}
    harmless = set()
    for writer, counts in since.items():
        same = next((each for each in joined if _is_same_line(each, writer)), writer)
        joined[same] = {rank: own + joined.get(same, {}).get(rank, 0) for rank, own in counts.items()}
        if writer in before and len({before[writer].get(rank, 0) for rank in counts}) > 1:
            harmless.add(same)

    def doubt(entry: tuple[Writer, dict[int, int]]) -> tuple[bool, bool]:
        writer, counts = entry
        odd = {counts.get(rank) for rank in ranks}
        return writer.gradient, any(own in odd for rank, own in counts.items() if rank not in ranks)

    found = [entry for entry in joined.items() if len(set(entry[1].values())) > 1]
    return sorted((entry for entry in found if entry[0] not in harmless), key=doubt)


def _uneven_assignments(since: _ByRank, before: _ByRank) -> list[tuple[Writer, dict[int, int]]]:
    """Those to `.data`, also from before the check that agreed, since they may have kept the values."""
    totals = [
        (writer, {rank: own + before.get(writer, {}).get(rank, 0) for rank, own in counts.items()})
        for writer, counts in since.items()
        if writer.line.op == "Tensor.data"
    ]
    return [entry for entry in totals if len(set(entry[1].values())) > 1]


def _is_same_line(one: Writer, other: Writer) -> bool:
    return (one.place, one.gradient, one.optimizer) == (other.place, other.gradient, other.optimizer)


def _cause(writer: Writer) -> str:
    if writer.gradient:
        return "gradient_update"
    return "optimizer_step" if writer.optimizer else "parameter_update"


def _minority(name: str, comparison: Comparison) -> tuple[int, ...]:
    """Nothing where there is no majority."""
    values = {
        rank: _hash(check, check.samples[0].parameters, name) for rank, check in comparison.checks.items()
    }
    usual, count = Counter(values.values()).most_common(1)[0]
    return (
        tuple(rank for rank, own in values.items() if own not in (usual, 0))
        if 2 * count > len(values)
        else ()
    )


def _hash(check: ReplicaCheck, array: bytes, name: str) -> int:
    index = check.set.names.get(name)
    return 0 if index is None else int.from_bytes(array[4 * index : 4 * index + 4], "little")


def _update(check: ReplicaCheck) -> ReplicaSample | None:
    """The sample from just before the optimizer, or else before the first write."""
    later = check.samples[1:]
    return next((sample for sample in later if sample.optimizer), later[0] if later else None)


def _writes(check: ReplicaCheck, lines: Lines) -> Writes:
    writes = Writes({}, set())
    with suppress(BadRecord, KeyError):
        for number, last_round, counts in writes_of(check):
            line = lines[number]
            writer = Writer(
                locate(line.stack).key, line.gradient, is_optimizer_step(line.stack), line.unreduced, line
            )
            known = writes.counts.get(writer)
            writes.counts[writer] = list(map(sum, zip(known, counts, strict=True))) if known else counts
            if last_round == check.round and not line.gradient:
                writes.latest.add(writer)
    return writes
