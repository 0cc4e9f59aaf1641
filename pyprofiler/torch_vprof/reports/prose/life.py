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
    """The save, each write that the trace kept, and the read or the refused use, in order of time."""
    evidence = example.evidence
    saved, written, read, begins_with_write = kind_of(example).life(evidence)
    saves = [Stage("save", saved, evidence.node, evidence.saved, example.saved)] if saved else []
    writes = []
    if written:
        writes.append(Stage("write", written, evidence.write.op, evidence.write, example.write))
        writes += [Stage("write", written, later.op, later, locate(later.stack)) for later in evidence.later]
    stages = [*writes, *saves] if begins_with_write else [*saves, *writes]
    if read and evidence.use:
        stages.append(Stage("read", read, evidence.use.op, evidence.use, locate(evidence.use.stack)))
    elif read:
        # One node shares a gradient and another uses it. A save is read by the node that made it.
        reader = evidence.holder if evidence.kind == "shared_gradient" else evidence.node
        stages.append(Stage("read", read, reader, evidence.read, example.read))
    return stages
