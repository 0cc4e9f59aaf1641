"""The remedies for a write to a saved tensor, in the order in which a colleague would offer them."""

import re
from collections.abc import Iterator

from torch_vprof import torch_facts
from torch_vprof.analysis.findings.causes import stores_into_tensor
from torch_vprof.analysis.findings.example import Example
from torch_vprof.analysis.findings.finding import Finding
from torch_vprof.analysis.findings.locations import at, locate, short_location
from torch_vprof.analysis.findings.stacks import recomputation, runs
from torch_vprof.analysis.fixes import rewrites
from torch_vprof.analysis.fixes.backward_advice import where_to_look
from torch_vprof.analysis.fixes.copies import (
    copies,
    describe_tensor,
    is_inside_module,
    is_recomputed_later,
    owner_of,
)
from torch_vprof.analysis.fixes.edits import Reader
from torch_vprof.analysis.fixes.remedy import Remedy
from torch_vprof.trace.model import Frame

_STILL_IN_BETWEEN = (
    "The update still comes between that forward and its backward, so the gradient is that of the old "
    "weights. If that is not meant, move the update instead, which changes what is computed."
)


def write_remedies(finding: Finding, read: Reader) -> Iterator[Remedy]:
    example = finding.example
    if example.evidence.unpacked:
        yield _for_hooks(example)
        return
    if example.cause == "ddp_buffer_broadcast":
        yield rewrites.stop_buffer_sync(example, read)
    yield from rewrites.switch_off_inplace(finding, read)
    rewrite = [rewrites.out_of_place(example, read)] if _can_be_rewritten(example) else []
    if rewrite and _comes_first(example, rewrite[0]):
        yield rewrite.pop()
    elif words := _in_words(example):
        yield words
    elif rewrite and example.saved.caller and example.saved.own in example.write.stack:
        # A hook of the user's inside a library's call, where a new name alone would lose the write.
        action = "Return or store a new tensor, instead of writing in place,"
        yield Remedy(
            action, "The library's code has saved this one.", rewrites.IF_SHARED, example.write.shown
        )
    doubt = _STILL_IN_BETWEEN * (example.cause == "optimizer_step" or _is_plain_update(example))
    yield from (remedy._replace(caveat=doubt * bool(remedy.edits)) for remedy in copies(example, read))
    yield from rewrite


def _for_hooks(example: Example) -> Remedy:
    if example.write.stack:
        return Remedy(
            f"Do not let the write{at(example.write)} reuse a buffer before {_backward_call(example)}",
            "The unpack hook hands that memory to backward, so each save needs a place of its own until "
            "then, also across several forwards.",
        )
    return Remedy(
        f"Make the saved-tensor hooks around the line{at(example.saved)} keep a copy for each save",
        "A key must tell views of one storage apart by offset, shape and strides, and an address is used "
        "again once its tensor is freed.",
        "If they lose this much on purpose, suppress the finding.",
    )


def _in_words(example: Example) -> Remedy | None:
    """What no edit can spell, since it depends on what the program is meant to compute."""
    evidence, write = example.evidence, example.write
    backward, forward = _backward_call(example), f"the forward{at(example.saved)}"
    if example.saved.own == example.read.own and recomputation(example.saved.stack) is not None:
        forward = "the checkpointed forward"  # whose only known line is the call of backward
    needs = f"Backward needs {describe_tensor(example)} as {forward} used it."
    if evidence.refilled:
        update = at(locate(evidence.update.stack)) if evidence.update else ""
        return Remedy(
            f"Move the update{update} to after {backward}",
            f"The memory of {describe_tensor(example)} was given up after the forward and filled again with "
            "other values, as when FSDP gathers shards that have been updated.",
            "Or run the forward again after the update.",
        )
    if evidence.stashed:
        return Remedy(
            f"Keep a `.clone()` in `ctx.{evidence.attribute}`, in the Function applied{at(example.saved)}",
            "PyTorch checks only what goes through `ctx.save_for_backward`, so use that too.",
        )
    if example.cause == "unknown":
        return _unknown(example)
    if write.caller and write.own in example.saved.stack:  # the order is the library's
        return None
    if example.cause == "optimizer_step":
        # The call of `step`, since the write itself may be a line of the user's own optimizer.
        steps = [i for i, frame in enumerate(write.stack) if runs(frame, torch_facts.OPTIMIZER_STEP_WRAPPER)]
        call = locate(write.stack[: steps[-1]]) if steps else write
        return Remedy(
            f"Move the `step()`{at(call)} to after {backward}, or run {forward} again after it",
            f"Backward needs {describe_tensor(example)} as that forward used it.",
            "If that loss should not reach that forward, `.detach()` its result. Each changes the training.",
        )
    if torch_facts.BATCH_NORM_OPERATORS.text in (evidence.write.op or "") and owner_of(example):
        return Remedy(
            f"Run the training-mode forward{at(write)} before {forward}, or call backward between them",
            "Batch norm updates its running statistics in place, and the earlier forward needs the old ones.",
        )
    cannot_clone = is_inside_module(example) or is_recomputed_later(example) or evidence.training is not None
    if _is_plain_update(example) or (owner_of(example) and (cannot_clone or example.cause == "collective")):
        line = _beside_backward(example)
        way = f" (called at {short_location(line)})" if line and line != write.own else ""
        return Remedy(
            f"Move the write{at(write)}{way} to after {backward}, or to before the forward",
            f"{needs} Code in between then sees other values.",
            "Neither `torch.no_grad()` nor `.data` keeps the old ones.",
        )
    if example.cause == "collective":
        return Remedy(
            f"Give the collective{at(write)} a tensor of its own, and read its result from that",
            "Use `t.detach().clone()` for a value to reduce, and a new `torch.empty_like(t)` for a result. "
            "A collective writes into its argument, and `detach()` alone still shares the saved memory.",
        )
    if is_recomputed_later(example):
        return Remedy(
            f"Clone the tensor before the checkpoint that runs {forward}, and pass the copy in",
            f"Backward runs that forward again, and would see what the write{at(write)} has left.",
        )
    if example.saved.only_call and write.stack[: len(example.saved.stack)] == example.saved.stack:
        return Remedy(
            f"Run the compiled function called{at(write)} once without compiling, to name the lines",
            "The save and the write are both inside it, and a `.clone()` belongs between them.",
        )
    return None


