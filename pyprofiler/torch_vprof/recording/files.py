"""Choose a trace's file name, without ever destroying an earlier finding."""

import fcntl
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timezone
from itertools import count

from torch_vprof.recording import stdio
from torch_vprof.trace.locate import find_traces
from torch_vprof.trace.model import Identity, Trace, TraceError
from torch_vprof.trace.reader import is_alive, summarize_trace

_LOCK_TRIES = 200


def wanted_name(path: str, identity: Identity) -> str:
    if path.endswith(".bin"):
        return _with(path, f"rank{identity.rank}") if identity.world_size > 1 else path
    host = re.sub(r"[^\w.-]", "_", identity.host or "")
    return os.path.join(path, f"rank{identity.rank}.{host}.{identity.pid}.bin")


@contextmanager
def vacated(wanted: str) -> Iterator[str]:
    """Give a name at which there is no file. The caller puts its trace there before the block ends.

    Nothing that is opened in the block takes the descriptor of a closed standard stream.
    """
    folder = os.path.dirname(wanted)
    os.makedirs(folder, exist_ok=True)
    with stdio.reserved(), _locked(folder):
        name = wanted
        while not _make_way(name):
            name = _with(name, f"pid{os.getpid()}")
        yield name


def current_name(name: str, status: os.stat_result) -> str | None:
    """Find an open trace, which a process on another host may have set aside."""
    folder = os.path.dirname(name)
    with suppress(OSError):
        if os.path.samestat(os.stat(name), status):
            return name
    with suppress(OSError), os.scandir(folder) as entries:
        return next((entry.path for entry in entries if entry.inode() == status.st_ino), None)
    return None


def has_trace_since(path: str, since_ns: int, rank: int | None) -> bool:
    """Tell whether a process of this rank, or of any, has written a trace to this path since then."""
    with suppress(TraceError, OSError):
        for file in find_traces([path]):
            named = re.findall(r"\brank(\d+)\.", os.path.basename(file)) or ["0"]
            if rank in (None, int(named[-1])) and os.stat(file).st_mtime_ns >= since_ns:
                return True
    return False


def _with(name: str, addition: str) -> str:
    return f"{name.removesuffix('.bin')}.{addition}.bin"


@contextmanager
def _locked(folder: str) -> Iterator[None]:
    """Keep two processes from taking one name. Training never waits long for this, nor fails without it."""
    fd = None
    with suppress(OSError):
        fd = os.open(folder, os.O_RDONLY)
        for _ in range(_LOCK_TRIES):
            with suppress(BlockingIOError):
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            time.sleep(0.005)
    try:
        yield
    finally:
        if fd is not None:
            os.close(fd)


def _make_way(name: str) -> bool:
    """Remove or set aside what is at this name. False where a live process is writing there."""
    if not os.path.lexists(name):
        return True
    if not os.path.isfile(name):
        raise OSError(f"{name} is not a regular file")
    status = os.stat(name)
    try:
        trace, evidence = summarize_trace(name)
    except TraceError:
        trace, evidence = None, ()
    if trace is not None and trace.status != "complete" and is_alive(trace.identity):
        return False
    if status.st_size == 0 or (trace is not None and not evidence and _ended_well(trace)):
        os.unlink(name)
    else:
        os.rename(name, _dated(name, trace.start if trace else status.st_mtime_ns))
    return True


def _ended_well(trace: Trace) -> bool:
    return trace.status == "complete" and not (trace.dropped_evidence or trace.identity.error)


def _dated(name: str, start_ns: int) -> str:
    def name_at(microseconds: int) -> str:
        seconds, fraction = divmod(microseconds, 10**6)
        return _with(name, f"{datetime.fromtimestamp(seconds, timezone.utc):%Y%m%dT%H%M%S}.{fraction:06}")

    return next(dated for dated in map(name_at, count(start_ns // 1000)) if not os.path.lexists(dated))
