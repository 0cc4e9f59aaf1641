"""`vprof fix`."""

import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import click

from torch_vprof.commands.accepting import accept_options, project
from torch_vprof.commands.reading import Failure, emit, to_stdout
from torch_vprof.commands.run import resolved
from torch_vprof.recording.settings import Settings
from torch_vprof.reports.prose.safe import terminal_text

if TYPE_CHECKING:
    from torch_vprof.analysis.fix_result import FixResult

_NOTICE = """\
vprof: this runs the command several times, with fixed seeds and its output hidden.
vprof: {}
vprof: W&B, MLflow, Comet, Neptune, ClearML and SwanLab are off, unless the program sets them up itself.
vprof: not contained: what it does over the network or through a service, such as an upload, a write to a
vprof: database, or a job that it submits."""
_CONFINED = "what it writes to files is thrown away, and none of its processes is left."
_REAL_WRITES = "with --allow-writes, each run changes the real files."


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("-o", "--output", metavar="FILE", help="Also write the diff here; with -, print only the diff.")
@click.option("--apply", is_flag=True, help="Change the source files, except those of installed libraries.")
@click.option("--unsafe-fixes", is_flag=True, help="Also take patches that could change what no run reached.")
@click.option("--allow-writes", is_flag=True, help="Let the command write to the real files, in every run.")
@click.option(
    "--audit/--no-audit",
    default=None,
    help="Compare samples of the saves.  [default: from [tool.vprof], or on every device]",
)
@click.option(
    "--steps",
    type=click.IntRange(min=1),
    metavar="N",
    help="Look at the first N backward passes.  [default: until soon after the last finding]",
)
@accept_options
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED, metavar="COMMAND...")
def fix(
    output: str | None,
    apply: bool,
    unsafe_fixes: bool,
    allow_writes: bool,
    audit: bool | None,
    steps: int | None,
    ignore: tuple[str, ...],
    tolerance: float | None,
    command: tuple[str, ...],
) -> None:
    """Measure how wrong the gradient is, and write a patch that is verified by running it.

    Runs COMMAND several times, each only as far as it must, where it can change no file. Exits 0 where every
    finding has a patch or there is none, 1 where some remain, and 2 where it could not run.
    """
    from torch_vprof.verifying.confining import CannotVerify, supervise
    from torch_vprof.verifying.running import Command
    from torch_vprof.verifying.search import find_patches

    options = project(ignore, tolerance)
    options = options._replace(audit=options.audit is not False if audit is None else audit, strict=False)
    if output is not None and not to_stdout(output):
        _check_output(output)
    words = resolved(list(command))
    if not shutil.which(words[0]):
        raise Failure(f"cannot run {words[0]!r}: there is no such program. Check the name and PATH.")
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _: sys.exit(128 + number))  # ends the command on the way
    try:
        with tempfile.TemporaryDirectory(prefix="vprof-fix-", ignore_cleanup_errors=True) as name:
            folder = Path(name).resolve()
            supervision = supervise(words, folder, allow_writes)
            click.echo(_NOTICE.format(_REAL_WRITES if allow_writes else _CONFINED), err=True)
            settings = Settings(str(folder / "traces"), **options._asdict())
            runnable = Command(words, folder, supervision, settings)
            result = find_patches(runnable, _progress, steps, unsafe_fixes)
        _report(result, output)
        if apply:
            _apply(result)
    except CannotVerify as error:
        raise Failure("\n".join(map(terminal_text, str(error).split("\n")))) from error
    sys.exit(1 if result.remaining else 0)


def _check_output(output: str) -> None:
    """Before the runs, which may take long."""
    if output.endswith(".py"):
        raise Failure(f"-o names the diff, which would replace {output!r}; to change sources, use --apply")
    target = output if os.path.exists(output) else os.path.dirname(output) or "."
    if os.path.isdir(output) or not os.access(target, os.W_OK):
        raise Failure(f"cannot write {output!r}; choose another file with -o")


@contextmanager
def _progress(purpose: str) -> Iterator[Callable[[int], None]]:
    from rich.console import Console
    from rich.text import Text

    click.echo(f"vprof: {terminal_text(purpose)}", err=True)
    if not sys.stderr.isatty():
        yield lambda passes: None
        return
    with Console(stderr=True).status("starting") as status:
        yield lambda passes: status.update(Text(f"step {passes:,}"))


def _report(result: "FixResult", output: str | None) -> None:
    from torch_vprof.reports.terminal import fix_text

    def shown(diff: bytes) -> str | bytes:
        lines = (line.decode(errors="backslashreplace").expandtabs() for line in diff.splitlines())
        return "".join(f"{terminal_text(line)}\n" for line in lines) if sys.stdout.isatty() else diff

    diff = fix_text.working_diff(result, os.getcwd())
    for part in filter(None, fix_text.render(result, os.getcwd())):
        if output == "-":
            click.echo(f"\n{part}" if isinstance(part, str) else "", err=True, nl=isinstance(part, str))
        else:
            emit("\n", None)
            emit(f"{part}\n" if isinstance(part, str) else shown(part), None)
    if output is not None:
        emit(shown(diff) if to_stdout(output) else diff, output)


def _apply(result: "FixResult") -> None:
    from torch_vprof.verifying.files import write

    changes = result.patch.changes if result.patch else ()
    try:
        write(changes)
    except OSError as error:
        raise Failure(f"cannot change {error.filename!r}: {error.strerror}") from error
    names = ", ".join(change.within(os.getcwd()) or change.path for change in changes)
    click.echo(f"vprof: changed {terminal_text(names) or 'no file'}", err=True)
