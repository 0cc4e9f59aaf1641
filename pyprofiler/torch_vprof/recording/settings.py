"""What a recording is asked to do. `vprof run` hands this to its processes in the environment."""

import json
import operator
import os
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch_vprof.analysis.job.job import Job

RUN_VARIABLE = "VPROF_RUN"
RECORD_VARIABLE = "VPROF_RECORD"
DEFAULT_MAX_BYTES = 64 << 20
_LEAST_MAX_BYTES = 64 << 10
_MOST_MAX_BYTES = 64 << 30
_SIZE = re.compile(r"(\d{1,20}(?:\.\d{1,20})?)\s*(?:([kmgt])(i?b)?|b)?", re.IGNORECASE | re.ASCII)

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
    return Settings(checked_path(path), _checked_max_bytes(max_bytes), **options)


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


def _checked_max_bytes(max_bytes: int) -> int:
    try:
        size = operator.index(max_bytes)
    except TypeError:
        raise TypeError(f"max_bytes must be an integer, such as 64 << 20, not {max_bytes!r}") from None
    if not _LEAST_MAX_BYTES <= size <= _MOST_MAX_BYTES:
        raise ValueError(f"max_bytes must be from 64 KiB to 64 GiB, not {size:,} bytes")
    return size


def parse_size(text: str) -> int:
    """Read 65536, 64M, 64MiB or 1.5G. As in GNU's tools, MB is a million bytes."""
    match = _SIZE.fullmatch(text.strip().replace("_", ""))
    if match is None:
        raise ValueError(f"{text!r} is not a size; write it like 64M, 1.5G or 1048576")
    number, prefix, unit = match.groups("")
    base = 1000 if unit.lower() == "b" else 1024
    return int(Fraction(number) * base ** ("kmgt".index(prefix.lower()) + 1 if prefix else 0))
