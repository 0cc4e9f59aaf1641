"""The one recorder of a process: which recordings are on, through forks and until exit."""

import atexit
import multiprocessing
import multiprocessing.util
import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache

from torch_vprof.recording import build, native, self_test
from torch_vprof.recording.announcing import announcement
from torch_vprof.recording.callbacks import Callbacks
from torch_vprof.recording.identity import distributed_rank, is_data_loader_worker
from torch_vprof.recording.output import Output
from torch_vprof.recording.own_errors import warn
from torch_vprof.recording.process_text import Error, fatal_error, spawn_arguments
from torch_vprof.recording.settings import Settings, strongest_checks
from torch_vprof.recording.source import remember_script
from torch_vprof.recording.watch import Verdict
from torch_vprof.sizes import parse_size

# Each holds a descriptor. A program that records to ever new paths has its oldest finished.
_MOST_OUTPUTS = 32
# For a file system that stalls, where the program is not training: at its exit, or when it asks for a report.
PATIENCE_SECONDS = 10.0


class Recorder(Callbacks):
    """The methods of `Callbacks` must not take `_lock`: the thread that waits for them may hold it."""

    def __init__(self) -> None:
        self.failure: str | None = None  # why nothing can be recorded
        self._native: native.Native | None = None
        self._lock = threading.RLock()
        self._started: list[Settings] = []
        self._inherited: list[Settings] = []  # started by the parent of a forked child
        self._outputs: dict[str, Output] = {}
        self._active: list[Output] = []
        self._in_job_at_fork = False
        self.is_forked = False
        os.register_at_fork(before=self._before_fork, after_in_child=self._after_fork)
        multiprocessing.util.register_after_fork(self, Recorder._finish_with_worker)
        self._finish_with_worker()

    def start(self, settings: Settings) -> Output | None:
        with self._lock:
            if is_data_loader_worker() or not self._load():
                return None
            self._started.append(settings)
            self._apply()
            output = self._outputs[settings.path]
            output.note_checks(settings)
            return output

    def stop(self, settings: Settings, wait: bool) -> None:
        with self._lock:
            if settings in self._inherited:
                self._inherited.remove(settings)
            if settings in self._started:
                self._started.remove(settings)
            if self._native is not None and settings.path in self._outputs:
                self._apply()
                self.flush(settings, wait)

    def finish(self, settings: Settings, wait: bool, stop: bool = False) -> None:
        """Complete the trace at this path. Whatever records there, now or later, gets a new one."""
        with self._lock:
            was_stopped = self.output(settings) not in self._active
            if stop:
                self.stop(settings, wait)
            if self._native is None or (output := self._outputs.pop(settings.path, None)) is None:
                return
            self._native.end_replica_checks(wait)
            self._native.collect_comparisons(wait)
            # The old trace ends first: the analysis takes traces that overlap in time for one run.
            try:
                output.finish(PATIENCE_SECONDS, stopped=was_stopped)
            finally:
                self._apply()

    def report_late_evidence(self, wait: bool) -> None:
        """Before a recording stops, announce what no backward pass has. With `wait`, this may raise."""
        if self._native is not None:
            self._native.end_replica_checks(wait)
            self._native.collect_comparisons(wait)
            self._native.report_evidence(wait)

    def output(self, settings: Settings) -> Output | None:
        return self._outputs.get(settings.path)

    def flush(self, settings: Settings, wait: bool, seconds: float = 0) -> bool:
        """With `wait`, also wait for the comparisons that a device is still making. False in a stall."""
        if self._native is not None and (output := self.output(settings)):
            if settings.run_id is None:
                output.open()
            output.check_rank()
            self._native.collect_comparisons(wait)
            return output.trace.flush(seconds) or output.identity is None
        return True

    def note_uncaught_error(self, error: Error | None) -> None:
        """A write that PyTorch refused is a finding only if its error gets this far. Call before `stop`."""
        while error is not None and self._native is not None:
            lines = [line.number for line in reversed(error.stack)]
            is_refusal = self._native.note_uncaught_error(error.text.encode(errors="replace"), lines)
            error = None if is_refusal else error.cause

    def mark_step(self, settings: Settings) -> None:
        # What `vprof run` or an outer block records counts its steps as the program does.
        for output in {self.output(settings), *self._active}:
            if output is not None:
                output.trace.mark_step()

    def check_rank(self) -> None:
        for output in self._active:
            # A member of a process group is no launcher, and may be killed before its first save.
            if output.identity is None and distributed_rank() and not is_data_loader_worker():
                output.open()
            output.check_rank()

    def open_files(self, has_saved: bool) -> None:
        for output in self._active:
            if is_data_loader_worker():
                output.trace.abandon()
            # Under `vprof run`, launchers and helpers use torch too. They save nothing and leave no file.
            elif has_saved or output.settings.run_id is None:
                output.open()

    def resume_in_rank(self) -> None:
        self._started[:0], self._inherited = self._inherited, []
        self._apply()

    def judge_unreported(
        self, unreported: Sequence[tuple[object, int]], may_raise: bool
    ) -> Callable[[], None] | None:
        verdicts: list[Verdict] = []
        active = self._active
        for output in active:
            records = {record for trace, record in unreported if trace is output.trace}
            if not records or output.identity is None:
                continue
            others = [other.watch for other in active if other is not output]
            file = None if output.settings.temporary else output.file or output.settings.path
            for verdict in output.watch.judge(records, file, output.identity):
                # Nested recordings all get the finding, but there is one log.
                verdict.log &= not any(verdict.finding.key in other.logged for other in others)
                verdicts.append(verdict)
        return announcement(verdicts, may_raise) if verdicts else None

    def _load(self) -> bool:
        if self._native is None and self.failure is None:
            try:
                loaded = native.install(build.library(), self)
                atexit.register(self._exit)
                self_test.check_hooks(loaded)
                remember_script()
                _set_budget(loaded.set_copy_budget, "VPROF_COPY_BUDGET")
                _set_budget(loaded.set_repair_budget, "VPROF_REPAIR_BUDGET")
                self._native = loaded
            except Exception as error:
                self.failure = str(error)
                warn(f"training goes on unrecorded: {error}")
        return self.failure is None

    def _apply(self) -> None:
        assert self._native is not None
        paths = {settings.path: settings for settings in reversed(self._started)}
        active = []
        for path, settings in reversed(paths.items()):
            output = self._outputs.pop(path, None) or Output(self._native.Trace(settings.max_bytes), settings)
            self._outputs[path] = output
            active.append(output)
        for output in {*self._active, *active}:
            output.watch.listen([each for each in self._started if each.path == output.settings.path])
        self._active = active
        while len(self._outputs) > max(_MOST_OUTPUTS, len(active)):
            self._outputs.pop(next(iter(self._outputs))).finish(0, stopped=True)
        options = native.Options(
            **strongest_checks(self._started),
            audit_interval=_audit_interval(os.environ.get("VPROF_AUDIT_INTERVAL", "").strip()),
            repair=any(settings.repair for settings in self._started),
            strict=any(settings.strict for settings in self._started),
        )
        self._native.record_to([output.trace for output in active], options)

    def _finish_with_worker(self) -> None:
        """A child of multiprocessing may leave through os._exit, which runs these and no atexit."""

        def finish() -> None:
            if multiprocessing.parent_process() is not None:
                self._finish_outputs()

        multiprocessing.util.Finalize(None, finish, exitpriority=0)

    def _finish_outputs(self) -> None:
        if self._native is None:
            return
        if error := fatal_error():
            self.note_uncaught_error(error)
        with self._lock:
            if error and not is_data_loader_worker():
                if spawn_arguments() or distributed_rank():  # a forked rank, before its first collective
                    self.resume_in_rank()
                for output in self._active:
                    output.open_for_error(error)
            self.check_rank()
            self._native.end_replica_checks(error is None)
            for settings in self._started:
                self.flush(settings, wait=False)
            # After a failure a device may hang in a collective, so nothing waits for it then.
            self._native.collect_comparisons(error is None)
            with suppress(KeyboardInterrupt, SystemExit):  # the traces are still to be completed
                self._native.report_evidence(False)
            running = self._active
            self._started.clear()
            self._apply()
            self._native.give_up_comparisons()
            deadline = time.monotonic() + PATIENCE_SECONDS
            for output in self._outputs.values():
                output.finish(max(0.1, deadline - time.monotonic()), error, stopped=output not in running)

    def _exit(self) -> None:
        self._finish_outputs()
        if self._native is not None:
            self._native.disconnect()
        self.failure = self.failure or "the process is exiting"

    def _before_fork(self) -> None:
        self._in_job_at_fork = bool(self._started) and distributed_rank() is not None
        for output in list(self._outputs.values()):
            output.trace.before_fork()

    def _after_fork(self) -> None:
        # The C++ side has dropped the files already.
        self._lock = threading.RLock()
        self.is_forked = True
        self._inherited = [] if self._in_job_at_fork else [*self._inherited, *self._started]
        self._started, self._outputs, self._active = [], {}, []
        if self._native is not None:
            self._native.set_may_become_rank(bool(self._inherited))


def _set_budget(setter: Callable[[int], None], variable: str) -> None:
    try:
        if text := os.environ.get(variable):
            setter(min(parse_size(text), 1 << 62))
    except ValueError as error:
        warn(f"{variable} is ignored: {error}")


@cache  # so that a program that records each step is warned once
def _audit_interval(text: str) -> int:
    if text.isdecimal() and len(text) < 100 and int(text) > 0:
        return min(int(text), 1 << 30)
    if text:
        warn(f"VPROF_AUDIT_INTERVAL is ignored: {text!r} is not a number of steps; write it like 1 or 256")
    return native.DEFAULT_AUDIT_INTERVAL


RECORDER = Recorder()
