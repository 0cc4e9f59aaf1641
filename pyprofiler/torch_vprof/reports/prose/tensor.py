"""Words for the saved tensor of a finding: which it is, and how its values changed."""

import re

from torch_vprof import torch_facts
from torch_vprof.analysis.findings.finding import Finding
from torch_vprof.analysis.findings.handlers import without_handlers
from torch_vprof.analysis.findings.stacks import passes_through
from torch_vprof.analysis.fixes.refusal_advice import is_overlap
from torch_vprof.reports.prose.wording import fold_names, how_wrong, name_modules, plural
from torch_vprof.trace.model import Evidence


def named(evidence: Evidence) -> str | None:
    tensor = evidence.tensor
    return f"{tensor.owner or 'tensor'} {tensor.name}" if tensor and tensor.name else None


def subject(evidence: Evidence) -> str:
    """`parameter fc.weight`, or `the input of blocks.0.norm1`."""
    module = evidence.saved.module
    if name := named(evidence):
        return name
    if evidence.cached:
        return f"the result of {evidence.cached}"
    if evidence.attribute:
        return f"ctx.{evidence.attribute} of {_operator(evidence.node) or 'a Function'}"
    role = torch_facts.SAVE_ROLES.get(evidence.role or "")
    # The role says what the tensor is to the operator. An operator's input is also the module's input only
    # where the module is one of torch's own layers, which call a single operator.
    callees = without_handlers(evidence.saved.stack)[-3:]
    in_layer = (
        bool(callees)
        and all(frame.origin == "torch" for frame in callees)
        and any(frame.function == "forward" for frame in callees)
    )
    if module and in_layer and role in ("input", "output"):
        return f"the {role} of {name_modules((module,))}"
    if passes_through(callees, torch_facts.CHECKPOINT) and not evidence.hooked and evidence.role is None:
        return "an input of a checkpoint"
    operator = _operator(evidence.node)
    if operator and role:
        return f"the {role} of {operator}"
    return f"a tensor saved by {operator}" if operator else "a saved tensor"


def _operator(node: str | None) -> str | None:
    """`NativeLayerNormBackward0` is the backward of `NativeLayerNorm`."""
    if node == f"{torch_facts.COMPILED_FUNCTION.text}Backward":
        return "a compiled graph"
    return re.sub(r"Backward[0-9]*$", "", node.rpartition("::")[2]) if node else None


def shape_and_names(finding: Finding) -> str:
    tensor = finding.example.evidence.tensor
    if tensor is None or (
        finding.cause is None
        and finding.kind not in ("recompute_mismatch", "freed_storage", "inference_tensor")
    ):
        return ""
    shape = "" if tensor.shape is None else str(list(tensor.shape))
    text = " ".join(part for part in (tensor.dtype, shape, tensor.device and f"on {tensor.device}") if part)
    evidence = finding.example.evidence
    if finding.kind == "forbidden_write" and evidence.refused != "leaf" and not is_overlap(evidence):
        text = f"a view of {text}"
    names = dict.fromkeys(other.name for other in finding.tensors if other.name)
    if not text:
        return fold_names(names)
    return f"{text}; of {fold_names(names)}" if len(names) > 1 else text


def overlap(evidence: Evidence) -> str:
    if evidence.strides is not None:
        sizes = (evidence.tensor and evidence.tensor.shape) or ()
        dims = [
            str(dim)
            for dim, pair in enumerate(zip(sizes, evidence.strides, strict=False))
            if pair[0] > 1 and not pair[1]
        ]
        return (
            f"its elements share memory along dim {' and '.join(dims)}, with strides {list(evidence.strides)}"
        )
    if evidence.shift:
        side = "after" if evidence.shift > 0 else "before"
        return f"the input begins {plural(abs(evidence.shift), 'element')} {side} the target"
    return "the input begins where the target does" if evidence.shift == 0 else ""


def effect(evidence: Evidence) -> str:
    if evidence.values.effect is None:
        return ""
    node, size = evidence.node or "the node that read it", how_wrong(evidence.values.effect)
    return f"the gradient that leaves {node} is {size}, as a replay with the old values shows"


def change(evidence: Evidence) -> str:
    values = evidence.values
    if values.state == "disjoint":
        return "no saved element: the write was to another part of the storage"
    if values.state == "equal":
        return "no saved element: the saved values are equal to what they were"
    if values.state != "changed":
        return ""
    if values.changed is None or not values.elements:
        return "the values differ from those that were saved"
    compared = values.compared or values.elements
    percent = 100 * values.changed / compared
    # Rounding must not turn a few elements into none, or most into all.
    share = f"{percent:.2g}" if percent < 1 else str(int(percent))
    noun = "element" if compared == values.elements else "compared element"
    parts = [f"{values.changed:,} of {plural(compared, noun)} ({share}%)"]
    if values.largest is not None:
        parts.append(f"largest difference {values.largest:.4g}")
    if values.relative is not None:
        parts.append(f"relative size {values.relative:.2g}")
    return ", ".join(parts) + (": no more than rounding" if _is_rounding(evidence) else "")


# What a few operations leave behind. In half precision one step of the last digit is already much.
_ROUNDING = {
    **dict.fromkeys(("float64", "complex128"), 16 * 2.0**-52),
    **dict.fromkeys(("float32", "complex64"), 16 * 2.0**-23),
    "float16": 2.0**-10,
    "bfloat16": 2.0**-7,
}


def _is_rounding(evidence: Evidence) -> bool:
    """The norm alone would hide a few elements that changed a lot in a large tensor."""
    values = evidence.values
    bound = _ROUNDING.get(evidence.tensor.dtype or "") if evidence.tensor else None
    if bound is None or values.relative is None or values.largest is None or values.magnitude is None:
        return False
    return (
        values.compared == values.elements
        and values.relative <= bound
        and values.largest <= bound * values.magnitude
    )
