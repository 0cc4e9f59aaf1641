"""What keeps the runs of a command from changing anything: a confinement, and trackers that are off."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from torch_vprof.recording.caches import cache_folders, first_writable
from torch_vprof.verifying import supervisor
from torch_vprof.verifying.supervisor import Confinement


class CannotVerify(Exception):
    """The command cannot be run or observed. The message says why."""


class Supervision(NamedTuple):
    prefix: list[str]  # goes in front of the command
    environment: dict[str, str]
    is_confined: bool


def supervise(words: list[str], folder: Path, allow_writes: bool) -> Supervision:
    """`folder` is ours alone, and has no link in its path. The command's writes to it are real."""
    environment = {
        "WANDB_MODE": "disabled",
        "SWANLAB_MODE": "disabled",
        "NEPTUNE_MODE": "offline",
        "CLEARML_OFFLINE_MODE": "1",
        "COMET_START_ONLINE": "0",
        "MLFLOW_TRACKING_URI": (folder / "mlruns").as_uri(),
        "MLFLOW_ALLOW_FILE_STORE": "true",
    }
    if allow_writes:
        return Supervision(_prefix(folder, None), environment, is_confined=False)
    (folder / "layers").mkdir()
    shared = {str(folder): str(folder)}
    with suppress(OSError):  # the build then says why it has no cache
        cache = seen = os.path.realpath(first_writable(cache_folders()))
        if os.environ.get("VPROF_CACHE_DIR"):  # which may hold the user's files too
            seen = environment["VPROF_CACHE_DIR"] = tempfile.mkdtemp(dir=folder)
        shared[seen] = cache
    # A container that hides parts of /proc allows no new one, without which a PID namespace is of no use.
    for own_pids in (True, False):
        prefix = _prefix(folder, Confinement(shared, _expected_folders(words), own_pids))
        trial = subprocess.run([*prefix, sys.executable, "-I", "-S", "-c", ""], capture_output=True)
        if trial.returncode == 0:
            return Supervision(prefix, environment, is_confined=True)
    reason = trial.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    raise CannotVerify(
        f"this system does not let `vprof fix` confine the command's writes ({reason}). With --allow-writes "
        "it runs the command several times on the real files, so point that at a scratch folder first."
    )


def _prefix(folder: Path, confinement: Confinement | None) -> list[str]:
    arguments = str(os.getpid()), str(folder), json.dumps(confinement)
    return [sys.executable, "-I", "-S", supervisor.__file__, *arguments]


def _expected_folders(words: list[str]) -> list[str]:
    """The writable folders at or above each path that the command or its environment names."""
    named = [word.rpartition("=")[2] for word in (*words, *os.environ.values())]
    found = set()
    for name in {".", "~", "/tmp", "/var/tmp", *(name for name in named if "/" in name)}:
        path = Path(os.path.realpath(os.path.expanduser(name)))
        folder = next(each for each in (path, *path.parents) if os.path.isdir(each))
        if os.access(folder, os.W_OK):
            found.add(str(folder))
    return sorted(found)
