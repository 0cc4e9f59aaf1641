"""The profile of a run: who writes in place, who saves how much, and what nearly went wrong."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from torch_vprof.analysis.job.job import Job, Unreadable
from torch_vprof.analysis.job.scheduling import Progress
from torch_vprof.analysis.log.events import Line, line_of, map_rings
from torch_vprof.trace.format import Flag, Kind
from torch_vprof.trace.ring import EVENT, Array, Coverage, Ring

_SAVE_FIELDS = ("value", "site", "tensor", "storage", "step", "kind", "flags")


class Sizes(NamedTuple):
    """Bytes. The last three are for saves only."""

    bytes: int = 0  # written, or kept by autograd for a later backward pass
    parameter_bytes: int = 0  # the part of those that would be in memory anyway
    hooked_bytes: int = 0  # given to saved-tensor hooks, which may drop, move or keep them
    backward_bytes: int = 0  # saved while a backward pass ran, as by a checkpoint's recomputation


class Step(NamedTuple):
    rank: int
    step: int
    sizes: Sizes


@dataclass(frozen=True, slots=True)
class Row:
    """The count and size of a group of events. Fields that its table does not group by are empty."""

    ranks: tuple[int, ...]
    count: int
    at: Line
    op: str | None = None
    saved: Line = Line()  # noqa: RUF009
    tensor: str | None = None
    sizes: Sizes = Sizes()  # noqa: RUF009

    @property
    def key(self) -> Hashable:
        return self.at, self.op, self.saved, self.tensor


@dataclass(frozen=True, slots=True)
class Profile:
    """Rows of one rank each, by rank and then from the largest."""

    writes: tuple[Row, ...]
    saves: tuple[Row, ...]
    near_misses: tuple[Row, ...]
    steps: tuple[Step, ...]  # in order of time
    coverage: tuple[Coverage, ...]
    unreadable: tuple[Unreadable, ...] = ()


def profile_job(job: Job, scheduler: object = None, progress: Progress | None = None) -> Profile:
    profiles, unreadable = map_rings(_profile, job, scheduler, progress)

    def per_rank(
        tables: Iterable[Sequence[Row]], order: Callable[[list[Row]], list[Row]] = list
    ) -> tuple[Row, ...]:
        rows = order(total(chain.from_iterable(tables), lambda row: (row.ranks, row.key)))
        return tuple(sorted(rows, key=lambda row: row.ranks))

    return Profile(
        writes=per_rank(profile.writes for profile in profiles),
        saves=per_rank((profile.saves for profile in profiles), largest_first),
        near_misses=per_rank(profile.near_misses for profile in profiles),
        steps=tuple(step for profile in profiles for step in profile.steps),
        coverage=tuple(coverage for profile in profiles for coverage in profile.coverage),
        unreadable=unreadable,
    )


def total(rows: Iterable[Row], key: Callable[[Row], Hashable] = lambda row: row.key) -> list[Row]:
    """Sum the rows that agree in `key`, the most frequent first."""
    groups: dict[Hashable, list[Row]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    sums = [
        group[0]
        if len(group) == 1
        else replace(
            group[0],
            ranks=tuple(sorted({rank for row in group for rank in row.ranks})),
            count=sum(row.count for row in group),
            sizes=Sizes(*map(sum, zip(*(row.sizes for row in group), strict=True))),
        )
        for group in groups.values()
    ]
    return sorted(sums, key=lambda row: -row.count)


def largest_first(rows: Iterable[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: row.sizes, reverse=True)


def _profile(ring: Ring) -> Profile:
    ranks = (ring.trace.identity.rank,)
    writes: list[tuple[int, int, Sizes]] = []
    parts = {field: [np.empty(0, EVENT[field])] for field in _SAVE_FIELDS}
    watch = _Overwrites()
    for numbers, events in ring.pieces():
        kinds, values = events["kind"].copy(), events["value"].copy()
        at = np.flatnonzero(kinds == Kind.WRITE.value)
        writes += _sums(events["site"][at].astype(np.int64) << 16 | events["op"][at], values[at])
        outermost = (kinds >= Kind.BACKWARD.value) & (events["flags"] & Flag.NESTED.value == 0)
        at = np.flatnonzero((kinds == Kind.SAVE.value) | outermost)
        for field, pieces in parts.items():
            pieces.append(events[field][at])
        watch.see(numbers, events, kinds, values)
    saves, sizes = _charge({field: np.concatenate(parts.pop(field)) for field in _SAVE_FIELDS})

    symbols = ring.symbols
    lines = {number: line_of(site) for number, site in symbols.sites.items()}
    nowhere = Line()

    def plain(site: int) -> Line:
        return lines.get(site, nowhere)._replace(module=None)

    def name(tensor: int) -> str | None:
        return symbols.tensors[tensor].name if tensor in symbols.tensors else None

    write_rows = (
        Row(ranks, count, plain(key >> 16), symbols.operators.get(key & 0xFFFF), sizes=size)
        for key, count, size in writes
    )
    save_rows = (
        Row(ranks, count, lines.get(site, nowhere), sizes=size)
        for site, count, size in _sums(saves["site"], *sizes)
    )
    near_rows = (
        Row(ranks, count, plain(site), symbols.operators.get(op), lines.get(saved, nowhere), name(tensor))
        for (site, op, saved, tensor), count in watch.unread(ring.last_gap).items()
    )
    coverage = ring.coverage()
    steps = tuple(
        Step(coverage.rank, step, size)
        for step, _, size in _sums(saves["step"], *sizes)
        if not (coverage.overwritten and step == coverage.first_step)  # the ring has only the end of that one
    )
    return Profile(
        tuple(total(write_rows)), tuple(total(save_rows)), tuple(total(near_rows)), steps, (coverage,)
    )


def _charge(events: dict[str, Array]) -> tuple[dict[str, Array], list[Array]]:
    """From saves and outermost passes, give the saves, and for each of them the fields of `Sizes`.

    A storage counts once for as long as some save refers to it. It is charged to the first save that keeps
    it, if there is one: a checkpoint drops its own output, but the next checkpoint keeps that as its input.
    """
    kinds = events["kind"]
    is_save = kinds == Kind.SAVE.value
    began = kinds[~is_save] == Kind.BACKWARD.value
    in_backward = np.append((~began[:1]).any(), began)[
        np.cumsum(~is_save)[is_save]
    ]  # a ring may begin in one
    saves = {field: column[is_save] for field, column in events.items()}
    use = np.where(in_backward, np.int8(2), saves["flags"] & Flag.HOOKED.value > 0)

    order = saves["storage"].argsort(kind="stable")
    storages = saves["storage"][order]
    begins = saves["flags"][order] & Flag.FIRST_OF_STORAGE.value > 0
    begins |= np.diff(storages, prepend=-1) != 0
    charged = order[np.lexsort((use[order], begins.cumsum()))][begins]
    size = np.zeros_like(saves["value"])
    size[charged] = saves["value"][charged]
    kept, named = use == 0, saves["tensor"] > 0
    return saves, [size * part for part in (kept, kept & named, (use == 1) & ~named, (use == 2) & ~named)]


def _sums(keys: Array, *sizes: Array) -> list[tuple[int, int, Sizes]]:
    """Give each key with its count and its totals."""
    order = keys.argsort()
    distinct, starts, counts = np.unique(keys[order], return_index=True, return_counts=True)
    totals = (np.add.reduceat(size[order], starts).tolist() for size in sizes)
    return list(zip(distinct.tolist(), counts.tolist(), map(Sizes, *totals), strict=True))


class _Overwrites:
    """Follows each overwritten save until backward reads it, if it ever does."""

    def __init__(self) -> None:
        self._overwrites: list[tuple[Array, Array]] = []
        self._reads: list[tuple[Array, Array]] = []

    def see(self, numbers: Array, events: Array, kinds: Array, serials: Array) -> None:
        at = np.flatnonzero(kinds == Kind.OVERWRITE.value)
        if len(at):
            self._overwrites.append((numbers[at], events[at]))
        if self._overwrites:
            at = np.flatnonzero(kinds == Kind.READ.value)
            self._reads.append((numbers[at], serials[at]))

    def unread(self, last_gap: int) -> Counter[tuple[int, int, int, int]]:
        """Count by site, operator, site of the save and tensor."""
        if not self._overwrites:
            return Counter()
        numbers, events = map(np.concatenate, zip(*self._overwrites, strict=True))
        read_numbers, read_serials = map(np.concatenate, zip(*self._reads, strict=True))
        last_read = dict(zip(read_serials.tolist(), read_numbers.tolist(), strict=True))
        fields = (events[name].tolist() for name in ("value", "site", "op", "aux", "tensor"))
        return Counter(
            (site, op, saved, tensor)
            for number, serial, site, op, saved, tensor in zip(numbers.tolist(), *fields, strict=True)
            # The read of an overwrite before a gap may have been among the lost events.
            if number > max(last_gap, last_read.get(serial, -1))
        )
