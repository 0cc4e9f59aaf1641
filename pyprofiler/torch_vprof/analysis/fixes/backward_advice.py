"""Advice for what goes wrong inside backward: a recomputation that differs, or a shared gradient."""

from torch_vprof import torch_facts
from torch_vprof.analysis.findings.example import Example
from torch_vprof.analysis.findings.locations import at, exactly_at, locate
from torch_vprof.analysis.findings.stacks import passes_through
from torch_vprof.trace.model import Evidence


def advise_recompute_mismatch(example: Example) -> str:
    """The trace does not hold what was switched. It does hold where the two runs of the function part."""
    evidence, call = example.evidence, f"the checkpoint{at(example.write)}"
    first, second = evidence.saved, evidence.other or evidence.saved
    if _has_grown(evidence):
        return (
            f"Switch off any cache that grows inside {call}, as with `use_cache=False`, or update it "
            "outside. Backward runs that function again, and a tensor came out longer the second time."
        )
    both = first.stack + second.stack
    if evidence.differs != "values" and passes_through(both, *torch_facts.LAYERS_WITH_A_MODE):
        return (
            f"Call `eval()` or `train()` only after backward. Backward runs the function of {call} again, "
            "and a dropout or batch norm in it then worked otherwise, as it does when its mode is switched."
        )
    if evidence.differs == "values" and first.module == second.module:
        return (
            f"Keep all that the function of {call} reads unchanged until backward, which runs it again and "
            "got other values. Pass what does change as an argument, and a tensor as a `.clone()`. Look for "
            "an attribute or a buffer that is updated, a call of `eval()`, or a random generator of your own."
        )
    if first.module and second.module and first.module != second.module:
        seen = f"ran `{second.module}` where the forward had run `{first.module}`"
        switch = "Switch an adapter, or call `eval()` or `train()`,"
    else:
        seen, switch = "took another path", "Call `eval()` or `train()`, or switch an adapter,"
    return (
        f"{switch} only after backward, or pass the choice to {call} as an argument. Backward runs that "
        f"function again, and it {seen}. Such a switch is the usual cause."
    )


def _has_grown(evidence: Evidence) -> bool:
    before, after = evidence.tensor and evidence.tensor.shape, evidence.recomputed_shape
    if not (before and after and evidence.other and len(before) == len(after)):
        return False
    # Where a layer is skipped, the next one's input and weight are compared with each other.
    in_place = (
        evidence.saved.stack[-1:] == evidence.other.stack[-1:] and evidence.saved.module_type != "Linear"
    )
    grown = sorted(new - old for old, new in zip(before, after, strict=True))
    return in_place and grown[0] >= 0 and grown[-1] > 0


def advise_shared_gradient(example: Example) -> str:
    if example.evidence.lent:
        return (
            f"Return a `.clone()` of the buffer that is filled{exactly_at(example.write)}, from each "
            "`backward` that returns it. Autograd takes a leaf's first gradient for its `.grad` without a "
            "copy, so the next fill overwrites that."
        )
    if not example.write.stack:
        return (
            "A Function's `backward` or a hook wrote to its incoming gradient without an operator. "
            f"{where_to_look(example.evidence)} Give the kernel or the numpy code there `grad.clone()`."
        )
    return (
        f"Write to a copy{exactly_at(example.write)}: begin that `backward` or hook with "
        "`grad = grad.clone()`, and return the copy. An incoming gradient may be the very tensor that "
        "another branch gets. A hook that returned nothing must now return the copy, or it has no effect."
    )


def where_to_look(evidence: Evidence) -> str:
    if evidence.intact is None or evidence.noticed is None:
        return "Its line is searched for when it happens again, so record a few more steps."
    intact, noticed = (at(locate(moment.stack)) for moment in (evidence.intact, evidence.noticed))
    return (
        f"The values were intact{intact} and had changed{noticed}; a debugger, coverage or another thread "
        "hid the line between."
    )
