"""`record()` and the `Recording` that it returns."""

import atexit
import functools
import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from types import TracebackType
from typing import TYPE_CHECKING, ParamSpec, TypeVar

# First, so that under `vprof run` the recorder does not start in the middle of its own import.
import torch  # noqa: F401

from torch_vprof.recording import cells, ending
from torch_vprof.recording.output import Output
from torch_vprof.recording.own_errors import shielded
from torch_vprof.recording.project import project_settings
from torch_vprof.recording.recorder import PATIENCE_SECONDS, RECORDER
from torch_vprof.recording.settings import OnFinding, Settings, checked_settings
from torch_vprof.trace.locate import find_traces
from torch_vprof.trace.model import TraceError

if TYPE_CHECKING:
    from torch_vprof.api import Report

_P = ParamSpec("_P")
_R = TypeVar("_R")


def record(
    path: str | os.PathLike[str] = "trace.bin",
    *,
    max_bytes: int | None = None,
    nan: bool = False,
    deep: bool = False,
    audit: bool | None = None,
    repair: bool = False,
    strict: bool | None = None,
    on_finding: OnFinding | None = None,
    ignore: str | Iterable[str] = (),
    tolerance: float | None = None,
) -> "Recording":
    """Record all threads of this process, as a context manager, a decorator or with `start()` and `stop()`.

    A `path` that ends in .bin is a file, with the rank added in a job; any other is a folder. Recording to
    the same path again continues its trace, which never grows past `max_bytes`. `nan` also finds the first
    backward node to return a NaN. `deep` fingerprints every save, to catch writers that bypass PyTorch.
    `audit` catches them cheaply, from samples on some steps; by default it does so on the CPU only.
    `repair` gives backward the values that were saved, so training goes on and the finding is still reported.

    When a backward pass ends, each new finding goes to `on_finding` as a dict. One that PyTorch let pass is
    logged, and with `strict` backward raises `FindingError`. `ignore` and `tolerance` suppress findings
    as in `analyze()`. `max_bytes`, `audit` and `strict` default to what [tool.vprof] in pyproject.toml says,
    or else to 64 MiB, the CPU only and False.
    """
    if on_finding is not None and not callable(on_finding):
        raise TypeError(f"on_finding must be a function of one finding, not {type(on_finding).__name__}")
    options = project_settings().with_options(ignore, tolerance, strict, audit, max_bytes)._asdict()
    settings = checked_settings(
        path, nan=bool(nan), deep=bool(deep), repair=bool(repair), on_finding=on_finding, **options
    )
    with shielded():
        # A cell that was fixed and run again must not show its old findings.
        if cells.succeed("record", settings.path, True):
            RECORDER.finish(settings, wait=True)
    return Recording(settings)


class Recording:
    """Get one from `record()`."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._entered: list[tuple[Settings, int]] = []  # each open entry, with the trace's clock then
        self._last_output: Output | None = None  # a later cell of a notebook may start another at this path
        self._at_exit = functools.partial(ending.explain_last_error, settings)

    def start(self) -> "Recording":
        """Start recording, unless this object is recording already."""
        if not self._entered:
            # A cell that failed before its stop() has left one on, and may have lost its name by now.
            if earlier := cells.succeed("start", self._settings.path, self):
                earlier.stop()
            self._enter()
            atexit.register(self._at_exit)
        return self

    def stop(self) -> None:
        """Stop recording, and write out all that was recorded."""
        atexit.unregister(self._at_exit)
        while self._entered:
            self._leave(wait=True)

    def step(self) -> None:
        """End a step. A program that calls this has its steps counted so, not by backward passes."""
        RECORDER.mark_step(self._settings)

    def report(self) -> "Report":
        """Analyse what has been recorded so far; in a job, with the other ranks' traces at the same path."""
        from torch_vprof.api import Report

        if not RECORDER.flush(self._settings, wait=True, seconds=PATIENCE_SECONDS):
            raise TraceError(
                f"{self._settings.path}: the file system does not answer; ask again when it does"
            )
        output = self._last_output or RECORDER.output(self._settings)
        if failure := (output.failure if output else RECORDER.failure):
            raise TraceError(f"{self._settings.path}: nothing was recorded, because {failure}")
        alone = output is not None and output.identity is not None and output.identity.world_size == 1
        files = find_traces([(output.file if output and alone else None) or self._settings.path])
        return Report(self._settings.load_job(files, check_rings=True))

    def __enter__(self) -> "Recording":
        self._enter()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        ending.note_error(error)
        since = self._entered[-1][1] if self._entered else 0
        if error is not None:
            ending.note_escape(error, self._settings)
        if self._entered:
            # After an error a device may hang in a collective, so nothing waits for it then.
            self._leave(wait=error is None)
        if error is not None:
            ending.explain(error, self._settings, since)

    def __call__(self, function: Callable[_P, _R]) -> Callable[_P, _R]:
        @functools.wraps(function)
        def recorded(*args: _P.args, **kwargs: _P.kwargs) -> _R:
            with Recording(self._settings):
                return function(*args, **kwargs)

        return recorded

    # Each entry has settings of its own, so that ending it twice is harmless. A signal's exception, such as
    # KeyboardInterrupt, may arrive anywhere in these two, and must not leave the recorder on.
    @shielded()
    def _enter(self) -> None:
        entry, self._last_output = replace(self._settings), None
        try:
            output = RECORDER.start(entry)
            self._entered.append((entry, output.trace.now() if output else 0))
        except BaseException:
            RECORDER.stop(entry, wait=False)
            raise

    @shielded()
    def _leave(self, wait: bool) -> None:
        entry, _ = self._entered[-1]
        self._last_output = RECORDER.output(entry)
        try:
            self._entered.pop()
            RECORDER.report_late_evidence(wait)
            RECORDER.stop(entry, wait)
        except BaseException:
            RECORDER.stop(entry, wait=False)
            raise
