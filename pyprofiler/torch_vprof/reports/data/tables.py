"""Rows as pandas tables and as Parquet."""

from typing import Any

import pandas as pd

from torch_vprof.analysis.job.job import Job
from torch_vprof.reports.data import rows

# The type of each column, by the end of its name. Any other is an integer.
_TEXT = (
    *("kind", "cause", "file", "function", "op", "tensor", "module", "model"),
    *("host", "status", "reason", "path"),
)
# A line of a side that was not seen, a step of a ring with no event, and the counts that format 1 lacks.
_NULLABLE = ("line", "_held", "saves", "writes", "audited_steps")
_OTHER_TYPES = {"partial": bool, "effect": float, "ranks": object, "stack": object, "write_stack": object}


def table(plain: rows.Table) -> pd.DataFrame:
    """Give each column its type whatever it holds, so that an empty table acts like a full one."""
    transposed: list[tuple[Any, ...]] = list(zip(*plain.rows, strict=True)) or [()] * len(plain.columns)
    columns = zip(plain.columns, transposed, strict=True)
    return pd.DataFrame({name: _column(name, values) for name, values in columns})


def render(job: Job) -> bytes:
    """The offenders as Parquet."""
    return table(rows.offenders(job)).to_parquet(engine="pyarrow", index=False)


def _column(name: str, values: tuple[Any, ...]) -> "pd.Series[Any]":
    if name.endswith(_TEXT):
        return pd.Series([value and rows.encodable(value) for value in values], dtype=str)
    return pd.Series(values, dtype=_OTHER_TYPES.get(name, "Int64" if name.endswith(_NULLABLE) else "int64"))
