"""`vprof stats`."""

from dataclasses import replace
from typing import Any

import click

from torch_vprof.commands.reading import emit, load, progress_bar, reading, trace_options


@click.command()
@click.argument("paths", nargs=-1, required=True, metavar="PATH...")
@click.option(
    "--format",
    "form",
    type=click.Choice(["text", "json"]),
    default="text",
    help="text sums the ranks; json has every row of each.  [default: text]",
)
@trace_options
@click.option(
    "--top",
    type=click.IntRange(min=0),
    default=15,
    metavar="N",
    help="Rows of each table in the text; 0 shows all.  [default: 15]",
)
def stats(paths: tuple[str, ...], form: str, output: str | None, top: int, **options: Any) -> None:
    """Profile a run: in-place writes, bytes saved for backward, and near misses."""
    from torch_vprof.analysis.log.stats import profile_job
    from torch_vprof.reports.data import json, log_rows
    from torch_vprof.reports.terminal import log_text

    with reading():
        job = load(paths, **options)
        with progress_bar("Reading events") as progress:
            profile = profile_job(job, options["scheduler"], progress)
        job = replace(job, unreadable=job.unreadable + profile.unreadable)
        if form == "json":
            emit(json.dumps(log_rows.profile_to_dict(job, profile)), output)
        else:
            emit(log_text.render_stats(job, profile, top), output)
