"""The one occurrence by which a finding is shown and advised on."""

from typing import NamedTuple

from torch_vprof.analysis.findings.locations import Location, locate
from torch_vprof.trace.model import Evidence


class Example(NamedTuple):
    evidence: Evidence
    cause: str | None
    saved: Location
    write: Location
    rank: int
    torch: str | None  # the version that made the trace

    @property
    def read(self) -> Location:
        """The backward call."""
        return locate(self.evidence.read.stack)

    @property
    def streams(self) -> tuple[int, int] | None:
        """The streams of the save and the write, where they differ on one device."""
        saved, write = self.evidence.saved, self.evidence.write
        if self.cause is None or saved.stream is None or write.stream is None:
            return None
        return (
            (saved.stream, write.stream)
            if saved.device == write.device and saved.stream != write.stream
            else None
        )


def compares_outputs(evidence: Evidence) -> bool:
    """A reentrant checkpoint saves nothing in its forward, so its mismatch is of outputs, with no line."""
    return evidence.other is not None and not evidence.other.stack
