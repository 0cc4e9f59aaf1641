"""What a recording is asked to do. `vprof run` hands this to its processes in the environment."""

import json
import os
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch_vprof.sizes import DEFAULT_MAX_BYTES, checked_max_bytes

if TYPE_CHECKING:
    from torch_vprof.analysis.job.job import Job

RUN_VARIABLE = "VPROF_RUN"
RECORD_VARIABLE = "VPROF_RECORD"

OnFinding = Callable[[dict[str, Any]], object]


@dataclass(frozen=True, eq=False)
class Settings:
    path: str  # absolute, so that a later chdir does not move the trace
    max_bytes: int = DEFAULT_MAX_BYTES
    nan: bool = False
    deep: bool = False
    run_id: str | None = None  # set where `vprof run`, not the program, asked for the recording
    audit: bool | None = None
    repair: bool = False
    strict: bool = False
    ignore: tuple[str, ...] = ()  # these two include what [tool.vprof] says
    tolerance: float = 0.0
    temporary: bool = False  # the trace is deleted once it has been read, so no message may point at it
    on_finding: OnFinding | None = None  # stays in this process

    def __post_init__(self) -> None:
        object.__setattr__(self, "ignore", tuple(self.ignore))  # JSON gives a list

    def encode(self) -> str:
        return json.dumps({**vars(self), "on_finding": None})

    @staticmethod
    def of_this_run() -> "Settings | None":
        encoded = os.environ.get(RUN_VARIABLE)
        return Settings(**json.loads(encoded)) if encoded else None

    def load_job(self, files: Iterable[str | os.PathLike[str]], **options: Any) -> "Job":
        """Analyse these traces, and suppress the findings that this recording accepts."""
        from torch_vprof.analysis.job.load import load_job

        return load_job(files, ignore=self.ignore, tolerance=self.tolerance, **options)


def checked_settings(path: str | os.PathLike[str], max_bytes: int, **options: Any) -> Settings:
    """From what a user has given. Raises `TypeError` or `ValueError`, with the remedy."""
    return Settings(checked_path(path), checked_max_bytes(max_bytes), **options)


def strongest_checks(recordings: Collection[Settings]) -> dict[str, Any]:
    """Recordings that overlap share the hooks, so each gets at least what it asked for."""
    return {
        "nan": any(each.nan for each in recordings),
        "deep": any(each.deep for each in recordings),
        "audit": max((each.audit for each in recordings), key=[False, None, True].index, default=None),
    }


def checked_path(path: str | os.PathLike[str]) -> str:
    if not isinstance(path, (str, bytes, os.PathLike)):
        hint = "; as a decorator, write @record()" if callable(path) else ""
        raise TypeError(f"path must name a .bin file or a folder, not {type(path).__name__}{hint}")
    name = os.fsdecode(path)
    if not name or "\0" in name:
        raise ValueError(f"path must name a .bin file or a folder, not {name!r}")
    name = os.path.expanduser(name)
    try:
        return os.path.abspath(name)
    except FileNotFoundError:  # the working folder has been deleted, which the attempt to write will report
        return os.path.join(os.curdir, name)
