"""Remedies that give backward a copy, and leave the write as it is."""

import ast
from collections.abc import Iterator
from itertools import takewhile

from torch_vprof import torch_facts
from torch_vprof.analysis.findings.example import Example
from torch_vprof.analysis.findings.stacks import is_program, passes_through
from torch_vprof.analysis.fixes import save_edits
from torch_vprof.analysis.fixes.edits import Reader, Source, running
from torch_vprof.analysis.fixes.remedy import Remedy
from torch_vprof.analysis.fixes.rewrites import write_of
from torch_vprof.analysis.fixes.safety import Safety, chain_of
from torch_vprof.trace.model import Frame

_READS_COPY = "Backward then reads a copy, and the write can stay."
_DISJOINT = "The write touched no saved element, but a tensor and its views share one version counter."
_CLONING = "torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved)"
_SECOND_OPERANDS = ("other", "mat2", "batch2", "vec", "tensor", "weight", "exponent", "target")
_MOST_OPERANDS, _MOST_OUTER_FRAMES, _MOST_OPERATIONS = 3, 2, 4


def copies(example: Example, read: Reader) -> Iterator[Remedy]:
    """Ever wider ones: of an operand or the result, and then of all that a statement saves."""
    saved = example.saved
    # The line that saved, the user's line that led there, and the nearest that do not lead to the write.
    outer = [f for f in reversed(saved.stack) if is_program(f) and f not in example.write.stack]
    frames = list(dict.fromkeys(filter(None, (saved.frame, saved.own, *outer[:_MOST_OUTER_FRAMES]))))
    for frame in () if is_inside_module(example) else frames:
        if frame is saved.frame or (frame not in example.write.stack and not owner_of(example)):
            yield from _clones(example, frame, read)
    why = "Backward then reads a clone of each tensor that the statement saves, which costs their memory."
    words = Remedy(f"Put `with {_CLONING}:` around the forward", why)
    for frame in frames:
        in_checkpoint = passes_through(takewhile(frame.__ne__, saved.stack), torch_facts.CHECKPOINT)
        kept = " The checkpoint around it no longer drops them." * in_checkpoint
        yield from words._replace(line=frame, why=why + kept).spelled(
            [
                (edits, Safety(source, example).of_hooks(frame))
                for source, node in running(frame, read)
                for edits in save_edits.in_block(source, node, _CLONING)
            ]
        )
    if not frames:
        yield words


def _clones(example: Example, frame: Frame, read: Reader) -> Iterator[Remedy]:
    evidence, saved = example.evidence, example.saved
    is_operator = frame is saved.frame and not saved.compiled
    role = evidence.role if is_operator else None
    is_result = (role or "").startswith("result")
    # Inside a `Sequential`, the saved tensor need be neither the line's operand nor its result.
    is_nested = is_operator and sum(each.function == "forward" for each in saved.below) > 1
    what = f"`{evidence.saved.module}`" if is_nested and evidence.saved.module else "the operation"
    if is_result and evidence.saved.version:
        action = "Use a `.clone()`, and `copy_` the result back, in the in-place operation"
    elif role is None:
        action = "Clone the tensor where it enters or leaves the call"
    elif is_result:
        action = f"Add `.clone()` to the result of {what}"
    else:
        action = f"Pass a `.clone()` of {describe_tensor(example)} to {what}"
    why = _DISJOINT if evidence.values.state == "disjoint" else _READS_COPY
    words, source = Remedy(action, why, line=frame), read(frame)
    options = list(_spellings(example, words, source, role, is_operator)) if source else []
    named = [remedy for is_named, remedy in options if is_named]
    is_certain = len(named) == 1 or (role is not None and len(options) == 1 and not is_nested)
    if not is_certain or (is_result and evidence.saved.version) or is_recomputed_later(example):
        yield words
    yield from named
    yield from (remedy for is_named, remedy in options if not is_named)


