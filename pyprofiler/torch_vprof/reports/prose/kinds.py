"""What each kind of finding means. A new kind is one row of `KINDS`, and every format then shows it."""

import os
from collections.abc import Callable
from itertools import chain
from typing import NamedTuple

from torch_vprof import torch_facts
from torch_vprof.analysis.findings.example import Example, compares_outputs
from torch_vprof.analysis.findings.finding import Finding
from torch_vprof.analysis.findings.locations import short_location
from torch_vprof.analysis.fixes import mode_advice, refusal_advice
from torch_vprof.analysis.fixes.backward_advice import advise_recompute_mismatch, advise_shared_gradient
from torch_vprof.analysis.fixes.drift_advice import advise_drift
from torch_vprof.analysis.fixes.edits import Source
from torch_vprof.analysis.fixes.graph_advice import advise_freed_graph, advise_nan, reentrant_remedies
from torch_vprof.analysis.fixes.remedy import Remedies, Remedy, in_words
from torch_vprof.analysis.fixes.write_advice import circumstances, write_remedies
from torch_vprof.reports.prose import repair, replicas, sides, tensor
from torch_vprof.reports.prose.wording import file_and_line
from torch_vprof.trace.model import Evidence


class Life(NamedTuple):
    """What a timeline calls the save, the write and the read; None where a finding has no such moment."""

    saved: str | None
    written: str | None
    read: str | None = None
    begins_with_write: bool = False


def _life_of_a_save(evidence: Evidence) -> Life:
    if evidence.cached:
        return Life("kept", "written", "needed to recompute")
    if evidence.unpacked:
        return Life("packed", "written" if evidence.write.stack else None, "unpacked with other values")
    return Life("saved", "written", "read")


class FindingKind(NamedTuple):
    headline: Callable[[Evidence], str]
    sides: Callable[[Finding], list[sides.Side]]
    remedies: Remedies
    life: Callable[[Evidence], Life] = _life_of_a_save
    note: Callable[[Finding], str] = lambda finding: ""
    # Parts of the errors that PyTorch raises for it. Such an error gets the finding attached.
    messages: tuple[str, ...] = ()


def _conflict_headline(evidence: Evidence) -> str:
    subject = tensor.subject(evidence)
    if evidence.cached:
        return f"{subject} was overwritten while a selective checkpoint kept it"
    if evidence.values.state == "disjoint":
        return f"a write beside {subject} moved its version"
    if evidence.values.state == "equal":
        return f"a write moved the version of {subject}, but the saved values are the same"
    return f"{subject} was overwritten before backward read it"


_NOT_REACHED = "Backward stopped at another error first, and would have raised here too."
_NOT_CHECKED = "PyTorch does not check versions under saved-tensor hooks or a checkpoint."
_SAMPLED = "Seen by an audit. It may also have happened on steps that were not audited."
_UNCHECKED_READ = "PyTorch raised nothing here. Such a read gives garbage, a segfault or an illegal access."
_NOT_FOLLOWED = "Later writes were not followed, so one of them may have undone or replaced this one."


def _silent_headline(evidence: Evidence) -> str:
    if evidence.unpacked:
        return f"an unpack hook gave backward other values than those of {tensor.subject(evidence)}"
    return f"{tensor.subject(evidence)} changed before backward read it, and PyTorch raised nothing"


def _shared_headline(evidence: Evidence) -> str:
    if evidence.lent:
        return f"backward overwrote a buffer that is also the .grad of {tensor.named(evidence) or 'a leaf'}"
    return f"backward overwrote a gradient that {evidence.holder or 'autograd.grad'} had yet to use"


def _shared_life(evidence: Evidence) -> Life:
    if evidence.lent:
        return Life("forward" if evidence.saved.stack else None, ".grad overwritten")
    return Life("shared", "written", "yet to be used")


def _silent_note(finding: Finding) -> str:
    evidence = finding.example.evidence
    later = bool(evidence.write.stack) and not evidence.followed
    return " ".join(
        [_NOT_CHECKED] * (evidence.hooked and not evidence.unpacked)
        + [_NOT_FOLLOWED] * later
        + [_SAMPLED] * finding.sampled
    )


def _mismatch_headline(evidence: Evidence) -> str:
    what = "its output" if compares_outputs(evidence) else tensor.subject(evidence)
    return {
        "shape": f"a checkpoint recomputed {what} with another shape or dtype",
        "values": f"a checkpoint recomputed {what} with other values",
        "count": "a checkpoint's recomputation saved another number of tensors than its forward",
    }.get(evidence.differs or "", "a checkpoint's recomputation took another path than its forward")


def _mismatch_note(finding: Finding) -> str:
    evidence = finding.example.evidence
    before = evidence.tensor.shape if evidence.tensor else None
    if evidence.differs == "shape" and before is not None and evidence.recomputed_shape not in (None, before):
        after = evidence.recomputed_shape or ()
        return f"Its shape was {list(before)} in the forward, and {list(after)} in backward."
    return _SAMPLED if finding.sampled else ""


