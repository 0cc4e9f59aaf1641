"""`vprof analyze`."""

import sys
from typing import Any

import click

from torch_vprof.commands.accepting import accept_options, project
from torch_vprof.commands.reading import Failure, emit, load, reading, to_stdout, trace_options
from torch_vprof.reports.formats import FORMATS, render


@click.command()
@click.argument("paths", nargs=-1, required=True, metavar="PATH...")
@click.option(
    "--format",
    "form",
    type=click.Choice(list(FORMATS)),
    default="text",
    help="csv and parquet hold one row per rank and finding.  [default: text]",
)
@trace_options
@accept_options
def analyze(
    paths: tuple[str, ...],
    form: str,
    output: str | None,
    ignore: tuple[str, ...],
    tolerance: float | None,
    **options: Any,
) -> None:
    """Report the findings in trace files, folders or globs.

    trace.bin also finds trace.rank*.bin. Exits 0 with no finding, 1 with findings, and 2 where it
    could not read its input.
    """
    from torch_vprof.reports.prose.overview import warnings
    from torch_vprof.reports.prose.safe import terminal_text
    from torch_vprof.reports.terminal.text import wants_color

    if form == "parquet" and to_stdout(output) and sys.stdout.isatty():
        raise Failure("Parquet is not text; name a file with -o")
    accepted = project(ignore, tolerance)
    with reading():
        job = load(paths, ignore=accepted.ignore, tolerance=accepted.tolerance, check_rings=True, **options)
        content = render(form, job, to_stdout(output) and wants_color(sys.stdout))
    if form != "text" or not to_stdout(output):
        for note in warnings(job):  # what a format for programs would let a person miss
            click.echo(f"vprof: {terminal_text(note)}", err=True)
    emit(content, output)
    sys.exit(1 if job.findings else 0)
