"""Turn a ring into columns, with each id resolved to its line, module or name."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from torch_vprof.analysis.places import locate
from torch_vprof.trace.layout import Kind
from torch_vprof.trace.model import Trace
from torch_vprof.trace.ring import EVENT, Array, Coverage, open_ring
from torch_vprof.trace.symbols import Site, Symbols

KINDS = tuple(kind.name.lower() for kind in Kind)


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


@dataclass(frozen=True, slots=True)
class Log:
    """The events that one trace still holds, as one array for each field, and their numbers."""

    trace: Trace
    numbers: Array
    fields: Mapping[str, Array]
    lines: Mapping[int, Line]
    symbols: Symbols
    coverage: Coverage


def read_log(trace: Trace) -> Log:
    with open_ring(trace) as ring:
        numbers = np.empty(ring.limit, np.int64)
        fields = {name: np.empty(ring.limit, EVENT[name]) for name in EVENT.names or () if name != "check"}
        filled = 0
        for piece_numbers, events in ring.pieces():
            piece = slice(filled, filled + len(events))
            numbers[piece] = piece_numbers
            for name, column in fields.items():
                column[piece] = events[name]
            filled = piece.stop
    return Log(
        trace=trace,
        numbers=numbers[:filled],
        fields={name: column[:filled] for name, column in fields.items()},
        lines={number: line_of(site) for number, site in ring.symbols.sites.items()},
        symbols=ring.symbols,
        coverage=ring.coverage(),
    )