_PROTECTED = {
    "leaf": "{}",
    "view_of_leaf": "a view of {}",
    "several_views": "one of several views that one call returned",
    "function": "a view that a custom Function returned",
    "no_grad": "a view that was made under no_grad",
    "inference_mode": "a view that was made under inference_mode",
}


def _forbidden_headline(evidence: Evidence) -> str:
    if refusal_advice.is_overlap(evidence):
        how = (
            "whose elements share memory" if evidence.refused == "self_overlap" else "that overlaps an input"
        )
        return f"PyTorch refused a write to {tensor.named(evidence) or 'a tensor'} {how}"
    what = _PROTECTED.get(evidence.refused or "", "a view")
    if refusal_advice.is_from_backward_hook(evidence):
        what = "a view that a module's full backward hook made"
    if evidence.use:
        return f"PyTorch refused to use {what}, after a write to {tensor.named(evidence) or 'its base'}"
    leaf = tensor.named(evidence) or "a leaf that requires grad"
    return f"PyTorch refused a write to {what.format(leaf)}"


def _forbidden_life(evidence: Evidence) -> Life:
    if evidence.use:
        return Life("view made", "base written", "use refused")
    has_origin = evidence.saved.stack or not refusal_advice.is_overlap(evidence)
    return Life("made" if has_origin else None, "write refused")


def _inference_headline(evidence: Evidence) -> str:
    action = {"save": "save", "write": "write to"}.get(evidence.refused or "", "require a gradient of")
    subject = f"{name}, which" if (name := tensor.named(evidence)) else "a tensor that"
    return f"PyTorch refused to {action} {subject} was made under inference_mode"


def _inference_life(evidence: Evidence) -> Life:
    action = evidence.refused if evidence.refused in ("save", "write") else "requires_grad"
    return Life(f"{action} refused", "made under inference_mode", begins_with_write=True)


def _ready_twice_headline(evidence: Evidence) -> str:
    return f"DDP got the gradient of {tensor.named(evidence) or 'a parameter'} twice"


def _reentrant_headline(evidence: Evidence) -> str:
    if evidence.refused:
        return f"{_ready_twice_headline(evidence)}, because of a checkpoint with use_reentrant=True"
    return "autograd.grad or inputs= met a checkpoint with use_reentrant=True"


KINDS = {
    "conflict": FindingKind(
        headline=_conflict_headline,
        sides=lambda finding: sides.save_and_write(finding, versions=True),
        remedies=write_remedies,
        note=lambda finding: "" if finding.raised or repair.was_asked(finding) else _NOT_REACHED,
        messages=(
            torch_facts.SAVE_MODIFIED_ERROR,
            torch_facts.VIEW_MODIFIED_ERROR,
            torch_facts.CACHE_MODIFIED_ERROR.text,
        ),
    ),
    "silent": FindingKind(
        headline=_silent_headline,
        sides=sides.save_and_write,
        remedies=write_remedies,
        note=_silent_note,
    ),
    "recompute_mismatch": FindingKind(
        headline=_mismatch_headline,
        sides=sides.save_and_checkpoint,
        remedies=in_words(advise_recompute_mismatch),
        life=lambda evidence: Life("saved", None, "recomputed"),
        note=_mismatch_note,
        messages=tuple(phrase.text for phrase in torch_facts.RECOMPUTATION_ERRORS),
    ),
    "shared_gradient": FindingKind(
        headline=_shared_headline,
        sides=sides.source_and_write,
        remedies=in_words(advise_shared_gradient),
        life=_shared_life,
        note=_silent_note,
    ),
    "freed_graph": FindingKind(
        headline=lambda evidence: "backward needed a graph that an earlier backward had freed",
        sides=sides.save_and_two_backwards,
        remedies=in_words(advise_freed_graph),
        life=lambda evidence: Life("saved", "freed", "needed again"),
        messages=(torch_facts.FREED_GRAPH_ERROR,),
    ),
    "reentrant_checkpoint": FindingKind(
        headline=_reentrant_headline,
        sides=sides.checkpoint_and_backward,
        remedies=reentrant_remedies,
        life=lambda evidence: Life("checkpoint", None, "backward"),
        messages=(torch_facts.REENTRANT_GRAD_ERROR, torch_facts.READY_TWICE_ERROR.text),
    ),
    "ready_twice": FindingKind(
        headline=_ready_twice_headline,
        sides=sides.two_backwards,
        remedies=in_words(refusal_advice.advise_ready_twice),
        life=lambda evidence: Life("backward", None, "backward again"),
        messages=(torch_facts.READY_TWICE_ERROR.text,),
    ),
    "forbidden_write": FindingKind(
        headline=_forbidden_headline,
        sides=sides.origin_and_write,
        remedies=refusal_advice.refusal_remedies,
        life=_forbidden_life,
        messages=(
            torch_facts.LEAF_WRITE_ERROR,
            torch_facts.VIEW_WRITE_ERROR,
            torch_facts.VIEW_MODIFIED_ERROR,
            *(phrase.text for phrase in torch_facts.OVERLAP_ERRORS),
        ),
    ),
    "inference_tensor": FindingKind(
        headline=_inference_headline,
        sides=sides.refusal_and_mode,
        remedies=in_words(mode_advice.advise_inference_tensor),
        life=_inference_life,
        messages=tuple(phrase.text for phrase in torch_facts.INFERENCE_ERRORS),
    ),
    "stale_cast": FindingKind(
        headline=lambda evidence: (
            f"autocast used its old copy of {tensor.named(evidence) or 'a weight'} after a write to it"
        ),
        sides=sides.use_and_write,
        remedies=in_words(mode_advice.advise_stale_cast),
        life=lambda evidence: Life("old copy used", "written", begins_with_write=True),
    ),
    "freed_storage": FindingKind(
        headline=lambda evidence: (
            f"the memory of {tensor.subject(evidence)} was freed before backward read it"
        ),
        sides=sides.save_and_freeing,
        remedies=in_words(refusal_advice.advise_freed_storage),
        life=lambda evidence: Life("saved", "freed", "read"),
        note=lambda finding: "" if finding.raised else _UNCHECKED_READ,
        messages=tuple(phrase.text for phrase in torch_facts.FREED_STORAGE_ERRORS),
    ),
    "replica_drift": FindingKind(
        headline=replicas.headline,
        sides=replicas.sides,
        remedies=in_words(advise_drift),
        life=lambda evidence: Life(None, None, None),
        note=replicas.note,
    ),
    "nan": FindingKind(
        headline=lambda evidence: f"{evidence.node or 'a backward node'} returned the first NaN",
        sides=sides.forward_and_backward,
        remedies=in_words(advise_nan),
        life=lambda evidence: Life("forward", None, "backward"),
    ),
}
_FROM_A_NEWER_RELEASE = FindingKind(
    headline=lambda evidence: "a kind of finding that a newer release recorded",
    sides=sides.save_and_write,
    remedies=in_words(
        lambda example: f"Upgrade torch-vprof: this release does not know `{example.evidence.kind}`."
    ),
)


