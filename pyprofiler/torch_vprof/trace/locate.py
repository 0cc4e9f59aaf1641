"""Find the trace files that paths, folders and globs stand for."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterable

from torch_vprof.trace.model import TraceError

# What the recorder adds to NAME in NAME.bin: a rank, a pid, or the start time of a trace set aside.
_ADDITION = re.compile(r"\.(?:rank-?\d+|pid\d+|\d{8}T\d{6}(?:\.\d+)?)$")


def find_traces(paths: Iterable[str | os.PathLike[str]]) -> list[str]:
    """List each file once, or raise `TraceError` for a path that stands for none."""
    families: dict[str, dict[str, list[str]]] = {}
    found: dict[object, str] = {}
    for given in paths:
        for file in _expand(os.path.expanduser(os.fsdecode(given)), families):
            found.setdefault(os.path.realpath(file), file)
    if not found:
        raise TraceError("no trace was named; give a trace file, a folder or a glob")
    return sorted(found.values())


def _expand(path: str, families: dict[str, dict[str, list[str]]]) -> list[str]:
    if os.path.isdir(path):
        files = _in_folder(path)
        if not files:
            raise TraceError(
                f"{path}: no trace (*.bin) in this folder. A process leaves one once it has saved a "
                f"tensor for backward; for subfolders, give the glob '{os.path.join(path, '**', '*.bin')}'"
            )
        return files

    files = [path] if os.path.lexists(path) else []
    if path.endswith(".bin"):
        folder, name = os.path.split(path)
        # A shell may hand us ten thousand files of one folder: list it once.
        if folder not in families:
            families[folder] = _families(folder)
        files += families[folder].get(name, [])
    if not files and re.search(r"[*?[]", path):
        for match in glob.glob(path, recursive=True):
            files += _in_folder(match) if os.path.isdir(match) else [match]
        if not files:
            raise TraceError(f"{path}: no file matches; check the pattern")
    if not files:
        raise TraceError(f"{path}: no such file or folder; give the path that was recorded to")
    return files


def _in_folder(folder: str) -> list[str]:
    try:
        with os.scandir(folder or ".") as entries:
            return [
                os.path.join(folder, e.name) for e in entries if e.name.endswith(".bin") and not e.is_dir()
            ]
    except OSError as error:
        raise TraceError(f"{folder}: cannot be listed: {error.strerror}") from error


def _families(folder: str) -> dict[str, list[str]]:
    """Map each NAME.bin to the files in a folder that the recorder derived from it."""
    try:
        files = _in_folder(folder)
    except (TraceError, ValueError):
        return {}  # the folder may be part of a glob, or allow opening but not listing
    families = defaultdict(list)
    for file in files:
        stem = os.path.basename(file).removesuffix(".bin")
        while addition := _ADDITION.search(stem):
            stem = stem[: addition.start()]
            families[f"{stem}.bin"].append(file)
    return families
