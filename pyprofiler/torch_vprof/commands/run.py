"""`vprof run`."""

import errno
import os
import shutil
import sys
import uuid
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

from torch_vprof.commands.accepting import accept_options, project
from torch_vprof.config import Project
from torch_vprof.recording import autostart, stdio
from torch_vprof.recording.settings import Settings, checked_settings
from torch_vprof.sizes import parse_size

if TYPE_CHECKING:
    from torch_vprof.analysis.job.job import Job


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "-o",
    "--output",
    default="trace.bin",
    metavar="PATH",
    help="A .bin file or a folder.  [default: trace.bin]",
)
@click.option(
    "--max-bytes", metavar="SIZE", help="Limit for each trace.  [default: from [tool.vprof], or 64M]"
)
@click.option("--nan", is_flag=True, help="Also find the first backward node that returns a NaN.")
@click.option("--deep", is_flag=True, help="Fingerprint every save, to catch numpy and raw kernels.")
@click.option(
    "--audit/--no-audit",
    default=None,
    help="Compare samples of the saves on some steps.  [default: from [tool.vprof], or on the CPU only]",
)
@click.option("--repair", is_flag=True, help="Give backward the values that were saved, and train on.")
@click.option(
    "--strict/--no-strict",
    default=None,
    help="Raise at a finding that PyTorch let pass, and fail if nothing was recorded.  "
    "[default: from [tool.vprof], or off]",
)
@accept_options
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED, metavar="COMMAND...")
def run(command: tuple[str, ...], **options: Any) -> None:
    """Record every Python process of a command, and print the findings.

    COMMAND is train.py, python ..., torchrun ..., accelerate launch ... or any other. Exits as it did.
    With --strict, a 0 becomes 1 after a finding that PyTorch let pass, and 2 if one may have gone unrecorded.
    """
    from torch_vprof.commands.relay import CannotRun, stand_in_for

    settings = settings_of(project(), **options)
    if settings.strict and sys.platform != "linux":
        raise click.UsageError("--strict cannot pass here, because only Linux is recorded")

    def report() -> int:
        job = _job(settings)
        with suppress(OSError):  # a closed pipe must not alter the exit status
            if stdio.has_stderr():
                _print_findings(job, options["output"])
        if not settings.strict:
            return 0
        # The program may have caught the error, or a shell may have dropped its status.
        if job and any(finding.let_pass for finding in job.findings):
            return 1
        if job is None or not any(trace.saves or trace.passes for trace in job.traces):
            return 2
        return 2 if job.dropped_evidence else 0

    try:
        stand_in_for(resolved(list(command)), recording_environment(settings), afterwards=report)
    except CannotRun as error:
        click.echo(f"vprof: cannot run {command[0]!r}: {error.strerror}. Check the name and PATH.", err=True)
        sys.exit(127 if error.errno == errno.ENOENT else 126)


def settings_of(
    defaults: Project,
    output: str,
    max_bytes: str | None,
    strict: bool | None,
    audit: bool | None,
    ignore: tuple[str, ...],
    tolerance: float | None,
    **flags: Any,
) -> Settings:
    """The options of `vprof run`, whose flags have the names of the settings."""
    try:
        size = None if max_bytes is None else parse_size(max_bytes)
        flags |= defaults.with_options(ignore, tolerance, strict, audit, size)._asdict()
        return checked_settings(output, run_id=uuid.uuid4().hex, **flags)
    except ValueError as error:
        raise click.UsageError(str(error)) from error


def recording_environment(settings: Settings) -> dict[str, str]:
    return {**os.environ, **autostart.variables(settings)}


def resolved(command: list[str]) -> list[str]:
    program = command[0]
    if program.endswith(".py") and (os.path.exists(program) or not shutil.which(program)):
        return [sys.executable, *command]
    # Our environment may not be on PATH.
    beside_us = shutil.which(program, path=os.path.dirname(sys.executable))
    return command if shutil.which(program) or not beside_us else [beside_us, *command[1:]]


def _job(settings: Settings) -> "Job | None":
    from torch_vprof.trace.locate import find_traces
    from torch_vprof.trace.model import TraceError

    try:
        return settings.load_job(find_traces([settings.path]), run_id=settings.run_id)
    except (TraceError, OSError):
        return None


def _print_findings(job: "Job | None", shown_path: str) -> None:
    from torch_vprof.reports.prose.safe import terminal_text
    from torch_vprof.reports.terminal import text

    if job is None:
        click.echo(
            f"vprof: nothing was recorded to {terminal_text(shown_path)}. A process is recorded once it "
            "saves a tensor for backward, unless it is a fork that joins no process group, or Python runs "
            "with -I, -E or -S.",
            err=True,
        )
        return
    color = text.wants_color(sys.stderr)
    click.echo(f"\n{text.render(job, color=color).rstrip()}", err=True, color=color)
