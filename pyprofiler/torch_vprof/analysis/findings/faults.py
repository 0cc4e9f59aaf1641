"""Which evidence shows a fault. The recorder reports all that it sees, healthy habits included."""

import math

from torch_vprof import torch_facts
from torch_vprof.analysis.findings.node_state import is_ignored_state, is_own_scratch
from torch_vprof.analysis.findings.stacks import passes_through
from torch_vprof.trace.model import Evidence, Gradients

# The square of such a number overflows single precision.
_HUGE = 2.0**64
# Loss scalers use powers of two unless told otherwise. A factor this large is taken for theirs in any case.
_SURELY_A_SCALE = 128


def is_fault(evidence: Evidence) -> bool:
    if evidence.kind == "silent":
        return _spoils_a_gradient(evidence)
    if evidence.kind == "freed_storage":
        return evidence.used or not evidence.survived
    if evidence.kind == "nan" and evidence.gradients is not None:
        return not (_is_placeholder(evidence.gradients) or _may_be_overflow(evidence.gradients))
    return True


def _spoils_a_gradient(evidence: Evidence) -> bool:
    if evidence.values.state in ("equal", "disjoint") or is_ignored_state(evidence):
        return False
    # The recorder leaves these out. Older traces have them.
    if evidence.stashed and passes_through(evidence.write.stack, torch_facts.ENGINE_CALL):
        return False
    # Pinned memory changes with no writer in sight when a download that began before the save lands after it.
    writer_seen = evidence.write.time is not None
    return writer_seen or evidence.unpacked or not (evidence.pinned or is_own_scratch(evidence))


def _is_placeholder(gradients: Gradients) -> bool:
    """Megatron and its like add a gradient to `weight.main_grad`, and return uninitialised memory."""
    return any("grad" in name for name in gradients.leaf_attributes)


def _may_be_overflow(gradients: Gradients) -> bool:
    """A loss scaler finds its scale by overflowing now and then, and skips those steps."""
    scale = gradients.loss_scale
    if scale is None:
        # A stage of a pipeline is handed gradients that another stage has scaled.
        scaled = gradients.half_precision
    else:
        scaled = scale >= _SURELY_A_SCALE or (scale > 1 and math.log2(scale).is_integer())
    if not scaled:
        return False
    if gradients.largest_input >= _HUGE:
        return True
    if gradients.infinite_input:
        return gradients.half_precision or (scale or 0) >= _HUGE
    # Kernels compute halves in single precision, so an overflow inside one also leaves infinities.
    return gradients.half_precision and gradients.infinite_output and gradients.largest_input >= 1
