"""The life of one named parameter or buffer."""

from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import partial
from typing import NamedTuple

import numpy as np

from torch_vprof.analysis.job.job import Job, Unreadable
from torch_vprof.analysis.job.scheduling import Progress
from torch_vprof.analysis.log.events import KINDS, Line, line_of, map_rings
from torch_vprof.trace.format import Kind
from torch_vprof.trace.model import TraceError
from torch_vprof.trace.ring import Coverage, Ring

# Overwrites are left out, since each describes a write that has an event of its own.
_SHOWN = [Kind.SAVE.value, Kind.WRITE.value, Kind.READ.value]
_FIELDS = ["time", "step", "kind", "version", "op", "site", "tensor", "storage"]
_NAMES_OFFERED = 6


class Entry(NamedTuple):
    event: int
    time: int  # ns since the Unix epoch
    step: int
    kind: str
    version: int
    op: str | None
    at: Line  # for a read, where the save was made
    tensor: str
    model: str | None
    storage: int  # two models of one class have the same names, and differ only in this


@dataclass(frozen=True, slots=True)
class Part:
    """What one trace holds of a history."""

    coverage: Coverage
    entries: tuple[Entry, ...]
    names: frozenset[str]  # of all tensors in the trace


@dataclass(frozen=True, slots=True)
class History:
    name: str
    parts: tuple[Part, ...]
    unreadable: tuple[Unreadable, ...]


def history(job: Job, name: str, scheduler: object = None, progress: Progress | None = None) -> History:
    """`name` is a whole name, or its last parts where they fit only one."""
    parts, unreadable = map_rings(partial(_part, name=name), job, scheduler, progress)
    name = _resolve(name, sorted(frozenset[str]().union(*(part.names for part in parts))))
    return History(
        name,
        tuple(replace(part, entries=tuple(e for e in part.entries if e.tensor == name)) for part in parts),
        unreadable,
    )


def _matches(name: str, names: frozenset[str] | list[str]) -> list[str]:
    return [name] if name in names else [known for known in names if known.endswith(f".{name}")]


def _resolve(name: str, names: list[str]) -> str:
    matches = _matches(name, names)
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise TraceError(f"{name!r} fits {len(matches)} tensors; name one, such as {_offer(matches)}")
    if not names:
        raise TraceError(
            f"no tensor is called {name!r}: these traces name no parameter or buffer of a module"
        )
    close = get_close_matches(name, names, _NAMES_OFFERED) or names
    raise TraceError(f"no parameter or buffer called {name!r} was saved or written; try {_offer(close)}")


def _offer(names: list[str]) -> str:
    return ", ".join(names[:_NAMES_OFFERED])


def _part(ring: Ring, name: str) -> Part:
    symbols = ring.symbols
    names = frozenset(tensor.name for tensor in symbols.tensors.values() if tensor.name)
    matches = _matches(name, names)
    ids = [number for number, tensor in symbols.tensors.items() if [tensor.name] == matches]
    lines = {number: line_of(site) for number, site in symbols.sites.items()}
    entries = []
    for numbers, events in ring.pieces():
        at = np.flatnonzero(np.isin(events["tensor"], ids) & np.isin(events["kind"], _SHOWN))
        for number, fields in zip(numbers[at].tolist(), events[at][_FIELDS].tolist(), strict=True):
            time, step, kind, version, op, site, tensor, storage = fields
            what = KINDS[kind - 1], version, symbols.operators.get(op), lines.get(site, Line())
            whose = matches[0], symbols.tensors[tensor].model, storage
            entries.append(Entry(number, ring.trace.start + time, step, *what, *whose))
    return Part(ring.coverage(), tuple(entries), names)
