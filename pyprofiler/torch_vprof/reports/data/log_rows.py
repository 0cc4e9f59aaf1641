"""The rows of the tables that come from the ring: the profile, a history, and what the ring covers."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch_vprof.analysis.job.job import Job
from torch_vprof.analysis.log.events import Line
from torch_vprof.analysis.log.history import History
from torch_vprof.analysis.log.stats import Profile, Row, Sizes
from torch_vprof.reports.data.json import SCHEMA, left_out
from torch_vprof.reports.data.rows import Table
from torch_vprof.trace.ring import Coverage


def writes(profile: Profile) -> Table:
    rows = (
        (rank, *row.at[:3], row.op, row.count, row.sizes.bytes, partial)
        for rank, row, partial in _ranked(profile.writes, profile)
    )
    return Table(("rank", "file", "line", "function", "op", "count", "bytes", "partial"), rows)


def saves(profile: Profile) -> Table:
    ranked = _ranked(profile.saves, profile)
    rows = ((rank, *row.at, row.count, *row.sizes, partial) for rank, row, partial in ranked)
    return Table(("rank", *Line._fields, "count", *Sizes._fields, "partial"), rows)


def saves_by_step(profile: Profile) -> Table:
    holed = {ring.rank for ring in profile.coverage if ring.damaged or ring.dropped}
    rows = ((rank, step, *sizes, rank in holed) for rank, step, sizes in profile.steps)
    return Table(("rank", "step", *Sizes._fields, "partial"), rows)


def near_misses(profile: Profile) -> Table:
    rows = []
    for rank, row, partial in _ranked(profile.near_misses, profile):
        saved = row.saved
        rows.append((rank, *row.at[:2], row.op, *saved[:2], row.tensor, saved.module, row.count, partial))
    places = "write_file", "write_line", "write_op", "saved_file", "saved_line"
    return Table(("rank", *places, "tensor", "module", "count", "partial"), rows)


def coverage(rings: Iterable[Coverage]) -> Table:
    rows = []
    for ring in rings:
        steps = ring.first_step, ring.last_step
        rows.append((ring.rank, ring.events, ring.overwritten, ring.damaged, *steps, ring.partial, ring.path))
    held = "first_step_held", "last_step_held"
    return Table(("rank", "events", "overwritten", "damaged", *held, "partial", "path"), rows)


def entries(history: History) -> Table:
    rows = (
        (part.coverage.rank, *entry[:6], *entry.at, *entry[7:], part.coverage.partial, part.coverage.path)
        for part in history.parts
        for entry in part.entries
    )
    event = "event", "time", "step", "kind", "version", "op"
    return Table(("rank", *event, *Line._fields, "tensor", "model", "storage", "partial", "path"), rows)


def profile_to_dict(job: Job, profile: Profile) -> dict[str, Any]:
    return {
        "schema": SCHEMA,
        "writes": writes(profile).records(),
        "saves": saves(profile).records(),
        "saves_by_step": saves_by_step(profile).records(),
        "near_misses": near_misses(profile).records(),
        "coverage": coverage(profile.coverage).records(),
        **left_out(job),
    }


def history_to_dict(job: Job, history: History) -> dict[str, Any]:
    return {
        "schema": SCHEMA,
        "tensor": history.name,
        "history": entries(history).records(),
        "coverage": coverage(part.coverage for part in history.parts).records(),
        **left_out(job),
    }


def _ranked(rows: Sequence[Row], profile: Profile) -> Iterator[tuple[int, Row, bool]]:
    partial = {ring.rank for ring in profile.coverage if ring.partial}
    for row in rows:
        yield row.ranks[0], row, row.ranks[0] in partial