def kind_of(example: Example) -> FindingKind:
    return KINDS.get(example.evidence.kind, _FROM_A_NEWER_RELEASE)


def kinds_that_raise(message: str) -> set[str]:
    return {name for name, kind in KINDS.items() if any(phrase in message for phrase in kind.messages)}


def headline(finding: Finding) -> str:
    return kind_of(finding.example).headline(finding.example.evidence)


def sides_of(finding: Finding) -> list[sides.Side]:
    return kind_of(finding.example).sides(finding)


def places(finding: Finding, folders: bool = True) -> str:
    """`saved train.py:8, written train.py:9`."""
    name = file_and_line if folders else short_location
    return ", ".join(
        f"{side.label} {name(frame) if (frame := side.location.shown) else 'not seen'}"
        for side in sides_of(finding)
    )


def first_remedy(finding: Finding) -> Remedy:
    """The best that needs no edit of a library, if there is one. It is made from the trace's lines alone."""
    remedies = kind_of(finding.example).remedies(finding, Source.recorded)
    best = next(remedies)
    return next((each for each in chain([best], remedies) if not each.in_library), best)


def advise(finding: Finding) -> str:
    return first_remedy(finding).text(circumstances(finding.example))


def _edited_files(finding: Finding) -> str:
    frames = (frame for side in (finding.saved, finding.write) for frame in (side.shown, side.caller))
    names = " and ".join(
        dict.fromkeys(os.path.basename(frame.file) for frame in frames if frame and frame.edited)
    )
    return (
        names
        and f"not shown for {names}, edited after the job began. Line numbers are those of the text that ran."
    )


def facts(finding: Finding) -> list[tuple[str, str]]:
    """The labelled lines that follow the sides."""
    example = finding.example
    evidence = example.evidence
    lines = [
        ("effect", tensor.effect(evidence)),
        ("tensor", tensor.shape_and_names(finding)),
        ("overlap", tensor.overlap(evidence)),
        ("change", tensor.change(evidence)),
    ]
    if example.streams:
        saved, written = example.streams
        where = f" of {evidence.saved.device}" if evidence.saved.device else ""
        lines.append(("streams", f"different streams{where}: saved on {saved}, written on {written}"))
    lines += [
        ("note", kind_of(example).note(finding)),
        ("source", _edited_files(finding)),
        ("repair", repair.outcome(finding)),
        ("cause", finding.cause or ""),
    ]
    return [(label, text) for label, text in lines if text]
