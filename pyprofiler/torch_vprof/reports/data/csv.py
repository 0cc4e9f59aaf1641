"""The offenders as CSV."""

import csv
import io

from torch_vprof.analysis.job.job import Job
from torch_vprof.reports.data import rows
from torch_vprof.reports.prose.safe import terminal_text

# Some spreadsheets take the full-width forms for the plain ones.
_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")


def render(job: Job) -> str:
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    offenders = rows.offenders(job)
    writer.writerow(offenders.columns)
    for row in offenders.rows:
        writer.writerow(_inert(cell) if isinstance(cell, str) else cell for cell in row)
    return out.getvalue()


def _inert(text: str) -> str:
    """Keep a name from running as a spreadsheet's formula, or as an escape sequence under `cat`."""
    safe = terminal_text(text)
    return f"'{safe}" if text.lstrip().startswith(_FORMULA_STARTS) else safe
