"""The life of a saved tensor within one step, for the formats that draw it."""

from typing import NamedTuple

from torch_vprof.analysis.findings.example import Example
from torch_vprof.analysis.findings.locations import Location, locate
from torch_vprof.reports.prose.kinds import kind_of
from torch_vprof.trace.model import Moment


class Stage(NamedTuple):
    role: str  # "save", "write" or "read"
    label: str
    operator: str | None
    moment: Moment
    location: Location


def life(example: Example) -> list[Stage]:
    """The save, each write that the trace kept, and the read, in that order."""
    evidence = example.evidence
    if (labels := kind_of(example).life) is None:
        return []
    saved, written, read = labels
    stages = [Stage("save", saved, evidence.node, evidence.saved, example.saved)]
    if written:
        stages.append(Stage("write", written, evidence.write.op, evidence.write, example.write))
        stages += [Stage("write", written, later.op, later, locate(later.stack)) for later in evidence.later]
    if read:
        # One node shares a gradient and another uses it. A save is read by the node that made it.
        reader = evidence.holder if evidence.kind == "shared_gradient" else evidence.node
        stages.append(Stage("read", read, reader, evidence.read, example.read))
    return stages