def _beside_backward(example: Example) -> Frame | None:
    """The line that leads to the write in the function that calls backward, unless it leads to the save."""
    call = example.read.own
    lines = (f for f in example.write.stack if call and (f.file, f.function) == (call.file, call.function))
    return next(
        (f for f in lines if all((f.file, f.line) != (s.file, s.line) for s in example.saved.stack)), None
    )


def _backward_call(example: Example) -> str:
    """A write that already stands below it is in a loop with it."""
    line, call = _beside_backward(example), example.read.own
    return f"the {'last ' * bool(line and call and line.line > call.line)}backward call{at(example.read)}"


def _unknown(example: Example) -> Remedy:
    evidence = example.evidence
    meanwhile = f"Until then, give the operation{at(example.saved)} a `.clone()` of the tensor."
    if evidence.kind != "silent":
        why = "The write was not seen, most likely because nothing was recording."
        return Remedy("Record from the forward pass through to backward, or use `vprof run`", why, meanwhile)
    if not evidence.followed and evidence.later:
        first = at(locate(evidence.later[0].stack))
        why = f"The writer is unknown: operators wrote, the first{first}, but no copy told what each changed."
        return Remedy("Record a few more steps", why, meanwhile)
    action = "Look for a `.numpy()` or DLPack view of this tensor, or a raw CUDA or Triton kernel"
    return Remedy(action, f"The writer is unknown. {where_to_look(evidence)}", meanwhile)


def _is_plain_update(example: Example) -> bool:
    """An `Embedding` with `max_norm` writes at each lookup, which cannot be moved."""
    renorms = (example.evidence.write.op or "").startswith(torch_facts.EMBEDDING_RENORM_OPERATOR.text)
    return example.cause == "parameter_update" and not renorms


def _can_be_rewritten(example: Example) -> bool:
    write, line = example.write, example.write.frame
    if example.cause not in ("inplace_operator", "index_assignment") or write.only_call or line is None:
        return False
    # In `x[i] = f(x[i])`, a clone of `x` before the statement would be saved and written in its turn.
    in_one_statement = any((f.file, f.line) == (line.file, line.line) for f in example.saved.stack)
    # With gradients off, a new tensor would leave the graph, and an optimizer would keep the old one.
    gradients_switched = any(
        frame not in example.saved.stack
        and (frame.grad_switched or runs(frame, torch_facts.GRAD_MODE_DECORATOR, torch_facts.INITIALIZERS))
        for frame in write.stack
    )
    reads_itself = in_one_statement and stores_into_tensor(example.evidence)
    return not (reads_itself or gradients_switched or rewrites.changes_original(example))


def _comes_first(example: Example, rewrite: Remedy) -> bool:
    """Tell whether all who need the written values are likely to get them from the new tensor.

    They are where the line that saved has made the tensor under that name, or where the write adds that
    line's result to it, as in a residual connection. Any other name may be a view, a loop variable or an
    argument, and then a copy is the better advice.
    """
    evidence, write, line = example.evidence, rewrites.write_of(example), example.write.frame
    handler = torch_facts.DISPATCH_HANDLER.text
    if any(runs(f, torch_facts.CHECKPOINT) and f.function == handler for f in evidence.write.stack):
        return True  # a selective checkpoint has kept the tensor, and repeats the write before any copy
    if not (write and line and rewrite.edits) or evidence.values.state == "disjoint":
        return False
    target, text = write.indexed or rewrites.target_of(example, write), " ".join(line.source)
    name = rf"(?<![\w.]){re.escape(target)}(?!\w)".replace("'", "['\"]")
    statements = (text, *(edit.replacement for edit in rewrite.edits))
    if not any(re.match(rf"\s*(return\b|{name}\s*=)", each) for each in statements):
        return False  # the result gets another name
    for frame in example.saved.stack:
        saving = " ".join(frame.source)
        resumes = line.function.startswith(f"{torch_facts.DYNAMO_RESUME_PREFIX.text}_{frame.function}_")
        if (
            frame.file == line.file
            and (frame.function == line.function or resumes)
            and re.search(name, saving)
        ):
            bound = re.match(r"\s*([^=(]+?)\s*=(?!=)", saving)
            feeds = bound and re.search(rf"(?<![\w.]){re.escape(bound[1])}(?!\w)", text)
            if frame.line == line.line or (bound and re.search(name, bound[1])) or feeds:
                return True
    return False


def circumstances(example: Example) -> Iterator[str]:
    evidence = example.evidence
    if evidence.kind not in ("conflict", "silent"):
        return
    if evidence.values.state == "equal":
        yield "This time the write left the saved values equal, but PyTorch counts writes, not changes."
    if not example.saved.stack:
        yield "The save was not seen: start recording before the forward pass."
    if example.streams:
        yield "Waiting for the other stream would not keep the saved values."
    if example.cause == "parameter_update" and not _is_plain_update(example):
        yield "An `Embedding` with `max_norm` rescales its weight in place at every lookup."
