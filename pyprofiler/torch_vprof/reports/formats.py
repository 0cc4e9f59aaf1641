"""The formats of `vprof analyze`. Each is imported when used, since some need pandas or Jinja."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch_vprof.analysis.job.job import Job

# The module whose `render` takes a job.
FORMATS = {
    "text": "terminal.text",
    "json": "data.json",
    "csv": "data.csv",
    "parquet": "data.tables",
    "html": "html.html",
    "perfetto": "data.perfetto",
}


def render(form: str, job: "Job", color: bool) -> str | bytes:
    """Text is left for the caller to encode as the terminal does.

    The others are files, whose bytes must not depend on the locale.
    """
    module = import_module(f"torch_vprof.reports.{FORMATS[form]}")
    if form == "text":
        return str(module.render(job, color=color))
    document: str | bytes = module.render(job)
    return document if isinstance(document, bytes) else document.encode(errors="backslashreplace")
