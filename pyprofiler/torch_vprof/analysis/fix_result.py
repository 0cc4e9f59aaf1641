"""What `vprof fix` found out: the one value that its report renders."""

from dataclasses import dataclass
from typing import NamedTuple

from torch_vprof.analysis.findings.finding import Finding
from torch_vprof.analysis.fixes.patch import Change
from torch_vprof.analysis.fixes.remedy import Remedy
from torch_vprof.analysis.job.job import Job


class Harm(NamedTuple):
    """The first backward pass that goes wrong in the program as it is."""

    step: int
    rank: int
    relative: float | None  # the norm of the error over that of the true gradient; None where PyTorch raises
    worst: tuple[tuple[str, float], ...] = ()  # parameters, with their own relative errors


class Verdict(NamedTuple):
    """How a run with edits compares with the reference run."""

    problem: str = ""  # how it differs, if it does
    distance: float = 0.0  # the largest relative difference
    tensors: int = 0  # how many were compared, besides losses and gradients
    unsteady: int = 0  # how many were not, since they differ between any two runs


class Applied(NamedTuple):
    place: tuple[str, int]  # the file, and the line before any edit
    remedy: Remedy
    passed_over: Remedy | None  # the one that the advice gives, if that is unsafe


class Patch(NamedTuple):
    """Edits that were verified together."""

    applied: tuple[Applied, ...]
    changes: tuple[Change, ...]
    verdict: Verdict
    left: int  # findings, also suppressed ones, that still affect the gradient of the patched program


@dataclass(frozen=True)
class FixResult:
    job: Job  # the first run
    status: int | None  # of the reference run; None where it was stopped
    steps: int  # how many backward passes were looked at, or compared if there are findings
    runs: int = 1
    harm: Harm | None = None
    harmless_steps: int = 0  # without `harm`, the program as it is had the reference's gradient on so many
    patch: Patch | None = None  # of the user's own files
    unsafe: Patch | None = None  # on top of that, and only shown
    upstream: Patch | None = None  # of installed libraries
    remaining: tuple[tuple[Finding, str], ...] = ()  # each with why
    losses_only: bool = False  # after a refused write there is no gradient to compare with