def _spellings(
    example: Example, words: Remedy, source: Source, role: str | None, is_operator: bool
) -> Iterator[tuple[bool, Remedy]]:
    """Each says whether what it clones is known to be the saved tensor."""
    frame, safety = words.line, Safety(source, example)
    assert frame is not None
    parts = torch_facts.LAYERS, torch_facts.CUSTOM_FUNCTION
    calls_object = is_operator and passes_through(example.saved.below, *parts)
    nodes = source.operations(frame)
    if frame.column is None and (statement := source.running(frame)):
        nodes = [node for node in nodes if node not in save_edits.written_parts(source, statement)]
    for node in (*nodes[:-1][: _MOST_OPERATIONS - 1], *nodes[-1:]):
        # A layer's name may end in an underscore, and that makes no write of it.
        is_function = isinstance(node, ast.Call) and not calls_object
        written = save_edits.written_parts(source, node) if is_function else set()
        operands = save_edits.shared_operands(source, node, is_operator and not calls_object)
        operands = [] if (role or "").startswith("result") else operands
        for alike in (operands[1:] + operands[:1] if role in _SECOND_OPERANDS else operands)[:_MOST_OPERANDS]:
            if alike[0] not in written:
                text = source.text(alike[0])
                quoted = f"`{text}`" if text.isprintable() and len(text.split()) < 8 else "that operand"
                remedy = words._replace(
                    action=f"Pass a `.clone()` of {quoted} to the {'operation' if role else 'call'}",
                    edits=tuple(edit for each in alike for edit in save_edits.cloned(source, each)),
                    risk=safety.of_operand_copy(node, alike[0]),
                )
                yield _is_the_saved(example, source, frame, alike, role), remedy
        is_used = not isinstance(source.parent(node), ast.Expr)
        if (role or "result").startswith("result") and isinstance(node, ast.Call | ast.BinOp) and is_used:
            action = f"Add `.clone()` to the result of the {'operation' if role else 'call'}"
            edits, risk = save_edits.cloned(source, node), safety.of_result_copy(node)
            yield False, words._replace(action=action, edits=edits, risk=risk)


def _is_the_saved(
    example: Example, source: Source, frame: Frame, alike: list[ast.expr], role: str | None
) -> bool:
    """By its role in a product, by a buffer's name, or by the name that a write in the same function uses."""
    operand = alike[0]
    product = source.parent(operand)
    if (
        isinstance(product, ast.BinOp)
        and isinstance(product.op, ast.Mult | ast.Div)
        and role
        and frame.column
    ):
        return (product.left if role == "self" else product.right) in alike
    names = {ast.unparse(each) for each in chain_of(operand)}
    # With no columns, any other use of that expression in the statement may be the one that saved.
    uses = (each for each in ast.walk(source.statement(operand)) if ast.dump(each) == ast.dump(operand))
    if frame.column is None and any(each not in alike for each in uses):
        return False
    if name_of(example):
        return any(name.endswith(f".{name_of(example).rpartition('.')[2]}") for name in names)
    write, line = write_of(example), example.write.frame
    if not (write and line and (line.file, line.function) == (frame.file, frame.function)):
        return False
    stores = (each for each in ast.walk(source.statement(operand)) if isinstance(each, ast.Assign))
    names -= {ast.unparse(part) for each in stores for part in ast.walk(each.targets[0])}
    return (write.indexed or write.target).removesuffix(".data") in names


def is_inside_module(example: Example) -> bool:
    """The line that saved calls a module, and does not itself use the parameter or buffer."""
    saved = example.saved
    in_layer = passes_through(saved.below, torch_facts.LAYERS)
    return bool(name_of(example)) and (in_layer or saved.only_call)


def is_recomputed_later(example: Example) -> bool:
    """A clone inside the checkpoint would then be made again, from the new values."""
    evidence = example.evidence
    in_checkpoint = evidence.hooked and passes_through(example.saved.stack, torch_facts.CHECKPOINT)
    return (in_checkpoint or evidence.checkpoint is not None) and not evidence.recomputed


def owner_of(example: Example) -> str | None:
    return example.evidence.tensor.owner if example.evidence.tensor else None


def name_of(example: Example) -> str:
    return (example.evidence.tensor.name if example.evidence.tensor else None) or ""


def describe_tensor(example: Example) -> str:
    return f"`{name_of(example)}`" if name_of(example) else f"the {owner_of(example) or 'tensor'}"
