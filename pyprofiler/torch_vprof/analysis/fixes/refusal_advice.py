"""Advice for what PyTorch refuses: a write to a leaf or a view, freed memory, a second gradient for DDP."""

import ast
import re
from collections.abc import Iterator

from torch_vprof import torch_facts
from torch_vprof.analysis.findings.example import Example
from torch_vprof.analysis.findings.finding import Finding
from torch_vprof.analysis.findings.locations import at
from torch_vprof.analysis.findings.stacks import passes_through
from torch_vprof.analysis.findings.syntax import parse_write
from torch_vprof.analysis.fixes.edits import Reader, running
from torch_vprof.analysis.fixes.remedy import Remedy
from torch_vprof.analysis.fixes.rewrites import out_of_place, switch_off_inplace
from torch_vprof.analysis.fixes.save_edits import in_block
from torch_vprof.trace.model import Evidence

_NO_GRADIENT = "The program had no gradient past this write, so the runs could not compare one."


def is_leaf(evidence: Evidence) -> bool:
    return evidence.refused in ("leaf", "view_of_leaf")


def is_overlap(evidence: Evidence) -> bool:
    return evidence.refused in torch_facts.OVERLAP_ERRORS.values()


def is_from_backward_hook(evidence: Evidence) -> bool:
    return (evidence.node or "").startswith(torch_facts.BACKWARD_HOOK_FUNCTION.text)


def refusal_remedies(finding: Finding, read: Reader) -> Iterator[Remedy]:
    example = finding.example
    evidence, line = example.evidence, example.write.frame
    if evidence.use or is_overlap(evidence):
        yield _after_write_to_base(example) if evidence.use else _without_overlap(example)
        return
    rewrite = out_of_place(example, read)
    otherwise = f"{rewrite.action[0].lower()}{rewrite.action[1:]}"
    code = " ".join(text.partition("#")[0] for text in line.source) if line else ""
    # With `create_graph`, as in meta-learning, a later gradient is to pass through the update.
    by_gradient = bool(re.search(r"\.grad\b", code)) and "create_graph" not in code
    if is_leaf(evidence) and (by_gradient or example.cause in ("parameter_update", "optimizer_step")):
        caveat = "" if by_gradient else f"If it is a part of the forward, {otherwise}."
        yield from _update(example, read, by_gradient, caveat)
        return
    if evidence.refused in ("no_grad", "inference_mode"):
        yield Remedy(
            f"Make the view{at(example.saved)} outside `{evidence.refused}`",
            f"If no gradient is to pass through the write{at(example.write)}, put that under `with "
            "torch.no_grad():` instead.",
            f"If it need not show in the view's base, {otherwise}.",
        )
    if is_leaf(evidence):
        caveat = "If the leaf itself must change, write under `with torch.no_grad():` instead."
    elif is_from_backward_hook(evidence):
        caveat = "To keep the write, replace the full backward hook by `Tensor.register_hook`."
    elif evidence.refused == "several_views":
        caveat = "If the write must show in the whole tensor, take the parts by slicing or with `narrow`."
    else:
        caveat = "That changes results if the write must also show in the tensor that it is a view of."
    for remedy in (*switch_off_inplace(finding, read), rewrite):
        yield remedy._replace(why="PyTorch can follow that.", caveat=caveat, risk=_NO_GRADIENT)


def _after_write_to_base(example: Example) -> Remedy:
    made, written = at(example.saved), at(example.write)
    what = {
        "several_views": "each part that is split off",
        "function": "what the Function returns",
    }.get(example.evidence.refused or "", "the view that is made")
    return Remedy(
        f"Take a `.clone()` of {what}{made}",
        f"It then keeps its values from before the write{written}.",
        "If it is to have the new ones, make the view again after each such write.",
    )


def _without_overlap(example: Example) -> Remedy:
    write = at(example.write)
    if example.evidence.refused == "input_overlap":
        return Remedy(
            f"Give the write{write} a `.clone()` of the input that overlaps its target",
            "Otherwise the result would depend on the order in which elements are written.",
        )
    where = (
        f"before it becomes a leaf{at(example.saved)}" if example.saved.stack else f"before the write{write}"
    )
    return Remedy(
        f"Take a `.clone()` of the expanded tensor {where}",
        "`expand`, `broadcast_to` and `meshgrid` repeat one memory, and so does the gradient of a sum.",
        "If the repeats are to stay equal, write to the original and expand it afterwards.",
    )


def _update(example: Example, read: Reader, by_gradient: bool, caveat: str) -> Iterator[Remedy]:
    write = parse_write(example.write.frame)
    own = set(re.findall(r"\w+", write.target)) if write else set()
    yield from Remedy(
        "Put `with torch.no_grad():` around the write",
        "No gradient passes through an update of trained values.",
        caveat,
        example.write.own or example.write.shown,
    ).spelled(
        [
            (edits, "" if by_gradient else _NO_GRADIENT)
            for source, node in running(example.write.own or example.write.frame, read)
            # Equal losses would not show that `no_grad` has cut a gradient, so only a plain update gets it.
            if (by_gradient and not example.write.caller)
            or {each.id for each in ast.walk(node) if isinstance(each, ast.Name)} <= own
            for edits in in_block(source, node, "torch.no_grad()")
        ]
    )


def advise_freed_storage(example: Example) -> str:
    saved, freed = at(example.saved), at(example.write)
    copy = f"give the operation{saved} a `.clone()` of the tensor, which costs its memory until backward"
    if passes_through(example.evidence.write.stack, torch_facts.FSDP):
        return (
            f"Return what is computed{saved} from the `forward` of the sharded module that owns the weight, "
            f"and change it only out of place. FSDP freed the weight{freed}, and gathers it again only when "
            "backward reaches such an output. Or pass `reshard_after_forward=False` to that module's "
            "`fully_shard`. Neither changes a result."
        )
    unseen = "" if example.write.stack else " The call that freed it was not seen."
    return (
        f"Free the storage{freed} after the backward call{at(example.read)}, fill it again before that, or "
        f"{copy}. None of these changes a result.{unseen}"
    )


def advise_ready_twice(example: Example) -> str:
    if not example.saved.stack:
        return (
            "Use the parameter only inside the `forward` of the module that DDP wraps, and return all that "
            "the loss needs from it. No earlier backward call was seen to reach it, so "
            "`find_unused_parameters=True` has probably counted it as unused."
        )
    return (
        f"Add the losses of the backward calls{at(example.saved)} and{at(example.write)}, and call backward "
        "once. That gives the sum of their gradients. DDP expects each parameter's gradient once for each "
        "forward."
    )
