"""What the commands that read traces share: options, errors, the progress bar and the output."""

import gc
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

import click

if TYPE_CHECKING:
    from torch_vprof.analysis.job.job import Job
    from torch_vprof.analysis.job.scheduling import Progress

Command = TypeVar("Command", bound=Callable[..., Any])


class Failure(click.ClickException):
    exit_code = 2  # 1 means findings


def _scheduler(context: click.Context, parameter: click.Parameter, address: str | None) -> object:
    from torch_vprof.analysis.job.scheduling import ALL_CORES

    return ALL_CORES if address is None else address


def trace_options(command: Command) -> Command:
    """Add `output`, and `rank`, `run` and `scheduler`, which are for `load`."""
    options = [
        click.option("-o", "--output", metavar="FILE", help="Write here instead of to standard output."),
        click.option("--rank", type=int, metavar="N", help="Report on this rank alone."),
        click.option(
            "--run",
            type=click.IntRange(min=0),
            default=0,
            metavar="N",
            help="Among traces of several runs: 0 is the newest (the default), 1 the one before.",
        ),
        click.option(
            "--scheduler",
            metavar="ADDRESS",
            callback=_scheduler,
            help="Read the traces on this Dask cluster.",
        ),
    ]
    for option in reversed(options):
        command = option(command)
    return command


@contextmanager
def reading() -> Iterator[None]:
    """Turn what can go wrong with the input into a message and exit status 2."""
    from torch_vprof.reports.prose.safe import terminal_text
    from torch_vprof.trace.model import TraceError

    try:
        yield
    except (TraceError, ConnectionError, ImportError) as error:
        raise Failure("\n".join(map(terminal_text, str(error).split("\n")))) from error


@contextmanager
def progress_bar(description: str) -> Iterator["Progress | None"]:
    """Show a bar on standard error, if that is a terminal, and remove it afterwards."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    columns = description, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(description, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def load(paths: Sequence[str], **options: Any) -> "Job":
    from torch_vprof.analysis.job.load import load_job
    from torch_vprof.trace.locate import find_traces

    files = find_traces(paths)
    # A large job is a million objects that live until the command ends. No collection need walk them.
    gc.disable()
    try:
        with progress_bar("Reading traces") as progress:
            return load_job(files, progress=progress, **options)
    finally:
        gc.freeze()
        gc.enable()


def to_stdout(output: str | None) -> bool:
    return output in (None, "-")


def emit(content: str | bytes, output: str | None) -> None:
    """Write text in the terminal's encoding or to a file as UTF-8, and bytes as they are."""
    try:
        if output is not None and not to_stdout(output):
            _refuse_trace(output)
            with open(output, "wb") as file:
                file.write(
                    content if isinstance(content, bytes) else content.encode(errors="backslashreplace")
                )
            return
        if isinstance(content, str):
            content = content.encode(sys.stdout.encoding or "utf-8", errors="backslashreplace")
        sys.stdout.buffer.write(content)
        sys.stdout.buffer.flush()
    except OSError as error:
        if to_stdout(output):
            # Python would meet the same error when it flushes at exit, and change the status.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):  # `head` has seen enough
            where = "standard output" if to_stdout(output) else repr(output)
            raise Failure(f"cannot write {where}: {error.strerror}; choose another file with -o") from error


def _refuse_trace(output: str) -> None:
    """`-o` names the trace in `vprof run`, so this slip is easy, and the trace cannot be made again."""
    from torch_vprof.trace.format import MAGIC

    if os.path.isfile(output) and os.access(output, os.R_OK):
        with open(output, "rb") as file:
            if file.read(len(MAGIC)) == MAGIC:
                raise Failure(f"{output!r} is a trace, and the report would destroy it; choose another file")
