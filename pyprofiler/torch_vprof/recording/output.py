"""One trace of this process: its file, and what the file says about the process."""

import json
import os
import threading
import time
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

from torch_vprof.recording import files
from torch_vprof.recording.file_work import FileWork, Stalled
from torch_vprof.recording.identity import Rank, current_identity, distributed_rank, rank_of_early_failure
from torch_vprof.recording.native import NativeTrace
from torch_vprof.recording.own_errors import warn
from torch_vprof.recording.process_text import Error
from torch_vprof.recording.settings import Settings, strongest_checks
from torch_vprof.recording.watch import Watch
from torch_vprof.trace.model import Identity

# Each takes room in the trace, and a program may catch errors at each step.
_MOST_ESCAPES = 4


class Output:
    def __init__(self, trace: NativeTrace, settings: Settings) -> None:
        self.trace = trace
        self.settings = replace(settings, on_finding=None)  # which could keep a whole model alive
        self.watch = Watch(trace)
        self.failure: str | None = None
        self.identity: Identity | None = None
        self._file: tuple[str, os.stat_result] | None = None
        self._fd: int | None = None  # the C++ side owns it
        self._file_work = FileWork()
        self._escapes = 0
        self._began = time.time_ns()
        self._lock = threading.RLock()

    @property
    def file(self) -> str | None:
        if (file := self._file) is None:
            return None
        try:
            return self._file_work.run(lambda: files.current_name(*file))
        except Stalled:
            return file[0]

    def open(self, rank: Rank | None = None) -> None:
        """Make the file, as late as possible: the rank may not be known before."""
        with self._lock:
            if self.identity is not None or self.trace.closed():
                return
            identity = replace(current_identity(rank), **strongest_checks([self.settings]))
            self._identify(identity)
            with suppress(Stalled):  # the trace is kept in memory until the file is there
                self._file_work.run(lambda: self._create(identity))

    def _create(self, identity: Identity) -> None:
        try:
            with files.vacated(files.wanted_name(self.settings.path, identity)) as name:
                fd = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
                self._file, self._fd = (name, os.fstat(fd)), fd
                self.trace.name_file(os.fsencode(name))
                self.trace.attach(fd)
        except Exception as error:
            self.trace.abandon()
            self.failure = (
                f"{self.settings.path} cannot be written: {getattr(error, 'strerror', None) or error}"
            )
            warn(f"recording stopped, because {self.failure}. Training goes on. Choose another path.")

    def open_for_error(self, error: Error) -> None:
        """A rank that fails before its first save may be the first to fail. A launcher only reports that."""
        if self.identity is not None or (rank := rank_of_early_failure(error)) is None:
            return
        # Whoever has seen another process write in its rank's name, or has no rank, has started that process.
        path, own = self.settings.path, None if rank.source is None else rank.rank
        with suppress(Stalled):
            if not distributed_rank() and self._file_work.run(
                lambda: files.has_trace_since(path, self._began, own)
            ):
                return
        self.open(rank)

    def note_escape(self, error: Error) -> None:
        fields = error.for_trace()
        escaped = " at ".join(filter(None, (fields["error"], fields["error_place"])))
        self.open()
        if self.identity is not None and self.identity.escaped != escaped and self._escapes < _MOST_ESCAPES:
            self._escapes += 1
            self._update(escaped=escaped)

    def note_checks(self, settings: Settings) -> None:
        checks = strongest_checks([self.settings, settings])
        if checks != strongest_checks([self.settings]):
            self.settings = replace(self.settings, **checks)
            self._update(**checks)

    def check_rank(self) -> None:
        known = self.identity
        rank = distributed_rank() if known else None
        if known is None or rank is None or rank == (known.rank, known.world_size, known.rank_source):
            return
        # The thread that waits for this call may hold the lock. Another call will follow.
        if not self._lock.acquire(blocking=False):
            return
        try:
            moved = replace(known, rank=rank.rank, world_size=rank.world_size)
            wanted = files.wanted_name(self.settings.path, moved)
            if wanted != files.wanted_name(self.settings.path, self.identity or known):
                with suppress(OSError):  # the rank inside the file is what counts
                    self._file_work.run(lambda: self._rename(wanted))
            self._update(
                rank=rank.rank,
                world_size=rank.world_size,
                rank_source=rank.source,
                rendezvous=current_identity().rendezvous,
            )
        finally:
            self._lock.release()

    def finish(self, seconds: float, error: Error | None = None, stopped: bool = False) -> None:
        """A recording that was `stopped` earlier has lost nothing if its file has been disposed of since."""
        with suppress(Stalled):
            if stopped and not self._file_work.run(self._has_file):
                self.trace.abandon()
                return
        self.check_rank()
        if error:
            self._update(**error.for_trace())
        if not self.trace.finish(seconds) and seconds:
            warn(
                f"the trace at {self.settings.path} is incomplete, because the file system does not answer. "
                "Each finding that it lacks has been logged."
            )

    def _has_file(self) -> bool:
        # By descriptor, since a file that has only been moved is still to be completed.
        with suppress(OSError):
            if self._file is not None and self._fd is not None:
                now = os.fstat(self._fd)
                return os.path.samestat(now, self._file[1]) and now.st_nlink > 0 and now.st_size > 0
        return False

    def _rename(self, wanted: str) -> None:
        if self._file is not None and (old := files.current_name(*self._file)):
            with files.vacated(wanted) as name:
                os.rename(old, name)
                self._file = name, self._file[1]
                self.trace.name_file(os.fsencode(name))

    def _update(self, **changes: Any) -> None:
        with self._lock:
            if self.identity is not None:
                self._identify(replace(self.identity, **changes))

    def _identify(self, identity: Identity) -> None:
        self.identity = identity
        encoded = json.dumps(asdict(identity), separators=(",", ":"))
        self.trace.identify(identity.rank, identity.world_size, encoded)
