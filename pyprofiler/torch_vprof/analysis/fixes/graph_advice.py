"""Advice for the kinds that involve no write: freed graphs, reentrant checkpoints and NaNs."""

from collections.abc import Iterator

from torch_vprof import torch_facts
from torch_vprof.analysis.findings.example import Example
from torch_vprof.analysis.findings.finding import Finding
from torch_vprof.analysis.findings.locations import at, locate
from torch_vprof.analysis.findings.stacks import passes_through
from torch_vprof.analysis.fixes.edits import Reader, running
from torch_vprof.analysis.fixes.remedy import Remedy
from torch_vprof.analysis.fixes.write_edits import stop_reentering

_NAN_SOURCES = {
    torch_facts.ROOT_NODES: (
        "Its derivative is infinite at 0 and undefined below: clamp the input to a small positive number, or "
        "add an epsilon."
    ),
    torch_facts.LOGARITHM_NODES: (
        "Its derivative divides by the input: clamp that to a small positive number, or use `log_softmax` or "
        "`logsigmoid`."
    ),
    torch_facts.DIVISION_NODES: "Its derivative divides by the denominator: keep that away from 0.",
    torch_facts.BOUNDED_DOMAIN_NODES: (
        "Its derivative is infinite at the edge of its domain: clamp the input to lie strictly inside."
    ),
    torch_facts.OVERFLOWING_NODES: (
        "An infinite value times a zero gradient is NaN: bound the values before they overflow."
    ),
    torch_facts.SOFTMAX_NODES: (
        "A row that is all `-inf`, or holds `inf`, gives NaN: mask with a large finite number, and leave one "
        "entry of each row unmasked."
    ),
}
_NAN_OF_ANY_NODE = "Look for an infinite or NaN value among its inputs, or an infinite gradient."


def advise_freed_graph(example: Example) -> str:
    evidence = example.evidence
    forward, first, second = at(example.saved), at(example.write), at(example.read)
    if passes_through(evidence.write.stack, torch_facts.REENTRANT_CHECKPOINT_BACKWARD):
        return (
            f"Pass `use_reentrant=False` to `checkpoint`, or pass the tensor made{forward} to it as an "
            "argument. Each reentrant checkpoint runs a backward pass of its own, and the first to reach a "
            "tensor from outside frees that tensor's graph. `retain_graph=True` does not reach those passes."
        )
    if evidence.updated:
        return (
            f"`.detach()` what is carried over from the forward{forward}, such as a hidden state or a "
            f"running loss. If the backward call{second} should reach that forward, run it again instead. "
            "Do not pass `retain_graph=True`: a weight has been updated since, and a graph that saved it "
            "would then have a conflict."
        )
    freed = f"the backward call{first}" if example.write.stack else "the earlier backward call (not seen)"
    return (
        f"Pass `retain_graph=True` to {freed}, which changes no result. If the backward call{second} should "
        f"not reach the forward{forward}, as with a hidden state or a running loss that is carried over, "
        "`.detach()` that result instead."
    )


def reentrant_remedies(finding: Finding, read: Reader) -> Iterator[Remedy]:
    evidence, saved = finding.example.evidence, finding.saved
    other = (
        locate(evidence.other.stack) if evidence.other and evidence.refused == "two_checkpoints" else saved
    )
    why = "The reentrant kind runs a backward pass of its own, " + (
        "and DDP takes a parameter's gradient from the first pass that reaches it."
        if evidence.refused
        else "so it cannot serve `autograd.grad` or `backward(inputs=...)`."
    )
    if evidence.refused and not (evidence.other and evidence.other.stack):
        why += " `find_unused_parameters=True` cannot see into it, and counts its parameters as unused."
    if not passes_through(evidence.saved.stack, torch_facts.CHECKPOINT):
        yield Remedy(f"Replace the Function{at(saved)} by `checkpoint(..., use_reentrant=False)`", why)
        return
    if saved.caller:
        yield Remedy(f"Have the library that is called{at(saved)} pass `use_reentrant=False`", why)
    frames = dict.fromkeys((saved.frame, other.frame))
    calls = [each for frame in frames for each in running(frame, read)]
    edits = tuple(edit for source, node in calls for edit in stop_reentering(source, node))
    action = "Pass `use_reentrant=False` to " + (
        "both checkpoints, one" if len(frames) > 1 else "`checkpoint`"
    )
    # A report shows the lines of one place.
    is_complete = len(edits) == len(frames) and (len(frames) == 1 or calls[0][0].is_whole)
    yield Remedy(action, why, line=saved.shown, edits=edits if is_complete else ())


def advise_nan(example: Example) -> str:
    evidence = example.evidence
    node = evidence.node or "the node"
    if evidence.gradients and evidence.gradients.infinite_input and not evidence.approximate:
        return (
            f"Check what is done with the result of the operation{at(example.saved)}. `{node}` was given an "
            "infinite gradient, as a later `sqrt`, `log` or division gives at 0. Add an epsilon there."
        )
    if not example.saved.stack:
        where = f"Find the forward operation of `{node}`; its line was not seen."
    elif evidence.approximate:
        where = f"Look near the line{at(example.saved)}, that of the nearest neighbour of `{node}`."
    else:
        where = f"Check the values that enter the operation{at(example.saved)}."
    stem = node.partition("Backward")[0]
    # The longest prefix wins, since LogSoftmax is no Log.
    hints = [
        (len(name), hint) for names, hint in _NAN_SOURCES.items() for name in names if stem.startswith(name)
    ]
    _, hint = max(hints, default=(0, _NAN_OF_ANY_NODE))
    return f"{where} {hint} Masking the result with `torch.where` does not help, since NaN times 0 is NaN."
