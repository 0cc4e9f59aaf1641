"""The source locations that a finding shows, each with a label and a few words on what happened there."""

from typing import NamedTuple

from torch_vprof.analysis.findings.example import compares_outputs
from torch_vprof.analysis.findings.finding import Finding
from torch_vprof.analysis.findings.locations import Location, locate
from torch_vprof.analysis.findings.stacks import recomputation
from torch_vprof.analysis.fixes.mode_advice import is_decorated
from torch_vprof.analysis.fixes.refusal_advice import is_leaf, is_overlap
from torch_vprof.reports.prose.wording import name_modules
from torch_vprof.trace.model import Evidence, Moment


class Side(NamedTuple):
    label: str
    location: Location
    detail: str  # "by aten::add_, to version 1"


def save_and_write(finding: Finding, versions: bool = False) -> list[Side]:
    evidence = finding.example.evidence
    version = _version("at", evidence.saved) if versions else ""
    by = "kept by a selective checkpoint" if evidence.cached else _by_node(evidence)
    saved = _side("saved", finding.saved, by, version)
    return [saved] if evidence.unpacked and not finding.write.stack else [saved, *_writer(finding, versions)]


def source_and_write(finding: Finding) -> list[Side]:
    node = finding.example.evidence.node
    if finding.example.evidence.lent:
        return [_side("forward", finding.saved, f"whose {node or 'backward'} made the write")] * bool(
            finding.saved.stack
        ) + _writer(finding)
    source = f"{node} gave it to both branches" if node else "the node that shared it is unknown"
    return [_side("shared", finding.saved, source), *_writer(finding)]


def _writer(finding: Finding, versions: bool = False) -> list[Side]:
    evidence = finding.example.evidence
    write = evidence.write
    if evidence.intact and evidence.noticed:
        return [
            _side("intact", locate(evidence.intact.stack), "still as it was saved"),
            _side("changed", locate(evidence.noticed.stack), "by an unknown writer before this"),
        ]
    unknown = "by an unknown writer" if finding.cause == "unknown" else ""
    return [
        _side(
            "written",
            finding.write,
            f"by {write.op}" if write.op else "while this line ran" if evidence.traced else unknown,
            _version("to", write) if versions else "",
            _in(finding.write_modules),
            "repeated when the checkpoint recomputes" if evidence.recomputed else "",
            "into memory that had been freed" if evidence.refilled and write.stack else "",
        )
    ]


def save_and_checkpoint(finding: Finding) -> list[Side]:
    evidence = finding.example.evidence
    if compares_outputs(evidence):
        return [_side("forward", finding.saved, "the checkpoint"), _side("backward", finding.example.read)]
    sides = [_side("saved", finding.saved, "the first save that differs")]
    if evidence.other and evidence.differs == "place":
        module = f"in {name_modules((evidence.other.module,))}" if evidence.other.module else ""
        sides.append(_side("instead", locate(evidence.other.stack), module))
    return [*sides, _side("inside", finding.write, "the checkpoint")]


def save_and_two_backwards(finding: Finding) -> list[Side]:
    example = finding.example
    return [
        _side("saved", example.saved, _by_node(example.evidence)),
        _side("freed", example.write, "by this backward call" if example.write.stack else ""),
        _side("needed", example.read, "again by this one"),
    ]


def checkpoint_and_backward(finding: Finding) -> list[Side]:
    evidence = finding.example.evidence
    sides = [_side("forward", finding.saved, "the checkpoint", _in(finding.saved_modules))]
    if evidence.other and evidence.other.stack:
        how = (
            "this checkpoint"
            if evidence.refused == "two_checkpoints"
            else "this call, outside any checkpoint,"
        )
        sides.append(_side("also", locate(evidence.other.stack), f"{how} reached the parameter too"))
    return [*sides, _side("backward", finding.write)]


def two_backwards(finding: Finding) -> list[Side]:
    return [_side("first", finding.saved), _side("second", finding.write)]


def origin_and_write(finding: Finding) -> list[Side]:
    evidence = finding.example.evidence
    what = "the leaf" if is_leaf(evidence) or is_overlap(evidence) else "the view"
    nearest = "approximate: the last line that made such a view of this tensor" * evidence.approximate
    made = _side("made", finding.saved, what, _by_node(evidence), _in(finding.saved_modules), nearest)
    if evidence.use:
        return [made, *_writer(finding), _side("used", locate(evidence.use.stack), "where PyTorch raised")]
    written = _side("written", finding.write, _in(finding.write_modules))
    return [written] if is_overlap(evidence) and not finding.saved.stack else [made, written]


def refusal_and_mode(finding: Finding) -> list[Side]:
    how = (
        "by a decorated function that is called here"
        if is_decorated(finding.example)
        else "somewhere under the mode that is entered here"
    )
    return [
        _side("refused", finding.saved, _in(finding.saved_modules)),
        _side("made", finding.write, how * bool(finding.write.stack)),
    ]


def use_and_write(finding: Finding) -> list[Side]:
    return [_side("used", finding.saved, _in(finding.saved_modules)), *_writer(finding)]


def save_and_freeing(finding: Finding) -> list[Side]:
    saved = _side("saved", finding.saved, _by_node(finding.example.evidence))
    return [saved, _side("freed", finding.write, _in(finding.write_modules))]


def forward_and_backward(finding: Finding) -> list[Side]:
    evidence = finding.example.evidence
    nearest = "approximate: a neighbour's line, as the node saved nothing" if evidence.approximate else ""
    return [_side("forward", finding.saved, nearest or _by_node(evidence)), _side("backward", finding.write)]


def _side(label: str, location: Location, *details: str) -> Side:
    inside = "inside the compiled function called here" if location.only_call else "in compiled code"
    compiled = inside if location.compiled else ""
    replayed = "in a checkpoint's recomputation" if recomputation(location.stack) else ""
    return Side(label, location, ", ".join(detail for detail in (*details, compiled, replayed) if detail))


def _in(modules: tuple[str, ...]) -> str:
    return f"in {name_modules(modules)}" if modules else ""


def _by_node(evidence: Evidence) -> str:
    return f"by {evidence.node}" if evidence.node else ""


def _version(preposition: str, moment: Moment) -> str:
    return "" if moment.version is None else f"{preposition} version {moment.version}"
