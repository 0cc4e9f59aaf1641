"""Who this process is in its job. The recorder only looks: it never calls a collective."""

import os
import platform
import socket
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import torch

from torch_vprof import torch_facts
from torch_vprof.recording.process_text import Error, command, spawn_arguments
from torch_vprof.recording.settings import Settings
from torch_vprof.trace.model import Identity
from torch_vprof.trace.process import process_token

_DISTRIBUTED = "torch.distributed"
# The innermost launcher first, as they usually nest: torchrun runs under either of the others, and mpirun
# starts its daemons as the tasks of a SLURM step.
_RANK_VARIABLES = {
    "RANK": ("WORLD_SIZE",),
    "OMPI_COMM_WORLD_RANK": ("OMPI_COMM_WORLD_SIZE",),
    "PMI_RANK": ("PMI_SIZE",),
    "SLURM_PROCID": ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", "SLURM_NPROCS"),
}
_MPI_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMI_RANK")
_LONGEST_ID = 200


class Rank(NamedTuple):
    rank: int
    world_size: int
    source: str | None


def distributed_rank() -> Rank | None:
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return None
    try:
        return Rank(torch.distributed.get_rank(), torch.distributed.get_world_size(), _DISTRIBUTED)
    except (ValueError, RuntimeError):
        return None  # another thread is destroying the group


def _environment_rank() -> Rank:
    return next(iter(_launchers_ranks()), Rank(0, 1, None))


def _launchers_ranks() -> list[Rank]:
    """What each launcher of this process says, the innermost first."""
    # A batch script has SLURM_PROCID=0 too, but no step. The id of salloc's shell is too long for a number.
    in_step = _number("SLURM_STEP_ID") is not None or _number("SLURM_STEPID") is not None
    ranks = []
    for variable, size_variables in _RANK_VARIABLES.items():
        if (rank := _number(variable)) is not None and (in_step or variable != "SLURM_PROCID"):
            size = next(filter(None, map(_number, size_variables)), 1)
            ranks.append(Rank(rank, max(size, rank + 1), variable))
    if ranks and ranks[-1].source == "SLURM_PROCID" and ranks[-1].world_size > 1:
        return [rank for rank in ranks[:-1] if not _came_through_srun(rank.source or "")] + ranks[-1:]
    return ranks


def _came_through_srun(variable: str) -> bool:
    """Whether a rank is only that of whoever called srun, which copies its environment to every task."""
    if variable in _MPI_VARIABLES and _number(_RANK_VARIABLES[variable][0]) is None:
        return True  # mpirun would have given the size too
    if variable == "RANK" and "TORCHELASTIC_RUN_ID" not in os.environ:
        return False  # the task's own script may have worked it out, before an exec
    try:
        at_start = Path(f"/proc/{_number('SLURM_TASK_PID')}/environ").read_bytes().split(b"\0")
    except OSError:
        return False
    # In a container the task's pid may be another process's, which would not hold that pid itself.
    return all(os.fsencode(f"{name}={os.environ[name]}") in at_start for name in ("SLURM_TASK_PID", variable))


def _number(variable: str) -> int | None:
    text = os.environ.get(variable, "").strip()
    return int(text) if text.isdecimal() and len(text) < 10 else None


def _launcher_id() -> str | None:
    if (elastic := os.environ.get(torch_facts.ELASTIC_RUN_ID.text, "none")) not in ("none", ""):
        return elastic[:_LONGEST_ID]
    if job := os.environ.get("SLURM_JOB_ID") or os.environ.get("SLURM_JOBID"):
        # The ranks on mpirun's own node may be in no step, while the others are in that of its daemons.
        under_mpirun = any(rank.source in _MPI_VARIABLES for rank in _launchers_ranks())
        step = "mpi" if under_mpirun else os.environ.get("SLURM_STEP_ID", "batch")
        return f"slurm-{job}.{step}"[:_LONGEST_ID]
    return None


def current_identity(rank: Rank | None = None) -> Identity:
    rank = rank or distributed_rank() or _environment_rank()
    address, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
    run = Settings.of_this_run()
    return Identity(
        rank=rank.rank,
        world_size=rank.world_size,
        rank_source=rank.source,
        host=socket.gethostname(),
        pid=os.getpid(),
        process=process_token(os.getpid()),
        launcher_id=_launcher_id(),
        run_id=run.run_id if run else None,
        rendezvous=f"{address}:{port}"[:_LONGEST_ID] if address and port else None,
        attempt=_number(torch_facts.ELASTIC_RESTART_COUNT.text) or 0,
        torch=str(torch.__version__),
        python=platform.python_version(),
        command=command(),
    )


def rank_of_early_failure(error: Error) -> Rank | None:
    """The rank of a process that has failed before its first save. None where it looks like a launcher."""
    if error.kind == KeyboardInterrupt.__name__:  # it was stopped, and has not failed
        return None
    if rank := distributed_rank():
        return rank
    if any(code.holds(line.file, line.function) for code in torch_facts.LAUNCHERS for line in error.stack):
        return None
    rank = _environment_rank()
    if rank.source is None and isinstance(index := next(iter(spawn_arguments()[1:]), None), int):
        return Rank(index, index + 1, torch_facts.SPAWN_MODULE)
    # What srun or mpirun starts may be a script that runs torchrun.
    is_childs = error.kind == subprocess.CalledProcessError.__name__
    return None if is_childs and rank.source != "RANK" else rank


def is_data_loader_worker() -> bool:
    """These inherit their parent's rank, and are never recorded."""
    data = sys.modules.get(torch_facts.DATA_LOADER_MODULE)
    worker_info = getattr(data, torch_facts.DATA_LOADER_WORKER_INFO.text, None)
    return worker_info is not None and worker_info() is not None
