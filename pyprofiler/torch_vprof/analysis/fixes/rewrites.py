"""Remedies after which a write no longer lands in the saved tensor."""

import ast
import re
from collections.abc import Iterator

from torch_vprof import torch_facts
from torch_vprof.analysis.findings.causes import stores_into_tensor
from torch_vprof.analysis.findings.example import Example
from torch_vprof.analysis.findings.finding import Finding
from torch_vprof.analysis.findings.stacks import is_program, passes_through
from torch_vprof.analysis.findings.syntax import Write, method_of, parse_write
from torch_vprof.analysis.fixes import write_edits
from torch_vprof.analysis.fixes.edits import Edits, Reader, Source, running
from torch_vprof.analysis.fixes.remedy import Remedy
from torch_vprof.analysis.fixes.safety import Safety

_NEW_TENSOR = "It makes a new tensor and leaves the saved one as it was."
_ON_COPY = "The write then lands in the copy, and the saved tensor stays as it was."
IF_SHARED = "Other names and views of the tensor no longer see the write."

_FILLERS = frozenset(method.text for method in torch_facts.FILLING_METHODS)
_ASSIGNABLE = re.compile(r"[\w.]+(\[[^\[\]]*\])*")
_ALIAS = re.compile(r"\.(data\b|detach\(\))")


def write_of(example: Example) -> Write | None:
    return None if example.write.only_call else parse_write(example.write.frame, example.evidence.write.op)


def target_of(example: Example, write: Write) -> str:
    """In `a.clamp_(b)`, `a` may be a module. It is the tensor if the line that saved has assigned it."""
    owner = write.target.partition(", ")[0]
    lines = (line for frame in example.saved.stack for line in frame.source[:1])
    is_tensor = write.form == "call" and any(line.partition("=")[0].strip() == owner for line in lines)
    return owner if is_tensor else write.target


def changes_original(example: Example) -> bool:
    """A write through `.data` or `detach()` has no other purpose, so it has no out-of-place spelling."""
    write = write_of(example)
    return example.evidence.write.op == "Tensor.data" or bool(write and _ALIAS.search(write.target))


def out_of_place(example: Example, read: Reader) -> Remedy:
    """The words are made from the same reading of the line as the edit."""
    write = write_of(example)
    vague = Remedy(
        "Use a `.clone()` of the tensor, and go on with that, in the write",
        _ON_COPY,
        IF_SHARED,
        example.write.shown,
    )
    found = next(running(example.write.frame, read), None)
    if write is None or found is None or changes_original(example):
        return vague
    source, node = found
    statement, method = source.statement(node), write.method
    into_tensor = write.indexed and (write.sliced or stores_into_tensor(example.evidence))
    parts = (each for each in ast.walk(statement) if isinstance(each, ast.expr))
    wanted = write.indexed if into_tensor else target_of(example, write)
    written = next((each for each in parts if ast.unparse(each) == wanted), None)
    if written is None or not source.text(written).isprintable():
        return vague
    target, is_alone = source.text(written), write_edits.is_alone(statement, write)
    # `nn.init.xavier_uniform_` runs an operator of another name, and has no out-of-place form.
    operator = method_of(example.evidence.write.op or method)
    has_form = write.form in ("augmented", "out") or (method == operator and method not in _FILLERS)
    # `rows[0].mul_(2)` may write to a tensor's row, or to a whole tensor in a list or a hook's tuple.
    can_bind = _ASSIGNABLE.fullmatch(target) and (into_tensor or write.symbol or not write.indexed)
    if method.startswith("_") or ((is_alone or into_tensor or not has_form) and not can_bind):
        return vague
    if into_tensor or not has_form:
        action, why = f"Put `{target} = {target}.clone()` just before the write", _ON_COPY
        edits = write_edits.clone_before(source, statement, target)
    else:
        action, why = _in_words(write, target, is_alone), _NEW_TENSOR
        edits = write_edits.spell_out(source, node, write, target)
    safety, rebinds = Safety(source, example), is_alone or why == _ON_COPY
    if rebinds and safety.rebinding_loses(written):
        return vague
    risk = safety.of_hiding(written, rebinds)
    if why == _NEW_TENSOR and not method.startswith("masked_"):
        risk = risk or safety.of_promotion(statement, written)
    return Remedy(action, why, "" if source.is_whole else IF_SHARED, vague.line, edits, risk)


