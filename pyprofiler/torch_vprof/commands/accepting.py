"""`--ignore` and `--tolerance`, which several commands share."""

import click

from torch_vprof import config
from torch_vprof.commands.reading import Command, Failure


def accept_options(command: Command) -> Command:
    """Add `ignore` and `tolerance`."""
    ignore = click.option(
        "--ignore",
        multiple=True,
        metavar="PATTERN",
        help="Suppress findings in a file, folder, FILE:LINE or function; globs work. May be repeated, and "
        "adds to [tool.vprof] in pyproject.toml.",
    )
    tolerance = click.option(
        "--tolerance",
        type=float,
        metavar="NUMBER",
        help="Suppress silent changes up to this relative size.  [default: from [tool.vprof], or 0]",
    )
    return ignore(tolerance(command))


def project(ignore: tuple[str, ...] = (), tolerance: float | None = None) -> config.Project:
    """The project's own settings, joined with the flags."""
    try:
        return config.of_project().with_options(ignore, tolerance)
    except ValueError as error:
        raise Failure(str(error)) from error
