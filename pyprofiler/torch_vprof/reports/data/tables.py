"""Rows as pandas tables and as Parquet."""

import io
from collections.abc import Iterable
from typing import Any

import pandas as pd

from torch_vprof.analysis.job.job import Job
from torch_vprof.reports.data import rows
from torch_vprof.reports.data.rows import Cells, Columns

# A line of a side that was not seen, a step of a ring with no event, and the counts that format 1 lacks.
_NULLABLE = ("line", "_held", "saves", "writes", "audited_steps")


def table(columns: Columns, cells: Iterable[Cells]) -> pd.DataFrame:
    """Give each column its type whatever it holds, so that an empty table acts like a full one."""
    transposed: list[tuple[Any, ...]] = list(zip(*cells, strict=True)) or [()] * len(columns)
    return pd.DataFrame(
        {
            name: _column(name, kind, values)
            for (name, kind), values in zip(columns.items(), transposed, strict=True)
        }
    )


def parquet(job: Job) -> bytes:
    out = io.BytesIO()
    table(rows.OFFENDERS, rows.offenders(job)).to_parquet(out, engine="pyarrow", index=False)
    return out.getvalue()


def _column(name: str, kind: type, values: tuple[Any, ...]) -> "pd.Series[Any]":
    if kind is str:
        return pd.Series([value and rows.encodable(value) for value in values], dtype=str)
    if kind is int:
        return pd.Series(values, dtype="Int64" if name.endswith(_NULLABLE) else "int64")
    return pd.Series(values, dtype=kind if kind in (bool, float) else object)