def _in_words(write: Write, target: str, is_alone: bool) -> str:
    if write.form == "augmented":
        new = f"{target} = {target} {write.symbol} {'(...)' if write.compound else '...'}"
        return f"Write `{new}` instead of `{target} {write.symbol}= ...`"
    if write.form == "out":
        return f"Drop `out={target}`" + f" and assign the result to `{target}`" * is_alone
    old, new = write.method, write.method[:-1]
    if is_alone and write.form != "function":
        return f"Write `{target} = {target}.{new}(...)` instead of `{target}.{old}(...)`"
    return f"Call `{new}` instead of `{old}`" + f", and assign the result to `{target}`," * is_alone


def switch_off_inplace(finding: Finding, read: Reader) -> Iterator[Remedy]:
    example = finding.example
    write, location = example.evidence.write, example.write
    if example.cause != "inplace_activation":
        return
    # The innermost module is the culprit only if no line of the program lies between it and the write.
    if write.module_type and passes_through(location.below, torch_facts.LAYERS):
        name = f"`{write.module}`, " if write.module else ""
        action = f"Pass `inplace=False` where you construct {name}the `{write.module_type}` that runs"
        groups = write_edits.inplace_constructors(
            _sources(example, read), write.module_type, finding.write_modules
        )
        spellings = [
            (write_edits.switch_off(group), max(Safety(s, example).of_layer(call) for s, call in group))
            for group in groups
        ]
        line = location.own or location.shown
        yield from Remedy(action, _NEW_TENSOR, line=line).spelled(list(dict.fromkeys(spellings)))
        return
    remedy = Remedy("Pass `inplace=False` to the call that writes", _NEW_TENSOR, line=location.shown)
    for source, node in running(location.frame, read):
        for call in write_edits.inplace_calls(node)[:1]:
            if isinstance(source.parent(call), ast.Expr):  # without the write, it would do nothing
                yield remedy._replace(action="Pass `inplace=False`, and use the result of the call")
                return
            edits, risk = write_edits.switch_off([(source, call)]), Safety(source, example).of_call(call)
            remedy = remedy._replace(edits=edits, risk=risk)
    yield remedy


def stop_buffer_sync(example: Example, read: Reader) -> Remedy:
    version = tuple(int(part) for part in re.findall(r"[0-9]{1,4}", example.torch or "")[:2])
    newer, ddp = torch_facts.DDP_FORWARD_SYNC_BUFFERS, torch_facts.WRAPPERS_OF_MODULE[0].text
    option = (newer if version >= newer.since else torch_facts.DDP_BROADCAST_BUFFERS).text
    calls = [(s, call) for s in _sources(example, read) for call in write_edits.calls_of(s, ddp)]
    edits: Edits = tuple(write_edits.pass_false(source, call, option) for source, call in calls)
    return Remedy(
        f"Pass `{option}=False` to the `{ddp}` that is called",
        "Each forward starts by copying rank 0's buffers over those that an earlier one has saved.",
        "Each rank then keeps its own buffers; `SyncBatchNorm` keeps batch-norm statistics in step.",
        example.write.own or example.write.shown,
        edits,
        "Buffers that differ between ranks later on are no longer made equal.",
    )


def _sources(example: Example, read: Reader) -> list[Source]:
    frames = filter(is_program, (*example.write.stack, *example.saved.stack))
    return list({s.file: s for s in map(read, frames) if s and s.is_whole}.values())
