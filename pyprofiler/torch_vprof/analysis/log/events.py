"""Turn a ring into columns, with each id resolved to its line, module or name."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from torch_vprof.analysis.findings.locations import locate
from torch_vprof.analysis.job.job import Job, Unreadable
from torch_vprof.analysis.job.scheduling import Progress, map_traces
from torch_vprof.trace.format import Flag, Kind
from torch_vprof.trace.model import Trace, TraceError
from torch_vprof.trace.ring import Array, Coverage, Ring, open_ring
from torch_vprof.trace.symbols import Site

T = TypeVar("T")

KINDS = tuple(kind.name.lower() for kind in Kind)
_FLAGS = {"bumped": Flag.BUMPED, "hooked": Flag.HOOKED, "nested": Flag.NESTED, "raised": Flag.RAISED}


class Line(NamedTuple):
    """Where an event happened: the innermost frame outside torch and the standard library."""

    file: str | None = None
    line: int | None = None
    function: str | None = None
    module: str | None = None


def line_of(site: Site | None) -> Line:
    if site is None:
        return Line()
    frame = locate(site.stack).shown
    if frame is None:
        return Line(module=site.module)
    return Line(frame.file, frame.line, frame.qualname, site.module)


def map_rings(
    function: Callable[[Ring], T], job: Job, scheduler: object, progress: Progress | None
) -> tuple[list[T], tuple[Unreadable, ...]]:
    """Give the result for each ring that can be read, and the others. Raise if none can."""
    traces = [replace(trace, evidence=()) for trace in job.traces]  # less to send to a worker
    results = map_traces(partial(_on_ring, function), traces, scheduler, progress)
    unreadable = tuple(result for result in results if isinstance(result, Unreadable))
    if len(unreadable) == len(results):
        raise TraceError(unreadable[0].error)
    return [result for result in results if not isinstance(result, Unreadable)], unreadable


def _on_ring(function: Callable[[Ring], T], trace: Trace) -> T | Unreadable:
    """Do all the work that needs one file. This is what a Dask worker runs."""
    try:
        with open_ring(trace) as ring:
            return function(ring)
    except TraceError as error:
        return Unreadable(trace.path, str(error))


class Column(NamedTuple):
    values: Array
    missing: Array | None = None
    names: tuple[str, ...] | None = None  # what the values index; -1 is null


@dataclass(frozen=True, slots=True)
class Log:
    """The events that one trace still holds."""

    columns: dict[str, Column]
    coverage: Coverage


class _Lookup:
    """Fills a column from ids. An id that no symbol explains gives null."""

    def __init__(self, values: Mapping[int, Any], size: int, dtype: type[np.integer[Any]] | None) -> None:
        known = {number: value for number, value in values.items() if value is not None}
        names = None
        if dtype is None:
            names = tuple(dict.fromkeys(known.values()))
            codes = {name: code for code, name in enumerate(names)}
            known = {number: codes[name] for number, name in known.items()}
            # The type that pandas would choose, which saves it a copy.
            dtype = np.int8 if len(names) < 127 else np.int16 if len(names) < 32767 else np.int32
        limits = np.iinfo(dtype)
        self._null = limits.min if names is None else -1
        known = {number: value for number, value in known.items() if limits.min < value <= limits.max}
        # Ids beyond the table are clipped to its last entry, which stays null.
        self._table = np.full(max(known, default=0) + 2, self._null, dtype)
        self._table[list(known)] = list(known.values())
        self.column = Column(np.zeros(size, dtype), np.empty(size, bool) if names is None else None, names)

    def fill(self, piece: slice, ids: Array | None) -> None:
        """`ids` is None where every event's id is 0."""
        values, missing, _ = self.column
        if ids is not None:
            self._table.take(ids, out=values[piece], mode="clip")
            if missing is not None:
                np.equal(values[piece], self._null, out=missing[piece])
        elif missing is None:
            values[piece] = self._table[0]
        else:
            missing[piece] = True


def read_log(trace: Trace) -> Log:
    """Read the ring a piece at a time, and fill all columns from a piece while it is in the CPU's cache."""
    with open_ring(trace) as ring:
        size, symbols = ring.limit, ring.symbols
        lines = {number: line_of(site) for number, site in symbols.sites.items()}

        def lookup(
            table: Mapping[int, Any], field: str, dtype: type[np.integer[Any]] | None = None
        ) -> _Lookup:
            return _Lookup({number: getattr(symbol, field) for number, symbol in table.items()}, size, dtype)

        def plain(dtype: type[Any], nullable: bool = False) -> Column:
            return Column(np.empty(size, dtype), np.empty(size, bool) if nullable else None)

        lookups = {
            "site": {
                name: lookup(lines, name, np.int32 if name == "line" else None) for name in Line._fields
            },
            "op": {"op": _Lookup(symbols.operators, size, None)},
            "tensor": {"tensor": lookup(symbols.tensors, "name")},
            "aux": {"saved_file": lookup(lines, "file"), "saved_line": lookup(lines, "line", np.int32)},
            "device_stream": {
                "device": lookup(symbols.device_streams, "device"),
                "stream": lookup(symbols.device_streams, "stream", np.int64),
            },
        }
        columns = {
            "event": plain(np.int64),
            "time": plain(np.int64),
            "step": plain(np.int32),
            "kind": Column(np.empty(size, np.int8), names=KINDS),
            "version": plain(np.uint32, nullable=True),
            "storage": plain(np.uint32, nullable=True),
            "value": plain(np.int64, nullable=True),
            "thread": plain(np.uint32, nullable=True),
            **{name: plain(bool) for name in _FLAGS},
        }
        filled = 0
        for numbers, events in ring.pieces():
            piece = slice(filled, filled + len(events))
            filled = piece.stop
            columns["event"].values[piece] = numbers
            overwrites = _fill_plain(columns, piece, events, trace.start)
            for field, group in lookups.items():
                ids = _ids(events, field, overwrites)
                for each in group.values():
                    each.fill(piece, ids)
    columns |= {name: each.column for group in lookups.values() for name, each in group.items()}
    return Log(
        {
            name: Column(values[:filled], None if missing is None else missing[:filled], names)
            for name, (values, missing, names) in columns.items()
        },
        ring.coverage(),
    )


def _fill_plain(columns: dict[str, Column], piece: slice, events: Array, start: int) -> Array:
    """Fill the columns that need no symbol, and tell which events are overwrites."""
    kinds, flags = events["kind"].copy(), events["flags"].copy()
    passes, overwrites = kinds >= Kind.BACKWARD.value, kinds == Kind.OVERWRITE.value
    np.add(events["time"], start, out=columns["time"].values[piece])
    columns["step"].values[piece] = events["step"]
    columns["kind"].values[piece] = kinds - 1
    for name, field, absent in (
        ("version", "version", passes),
        ("storage", "storage", passes),
        ("value", "value", passes),
        ("thread", "aux", overwrites),
    ):
        values, missing, _ = columns[name]
        values[piece] = events[field]
        if missing is not None:
            missing[piece] = absent
    for name, flag in _FLAGS.items():
        np.not_equal(flags & flag.value, 0, out=columns[name].values[piece])
    return np.asarray(overwrites)


def _ids(events: Array, field: str, overwrites: Array) -> Array | None:
    if field == "aux":  # a site on overwrites only
        return np.multiply(events["aux"], overwrites, dtype=np.intp) if overwrites.any() else None
    if field == "device_stream" and not events["device_stream"].any():
        return None
    return events[field].astype(np.intp)
