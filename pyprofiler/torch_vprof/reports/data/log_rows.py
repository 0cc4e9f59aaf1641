"""The rows of the tables that come from the ring: the profile, a history, and what the ring covers."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch_vprof.analysis.job.job import Job
from torch_vprof.analysis.log.events import Line
from torch_vprof.analysis.log.history import History
from torch_vprof.analysis.log.stats import Profile, Row, Sizes
from torch_vprof.reports.data.json import SCHEMA, left_out
from torch_vprof.reports.data.rows import Cells, Columns
from torch_vprof.trace.ring import Coverage

_LINE: Columns = {"file": str, "line": int, "function": str}
WRITES: Columns = {"rank": int, **_LINE, "op": str, "count": int, "bytes": int, "partial": bool}
_SIZES: Columns = dict.fromkeys(Sizes._fields, int)
SAVES: Columns = {"rank": int, **_LINE, "module": str, "count": int, **_SIZES, "partial": bool}
SAVES_BY_STEP: Columns = {"rank": int, "step": int, **_SIZES, "partial": bool}
NEAR_MISSES: Columns = {
    "rank": int,
    "write_file": str,
    "write_line": int,
    "write_op": str,
    "saved_file": str,
    "saved_line": int,
    "tensor": str,
    "module": str,
    "count": int,
    "partial": bool,
}
COVERAGE: Columns = {
    "rank": int,
    "events": int,
    "overwritten": int,
    "damaged": int,
    "first_step_held": int,
    "last_step_held": int,
    "partial": bool,
    "path": str,
}
HISTORY: Columns = {
    "rank": int,
    "event": int,
    "time": int,
    "step": int,
    "kind": str,
    "version": int,
    "op": str,
    **_LINE,
    "module": str,
    "tensor": str,
    "model": str,
    "storage": int,
    "partial": bool,
    "path": str,
}


def writes(profile: Profile) -> Iterator[Cells]:
    for rank, row, partial in _ranked(profile.writes, profile):
        yield (rank, *row.at[:3], row.op, row.count, row.sizes.bytes, partial)


def saves(profile: Profile) -> Iterator[Cells]:
    for rank, row, partial in _ranked(profile.saves, profile):
        yield (rank, *row.at, row.count, *row.sizes, partial)


def saves_by_step(profile: Profile) -> Iterator[Cells]:
    holed = {ring.rank for ring in profile.coverage if ring.damaged or ring.dropped}
    for rank, step, sizes in profile.steps:
        yield (rank, step, *sizes, rank in holed)


def near_misses(profile: Profile) -> Iterator[Cells]:
    for rank, row, partial in _ranked(profile.near_misses, profile):
        saved = row.saved or Line()
        yield (rank, *row.at[:2], row.op, *saved[:2], row.tensor, saved.module, row.count, partial)


def coverage(rings: Iterable[Coverage]) -> Iterator[Cells]:
    for ring in rings:
        steps = ring.first_step, ring.last_step
        yield (ring.rank, ring.events, ring.overwritten, ring.damaged, *steps, ring.partial, ring.path)


def entries(history: History) -> Iterator[Cells]:
    for part in history.parts:
        ring = part.coverage
        for entry in part.entries:
            yield (ring.rank, *entry[:6], *entry.at, *entry[7:], ring.partial, ring.path)


def profile_to_dict(job: Job, profile: Profile) -> dict[str, Any]:
    return {
        "schema": SCHEMA,
        "writes": _records(WRITES, writes(profile)),
        "saves": _records(SAVES, saves(profile)),
        "saves_by_step": _records(SAVES_BY_STEP, saves_by_step(profile)),
        "near_misses": _records(NEAR_MISSES, near_misses(profile)),
        "coverage": _records(COVERAGE, coverage(profile.coverage)),
        **left_out(job),
    }


def history_to_dict(job: Job, history: History) -> dict[str, Any]:
    return {
        "schema": SCHEMA,
        "tensor": history.name,
        "history": _records(HISTORY, entries(history)),
        "coverage": _records(COVERAGE, coverage(part.coverage for part in history.parts)),
        **left_out(job),
    }


def _records(columns: Columns, cells: Iterable[Cells]) -> list[dict[str, object]]:
    return [dict(zip(columns, row, strict=True)) for row in cells]


def _ranked(rows: Sequence[Row], profile: Profile) -> Iterator[tuple[int, Row, bool]]:
    partial = {ring.rank for ring in profile.coverage if ring.partial}
    for row in rows:
        yield row.ranks[0], row, row.ranks[0] in partial
