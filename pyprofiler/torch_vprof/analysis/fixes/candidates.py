"""The fixes to try for a finding, in the order of the advice: the idiomatic one, then ever wider copies."""

import ast
import re
from collections.abc import Callable, Iterator
from itertools import islice

from torch_vprof import torch_facts
from torch_vprof.analysis.findings.example import Example
from torch_vprof.analysis.findings.finding import Finding
from torch_vprof.analysis.findings.locations import locate
from torch_vprof.analysis.findings.stacks import is_program, runs
from torch_vprof.analysis.findings.syntax import Write, parse_write
from torch_vprof.analysis.fixes import save_edits, write_edits
from torch_vprof.analysis.fixes.advice import possible_rewrite, recommends_rewrite
from torch_vprof.analysis.fixes.copies import copies_whole_module, copy_needs_library_edit, owner_of
from torch_vprof.analysis.fixes.edits import Fix, Source
from torch_vprof.analysis.fixes.refusal_advice import is_update, rewrite_of_refused
from torch_vprof.trace.model import Frame

Reader = Callable[[Frame], Source | None]  # gives None for a file that must not be edited

_WRITE_KINDS = ("conflict", "silent")
_MOST_OPERANDS = 3
_MOST_FRAMES = 2
_MOST_INNER_OPERATIONS = 3
_DOUBTFUL_ORDER = {
    "optimizer_step": (
        "The step still comes between that forward and its backward, so the gradient is that of weights "
        "which have moved on. If that is not meant, step after the backward, run the forward again after the "
        "step, or `.detach()` the forward's result in that loss. Each changes what is computed."
    ),
    "parameter_update": (
        "The parameter is still updated between that forward and its backward, so the gradient is that of "
        "its old values. If that is not meant, move the update before the forward or after the backward, "
        "which changes what is computed."
    ),
}


def candidates(finding: Finding, read: Reader) -> list[Fix]:
    """None of them is known to be right until a run has proved it."""
    example = finding.example
    if finding.kind == "reentrant_checkpoint":
        return list(_not_reentrant(example, read))
    if finding.kind == "forbidden_write":
        return list(dict.fromkeys([*_switched_off(finding, read), *_allowed(example, read)]))
    if finding.kind not in _WRITE_KINDS:
        return []
    rewrites = list(_rewritten(example, read, whole_files=True))
    first = rewrites if recommends_rewrite(example) else []
    clones = [fix for frame in _saving_frames(example) for fix in _cloned(example, frame, read)]
    # A rewrite that the advice puts second may hide the write from code that no loss depends on.
    fixes = [*_switched_off(finding, read), *first, *clones, *_hooked(example, read), *rewrites]
    caveat = _DOUBTFUL_ORDER.get(finding.cause or "", "")
    return [fix._replace(caveat=fix.caveat or caveat) for fix in dict.fromkeys(fixes)]


def suggestion(example: Example) -> tuple[Frame, Source, Fix] | None:
    """The advice's first remedy as edits, where the lines in the trace leave only one way to spell it."""
    sources: dict[Frame, Source | None] = {}
    fixes = list(_advised(example, lambda frame: sources.setdefault(frame, Source.recorded(frame))))
    found = [(frame, source, fix) for frame, source in sources.items() if source for fix in fixes]
    return found[0] if len(found) == 1 else None


def _advised(example: Example, read: Reader) -> Iterator[Fix]:
    evidence, saved = example.evidence, example.saved
    if evidence.kind == "reentrant_checkpoint":
        return (
            iter(())
            if saved.caller or evidence.refused == "two_checkpoints"
            else _not_reentrant(example, read)
        )
    if evidence.kind not in _WRITE_KINDS or evidence.refilled or evidence.stashed or evidence.hooked:
        return iter(())
    if example.cause == "inplace_activation":
        return _switched_off_in_call(example, read)
    if recommends_rewrite(example) and evidence.values.state != "disjoint":
        return _rewritten(example, read, whole_files=False)
    advises_copy = example.cause != "collective" and evidence.role is not None and not owner_of(example)
    # Inside a `Sequential`, the saved tensor need be neither the line's operand nor its result.
    is_one_layer = sum(frame.function == "forward" for frame in saved.below) <= 1
    in_own_line = is_one_layer and (not saved.caller or copy_needs_library_edit(example))
    if advises_copy and in_own_line and saved.frame and saved.frame.column is not None and not saved.compiled:
        return _cloned(example, saved.frame, read)
    return iter(())


