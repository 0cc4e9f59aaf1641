"""The log as a pandas table. Nothing here runs Python code for each event."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from torch_vprof.analysis.events import KINDS, Log
from torch_vprof.reports.rows import encodable
from torch_vprof.trace.layout import Flag, Kind
from torch_vprof.trace.ring import Array


def event_table(logs: Sequence[Log]) -> pd.DataFrame:
    """Put the logs of one rank's traces one after another."""
    tables = [_table(log) for log in logs]
    if len(tables) == 1:
        return tables[0]
    # Concatenation keeps a categorical column only where all parts have the same categories.
    for name in tables[0].select_dtypes("category"):
        categories = list(dict.fromkeys(value for table in tables for value in table[name].cat.categories))
        for table in tables:
            table[name] = table[name].cat.set_categories(pd.Index(categories, dtype=str))
    return pd.concat(tables, ignore_index=True)


def _table(log: Log) -> pd.DataFrame:
    fields, symbols, lines = log.fields, log.symbols, log.lines
    kinds, flags, count = fields["kind"], fields["flags"], len(log.numbers)
    sized = kinds <= Kind.WRITE.value
    passes = kinds >= Kind.BACKWARD.value
    overwrites = kinds == Kind.OVERWRITE.value
    by_site = _Lookup(fields["site"])
    by_save_site = _Lookup(fields["aux"] * overwrites)
    by_place = _Lookup(fields["place"])
    fields["time"][:] += log.trace.start
    columns: dict[str, Any] = {
        "rank": np.full(count, log.trace.identity.rank, np.int32),
        "event": log.numbers,
        "time": fields["time"],
        "step": fields["step"],
        "kind": pd.Categorical.from_codes(kinds.view(np.int8) - np.int8(1), pd.Index(KINDS)),
        "file": by_site.names(lines, lambda line: line.file),
        "line": by_site.numbers(lines, lambda line: line.line, np.int32),
        "function": by_site.names(lines, lambda line: line.function),
        "module": by_site.names(lines, lambda line: line.module),
        "op": _Lookup(fields["op"]).names(symbols.operators, str),
        "tensor": _Lookup(fields["tensor"]).names(symbols.tensors, lambda tensor: tensor.name),
        "version": _nullable(fields["version"], passes),
        "storage": _nullable(fields["storage"], passes.copy()),
        "bytes": _nullable(fields["value"], ~sized),
        "save": _nullable(fields["value"].copy(), sized | passes),
        "saved_file": by_save_site.names(lines, lambda line: line.file),
        "saved_line": by_save_site.numbers(lines, lambda line: line.line, np.int32),
        "thread": _nullable(fields["aux"], overwrites),
        "device": by_place.names(symbols.places, lambda place: place.device),
        "stream": by_place.numbers(symbols.places, lambda place: place.stream, np.int64),
        "bumped": flags & Flag.BUMPED.value != 0,
        "hooked": flags & Flag.HOOKED.value != 0,
        "nested": flags & Flag.NESTED.value != 0,
        "raised": flags & Flag.RAISED.value != 0,
        "path": pd.Categorical.from_codes(np.zeros(count, np.int8), pd.Index([encodable(log.trace.path)])),
    }
    return pd.DataFrame(columns, copy=False)


def _nullable(values: Array, missing: Array) -> pd.arrays.IntegerArray:
    return pd.arrays.IntegerArray(values, missing)


class _Lookup:
    """Resolves a column of ids. An id that no symbol explains gives null."""

    def __init__(self, ids: Array) -> None:
        self._count = len(ids)
        # Often no event has an id: there is no named tensor, no overwrite, or no device but the CPU.
        self._ids = ids.astype(np.intp) if ids.any() else None

    def names(self, symbols: Mapping[int, Any], pick: Callable[[Any], str | None]) -> Any:
        categories: dict[str, int] = {}
        codes = {
            number: categories.setdefault(encodable(name), len(categories))
            for number, symbol in symbols.items()
            if (name := pick(symbol)) is not None
        }
        # The type that pandas would choose, which saves it a copy.
        dtype = np.int8 if len(categories) < 127 else np.int16 if len(categories) < 32767 else np.int32
        return pd.Categorical.from_codes(self._take(codes, -1, dtype), pd.Index(list(categories), dtype=str))

    def numbers(
        self, symbols: Mapping[int, Any], pick: Callable[[Any], int | None], dtype: type[np.integer[Any]]
    ) -> pd.arrays.IntegerArray:
        limits = np.iinfo(dtype)
        values = {
            number: value
            for number, symbol in symbols.items()
            if (value := pick(symbol)) is not None and limits.min < value <= limits.max
        }
        if not values:
            return _nullable(np.zeros(self._count, dtype), np.ones(self._count, bool))
        column = self._take(values, limits.min, dtype)
        return _nullable(column, column == limits.min)

    def _take(self, values: Mapping[int, int], null: int, dtype: type[np.integer[Any]]) -> Array:
        if self._ids is None:
            return np.full(self._count, values.get(0, null), dtype)
        # Ids beyond the table are clipped to its last entry, which stays null.
        table = np.full(max(values, default=0) + 2, null, dtype)
        table[list(values)] = list(values.values())
        return table.take(self._ids, mode="clip")
