"""Run the command once, pass by pass, and only as far as the caller wants."""

import os
import shutil
import socket
import subprocess
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import NamedTuple

from torch_vprof.analysis.findings.finding import Finding
from torch_vprof.analysis.job.job import Job
from torch_vprof.recording import autostart
from torch_vprof.recording.settings import Settings
from torch_vprof.recording.trial.protocol import VARIABLE, Mode, Pass, Plan
from torch_vprof.trace.model import TraceError
from torch_vprof.verifying.confining import CannotVerify, Supervision

Process = tuple[int, int]  # a rank, and how many processes of that rank came before
Step = tuple[Process, int]

_POLL_SECONDS = 0.05
# How long a process waits between two passes for the others to get there. It cannot wait for good, since they
# may need something that it sends afterwards.
_HOLD_SECONDS = 5.0
_OUTPUT_SHOWN = 2000
# Without the second and third, cuBLAS and Inductor give other bits from run to run.
_REPEATABLE = {
    "PYTHONHASHSEED": "0",
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
    "TORCHINDUCTOR_DETERMINISTIC": "1",
}


class Command(NamedTuple):
    words: list[str]
    folder: Path  # ours alone, for traces and edited copies
    supervision: Supervision
    settings: Settings  # of every run, but for its id and `repair`

    def copy_of(self, path: str) -> str:
        return f"{self.folder}/edited{path}"


class Run:
    """Iterate over `passes()` inside `started()`. Leaving that block ends the command."""

    def __init__(
        self,
        command: Command,
        edited: Mapping[str, bytes],
        repair: bool,
        mode: Mode,
        show: Callable[[int], None],
    ) -> None:
        self.counts: dict[Process, int] = {}
        self.status: int | None = None  # None unless the command ended by itself
        self._command = command
        self._traces = Path(command.settings.path)
        self._settings = replace(command.settings, run_id=uuid.uuid4().hex, repair=repair)
        copies = {path: command.copy_of(path) for path in edited}
        self._plan = Plan(str(command.folder / "socket"), copies, not command.supervision.is_confined, mode)
        self._edited = edited
        self._show = show
        self._connections: dict[Connection, Process | None] = {}
        self._waiting: dict[Connection, float] = {}  # for an answer, and since when
        self._job: Job | None = None
        self._next_look = 0.0

    @contextmanager
    def started(self) -> Iterator["Run"]:
        with ExitStack() as stack:
            try:
                self._start(stack)
            except OSError as error:
                name = error.filename or self._plan.socket
                raise CannotVerify(f"cannot run the command: {name!r}: {error.strerror or error}") from error
            yield self

    def _start(self, stack: ExitStack) -> None:
        supervision = self._command.supervision
        shutil.rmtree(self._traces, ignore_errors=True)
        for path, data in self._edited.items():
            copy = Path(self._plan.edited[path])
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(data)
        Path(self._plan.socket).unlink(missing_ok=True)
        self._listener = stack.enter_context(socket.create_server(self._plan.socket, family=socket.AF_UNIX))
        environment = _REPEATABLE | os.environ | autostart.variables(self._settings) | supervision.environment
        environment |= {VARIABLE: self._plan.encode(), "VPROF_AUDIT_INTERVAL": "1"}
        # To rewrite assertions, pytest would read the original of an edited test.
        environment["PYTEST_ADDOPTS"] = f"{environment.get('PYTEST_ADDOPTS', '')} --assert=plain"
        with open(self._command.folder / "output", "wb") as output:
            self._process = subprocess.Popen(
                [*supervision.prefix, *self._command.words],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        stack.callback(self._end)

    def passes(self, is_done: Callable[[Process], bool]) -> Iterator[tuple[Step, Pass]]:
        """A process that `is_done` is kept waiting, and the iteration ends when all are."""
        released: set[Connection] = set()  # waited in vain once, and are not held up again
        while True:
            now = time.monotonic()
            overdue = {each for each, since in self._waiting.items() if now - since > _HOLD_SECONDS}
            done = {each for each, process in self._connections.items() if process and is_done(process)}
            all_done = len(done) == len(self._connections) > 0
            if all_done and (overdue or self._all_waiting()):
                return
            released |= overdue
            for connection in self._waiting.keys() - (done if all_done else done - released):
                del self._waiting[connection]
                with suppress(OSError):
                    connection.send_bytes(b"")
            ready = wait([self._listener, *self._connections], _POLL_SECONDS)
            if not ready and self._process.poll() is not None:
                self.status = self._process.returncode
                return
            for each in ready:
                if isinstance(each, Connection):
                    yield from self._receive(each)
                else:
                    self._connections[Connection(self._listener.accept()[0].detach())] = None

    def _all_waiting(self) -> bool:
        """Ranks that have yet to reach their first pass count too."""
        job = self.job(fresh=True)
        return len(self._waiting) == len(self._connections) and (
            job is None or all((rank, 0) in self.counts for rank in job.ranks)
        )

    def _receive(self, connection: Connection) -> Iterator[tuple[Step, Pass]]:
        try:
            noted: Pass = connection.recv()
        except (OSError, EOFError):
            del self._connections[connection]
            self._waiting.pop(connection, None)
            connection.close()
            return
        new = noted.rank, sum(rank == noted.rank for rank, _ in self.counts)
        process = self._connections[connection] = self._connections[connection] or new
        self._waiting[connection] = time.monotonic()
        self.counts[process] = self.counts.get(process, 0) + 1
        self._show(max(self.counts.values()))
        yield (process, self.counts[process] - 1), noted

    def job(self, fresh: bool = False) -> Job | None:
        """What has been recorded. Unless `fresh`, it lags so that reading takes little of the run's time."""
        began = time.monotonic()
        if fresh or began >= self._next_look:
            with suppress(TraceError):
                files = sorted(self._traces.glob("*.bin"))
                self._job = self._settings.load_job(files, run_id=self._settings.run_id)
            self._next_look = began + 4 * (time.monotonic() - began)
        return self._job

    def findings(self, fresh: bool = False) -> tuple[Finding, ...]:
        job = self.job(fresh)
        return job.findings if job else ()

    def output(self) -> str:
        with open(self._command.folder / "output", "rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _OUTPUT_SHOWN))
            return file.read().decode(errors="replace").strip()

    def _end(self) -> None:
        """The supervisor returns once every process of the command has ended."""
        self._process.terminate()
        self._listener.close()
        for connection in self._connections:
            connection.close()
        self._process.wait()