def _nodes(frame: Frame | None, read: Reader) -> Iterator[tuple[Source, ast.AST]]:
    """What the frame was running, if that can be edited."""
    if frame and (source := read(frame)) and (node := source.running(frame)):
        yield source, node


def _not_reentrant(example: Example, read: Reader) -> Iterator[Fix]:
    evidence = example.evidence
    twin = (
        locate(evidence.twin.stack).frame if evidence.twin and evidence.refused == "two_checkpoints" else None
    )
    nodes = (each for frame in (example.saved.frame, twin) for each in _nodes(frame, read))
    if fixes := [fix for source, node in nodes for fix in write_edits.stop_reentering(source, node)]:
        yield fixes[0]._replace(edits=tuple(dict.fromkeys(edit for fix in fixes for edit in fix.edits)))


def _allowed(example: Example, read: Reader) -> Iterator[Fix]:
    write, rewrite = parse_write(example.write.frame), rewrite_of_refused(example)
    for source, node in _nodes(example.write.frame, read):
        if is_update(example) and _writes_no_result(node, write):
            reason = "Update the leaf under `no_grad`. No gradient passes through an update."
            yield from save_edits.in_block(source, node, "{0}.no_grad()", reason)
        elif write and rewrite and (fix := write_edits.spell_out(source, node, write, rewrite)):
            yield fix._replace(reason=f"{fix.reason.partition('. ')[0]}. PyTorch can follow that.")


def _writes_no_result(node: ast.AST, write: Write | None) -> bool:
    """Equal losses would not show that `no_grad` has cut a gradient, so only a plain update gets it."""
    names = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
    own = set(re.findall(r"\w+", write.target)) if write else set()
    return ".grad" in ast.unparse(node) or names <= own


def _switched_off(finding: Finding, read: Reader) -> Iterator[Fix]:
    example = finding.example
    if finding.cause not in ("inplace_activation", "ddp_buffer_broadcast"):
        return
    frames = filter(is_program, (*example.write.stack, *example.saved.stack))
    sources = list({source.file: source for source in map(read, frames) if source}.values())
    if finding.cause == "ddp_buffer_broadcast":
        yield from write_edits.stop_buffer_sync(sources, example)
        return
    yield from _switched_off_in_call(example, read)
    if kind := example.evidence.write.module_type:
        yield from write_edits.switch_off_in_constructor(sources, kind, finding.write_modules)


def _switched_off_in_call(example: Example, read: Reader) -> Iterator[Fix]:
    if not any(runs(frame, torch_facts.LAYERS) for frame in example.write.below):
        for source, node in _nodes(example.write.frame, read):
            yield from write_edits.switch_off_in_call(source, node)


def _rewritten(example: Example, read: Reader, whole_files: bool) -> Iterator[Fix]:
    write, rewrite = parse_write(example.write.frame, example.evidence.write.op), possible_rewrite(example)
    if write and rewrite and rewrite.rebinds:
        for source, node in _nodes(example.write.frame, read):
            if fix := write_edits.spell_out(source, node, write, rewrite):
                yield write_edits.warn_if_unused(fix, source, node, rewrite.rebinds) if whole_files else fix


def _saving_frames(example: Example) -> list[Frame]:
    """The line that saved, the user's line that led there, and the nearest that do not lead to the write."""
    saved = example.saved
    outer = [f for f in reversed(saved.stack) if is_program(f) and f not in example.write.stack]
    return list(dict.fromkeys(filter(None, (saved.frame, saved.own, *outer[:_MOST_FRAMES]))))


def _cloned(example: Example, frame: Frame, read: Reader) -> Iterator[Fix]:
    is_operator = frame is example.saved.frame and not example.saved.compiled
    if copies_whole_module(example) or (owner_of(example) and not is_operator):
        return
    role = example.evidence.role if is_operator else None
    if (source := read(frame)) is None:
        return
    nodes = source.operations(frame)
    if frame.column is None and (statement := source.running(frame)):
        written = save_edits.written_parts(source, statement)
        nodes = [node for node in nodes if node not in written]
    for node in (*nodes[:-1][:_MOST_INNER_OPERATIONS], *nodes[-1:]):
        if role is None or not role.startswith("result"):
            yield from islice(save_edits.clone_operand(source, node, example, is_operator), _MOST_OPERANDS)
        if role is None or role.startswith("result"):
            yield from save_edits.clone_result(source, node)


def _hooked(example: Example, read: Reader) -> Iterator[Fix]:
    for frame in _saving_frames(example):
        for source, node in _nodes(frame, read):
            yield from save_edits.clone_every_save(source, node)
