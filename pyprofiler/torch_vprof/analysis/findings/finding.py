"""A finding: one pair of locations in the source, with everything that was seen of it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch_vprof.analysis.findings.example import Example
from torch_vprof.analysis.findings.locations import Location
from torch_vprof.trace.model import Evidence, TensorInfo


class Share(NamedTuple):
    """One rank's part in a finding."""

    rank: int
    occurrences: int
    first_step: int
    last_step: int


class Onset(NamedTuple):
    """An occurrence at a finding's first step. A table's row takes all of these from that one."""

    tensor: str | None  # the name of a parameter or buffer
    module: str | None  # in which the save was made
    cause: str | None
    write_op: str | None


class Repairs(NamedTuple):
    """What `repair=True` did at a finding's occurrences."""

    everywhere: bool = False
    largest_copy: int | None = None  # in bytes; None where no occurrence was repaired
    unrepaired: tuple[str, ...] = ()  # why others were not; docs/repair.md lists them

    @staticmethod
    def of(evidence: Evidence) -> "Repairs":
        unrepaired = (evidence.unrepaired,) if evidence.unrepaired else ()
        return Repairs(evidence.repair_bytes is not None, evidence.repair_bytes, unrepaired)

    @staticmethod
    def joined(parts: Iterable["Repairs"]) -> "Repairs":
        everywhere, copies, unrepaired = zip(*parts, strict=True)
        largest = max((size for size in copies if size is not None), default=None)
        return Repairs(all(everywhere), largest, tuple(sorted(set().union(*unrepaired))))


@dataclass(frozen=True)
class Finding:
    example: Example
    shares: tuple[Share, ...]  # by rank
    tensors: tuple[TensorInfo, ...]
    saved_modules: tuple[str, ...]
    write_modules: tuple[str, ...]
    raised: bool  # PyTorch raised at one of the occurrences
    repairs: Repairs = Repairs()  # noqa: RUF009
    earliest: Onset | None = field(default=None, compare=False)  # None where the example is all there is

    @property
    def repaired(self) -> bool:
        """Backward got the saved values at every occurrence."""
        return self.repairs.everywhere

    @property
    def let_pass(self) -> bool:
        """Training went on. A conflict at which neither PyTorch nor repair acted lay behind another error."""
        was_read = self.repairs.largest_copy is not None or bool({*self.repairs.unrepaired} - {"not_reached"})
        return not self.raised and (self.kind != "conflict" or was_read)

    @property
    def key(self) -> tuple[str, tuple[str, int, str, int], tuple[str, int, str, int]]:
        """Equal for findings of one kind at one pair of locations."""
        example = self.example
        return example.evidence.kind, example.saved.key, example.write.key

    @property
    def kind(self) -> str:
        return self.example.evidence.kind

    @property
    def cause(self) -> str | None:
        """Who wrote, for `conflict` and `silent`."""
        return self.example.cause

    @property
    def saved(self) -> Location:
        return self.example.saved

    @property
    def write(self) -> Location:
        return self.example.write

    @property
    def ranks(self) -> tuple[int, ...]:
        return tuple(share.rank for share in self.shares)

    @property
    def count(self) -> int:
        return sum(share.occurrences for share in self.shares)

    @property
    def effect(self) -> float | None:
        """How wrong the gradient is that leaves the node, at the worst occurrence that was replayed."""
        return self.example.evidence.values.effect

    @property
    def sampled(self) -> bool:
        """Only audits saw it, so the count and the steps leave out those that were not audited."""
        return self.example.evidence.sampled or self.example.evidence.differs == "values"

    @property
    def first_step(self) -> int:
        return min(share.first_step for share in self.shares)

    @property
    def last_step(self) -> int:
        return max(share.last_step for share in self.shares)

    @property
    def onset(self) -> Onset:
        evidence = self.example.evidence
        name = evidence.tensor.name if evidence.tensor else None
        return self.earliest or Onset(name, evidence.saved.module or None, self.cause, evidence.write.op)
