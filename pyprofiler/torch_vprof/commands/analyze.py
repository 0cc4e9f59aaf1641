"""`vprof analyze`."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

import click

from torch_vprof.commands.reading import (
    Failure,
    emit,
    load,
    reading,
    to_stdout,
    trace_options,
    warn_of_omissions,
)

if TYPE_CHECKING:
    from torch_vprof.analysis.job import Job


@click.command()
@click.argument("paths", nargs=-1, required=True, metavar="PATH...")
@click.option(
    "--format",
    "form",
    type=click.Choice(["text", "json", "csv", "parquet", "html", "perfetto"]),
    default="text",
    help="csv and parquet hold one row per rank and finding.  [default: text]",
)
@trace_options
@click.option(
    "--ignore",
    multiple=True,
    metavar="PATTERN",
    help="Suppress findings in a file, folder, FILE:LINE or function; globs work. May be repeated.",
)
def analyze(
    paths: tuple[str, ...],
    form: str,
    output: str | None,
    rank: int | None,
    run: int,
    scheduler: object,
    ignore: tuple[str, ...],
) -> None:
    """Report the findings in trace files, folders or globs.

    trace.bin also finds trace.rank*.bin. Exits 0 with no finding, 1 with findings, and 2 where it
    could not read its input.
    """
    if form == "parquet" and to_stdout(output) and sys.stdout.isatty():
        raise Failure("Parquet is not text; name a file with -o")
    with reading():
        job = load(paths, rank=rank, run=run, scheduler=scheduler, ignore=ignore, check_rings=True)
        content = _render(job, form, output)
    if form != "text" or not to_stdout(output):
        warn_of_omissions(job)
    emit(content, output)
    sys.exit(1 if job.findings else 0)


def _render(job: "Job", form: str, output: str | None) -> str | bytes:
    if form == "text":
        from torch_vprof.reports import text

        return text.render(job, color=to_stdout(output) and text.wants_color(sys.stdout))
    if form == "parquet":
        from torch_vprof.reports.tables import parquet

        return parquet(job)
    # Each other format is a module of its name. These are files, so UTF-8 whatever the locale.
    document: str = import_module(f"torch_vprof.reports.{form}").render(job)
    return document.encode(errors="backslashreplace")
