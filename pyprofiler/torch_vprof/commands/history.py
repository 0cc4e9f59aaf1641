"""`vprof history`."""

import os
from dataclasses import replace
from typing import Any

import click

from torch_vprof.commands.reading import emit, load, progress_bar, reading, trace_options


@click.command()
@click.argument("name")
@click.argument("paths", nargs=-1, required=True, metavar="PATH...")
@click.option("--format", "form", type=click.Choice(["text", "json"]), default="text", show_default=True)
@trace_options
def history(name: str, paths: tuple[str, ...], form: str, output: str | None, **options: Any) -> None:
    """List every save, write and read of the parameter or buffer NAME, with versions.

    NAME is as named_parameters() or named_buffers() gives it, or its last parts where they fit only
    one. It may also follow the paths.
    """
    from torch_vprof.analysis.log import history as analysis
    from torch_vprof.reports.data import json, log_rows
    from torch_vprof.reports.terminal import log_text

    if _is_path(name) and not _is_path(paths[-1]):
        name, paths = paths[-1], (name, *paths[:-1])
    with reading():
        job = load(paths, **options)
        with progress_bar("Reading events") as progress:
            found = analysis.history(job, name, options["scheduler"], progress)
        job = replace(job, unreadable=job.unreadable + found.unreadable)
        if form == "json":
            emit(json.dumps(log_rows.history_to_dict(job, found)), output)
        else:
            emit(log_text.render_history(job, found), output)


def _is_path(argument: str) -> bool:
    return argument.endswith(".bin") or "*" in argument or os.path.exists(argument)
