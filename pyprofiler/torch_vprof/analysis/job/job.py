"""The result of analysis: the one value that every report renders."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from torch_vprof.analysis.findings.finding import Finding
from torch_vprof.analysis.findings.suppress import Rule, by_rule
from torch_vprof.trace.model import Trace


class ReplicaCoverage(NamedTuple):
    checks: int = 0  # moments at which they were compared with another rank's
    healed: int = 0  # parameters that differed, but by design or only for a while
    models_left_out: int = 0
    parameters_left_out: int = 0
    last_step: int | None = None  # at which they were compared, unless that was at the very end


@dataclass(frozen=True, slots=True)
class Member:
    """One trace of the job. A rank has several after a restart, or where it started subprocesses."""

    trace: Trace  # keeps only the evidence at which PyTorch raised, to bound a large job's memory
    findings: tuple[Finding, ...] = ()
    suppressed: tuple[Finding, ...] = ()
    restart: int = 0  # 0 in the job's first launch
    replicas: ReplicaCoverage = ReplicaCoverage()  # noqa: RUF009

    @property
    def rank(self) -> int:
        return self.trace.identity.rank


@dataclass(frozen=True, slots=True)
class OtherRun:
    """A run that lies among the given files and is left out of the report."""

    start: int  # ns since the Unix epoch
    paths: tuple[str, ...]
    ranks: tuple[int, ...]
    findings: int


@dataclass(frozen=True, slots=True)
class Unreadable:
    path: str
    error: str  # names the file and the cause


@dataclass(frozen=True, slots=True)
class Job:
    """One run with all its restarts.

    With `rank` set, `members`, `findings` and `suppressed` hold only that rank's; the rest still
    describes the whole job.
    """

    members: tuple[Member, ...]  # by rank, then by start
    findings: tuple[Finding, ...] = ()  # merged across members
    suppressed: tuple[Finding, ...] = ()  # likewise
    world_size: int = 1
    restarts: int = 0
    missing_ranks: tuple[int, ...] = ()  # left no readable trace
    first_failed_rank: int | None = None  # the earliest to meet an error that it did not survive
    first_failure: Member | None = None  # that rank's trace, which `members` may leave out
    killed_ranks: tuple[int, ...] = ()  # were interrupted with no error of their own
    outlier_ranks: tuple[int, ...] = ()  # their findings differ from those that most ranks have
    other_runs: tuple[OtherRun, ...] = ()  # newest first
    unreadable: tuple[Unreadable, ...] = ()
    ignore: tuple[str, ...] = ()
    tolerance: float = 0.0
    rank: int | None = None
    all_ranks: Job | None = None  # with `rank`, the job that it was taken from

    @property
    def whole(self) -> Job:
        return self.all_ranks or self

    @property
    def suppressions(self) -> dict[Rule, list[Finding]]:
        suppressed = (finding for member in self.members for finding in member.suppressed)
        return by_rule(suppressed, self.ignore, self.tolerance)

    @property
    def traces(self) -> tuple[Trace, ...]:
        return tuple(member.trace for member in self.members)

    @property
    def ranks(self) -> tuple[int, ...]:
        return tuple(sorted({member.rank for member in self.members}))

    @property
    def unchecked(self) -> int:
        """Saves that backward read after a write, whose values could not be compared."""
        return sum(member.trace.unchecked for member in self.members)

    @property
    def dropped_evidence(self) -> int:
        """Occurrences of findings that did not fit in their trace."""
        return sum(member.trace.dropped_evidence for member in self.members)
