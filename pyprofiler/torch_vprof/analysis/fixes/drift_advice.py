"""How to keep replicas equal."""

from torch_vprof.analysis.findings.example import Example
from torch_vprof.analysis.findings.locations import at

_AVERAGED = "If the weights are meant to differ until they are averaged, the finding goes away then."


def advise_drift(example: Example) -> str:
    drift, cause, line = example.evidence.drift, example.cause, at(example.write)
    assert drift is not None
    if cause == "unreduced_gradient":
        return _unreduced(example, drift.ddp)
    if cause == "unknown":
        return (
            "Give every rank the same weights before training, and look for a write by numpy, a raw kernel "
            "or an assignment to `.data` or to the module. Broadcast the parameter after it."
        )
    if drift.uneven and cause == "optimizer_step":
        return (
            f"Make the step{line} on every rank or on none. If a condition skips it, such as a loss that is "
            "not finite, `all_reduce` that condition first."
        )
    if drift.uneven and cause == "gradient_update":
        return (
            f"Make the write{line} on every rank alike, or move it before DDP's reduction by changing the "
            "loss."
        )
    if drift.uneven:
        return (
            f"Make the write{line} on every rank with the same values, or broadcast the parameters after it. "
            "DDP copies rank 0's weights only once, when it wraps the model."
        )
    if cause == "gradient_update":
        return (
            f"Give the write{line} the same operands on every rank: `all_reduce` a count or a norm first, "
            "and load a `GradScaler`'s state on all ranks. Or scale the loss, which happens before the "
            "reduction."
        )
    if cause == "optimizer_step":
        return (
            "Give the optimizer the same learning rate and state on every rank. Load its checkpoint on all "
            "of them, and `all_reduce` any metric before a scheduler gets it."
        )
    return (
        f"Write the same values{line} on every rank: `all_reduce` or broadcast what they are computed from, "
        "and use one seed for random ones."
    )


def _unreduced(example: Example, is_ddp: bool) -> str:
    if not is_ddp:
        return (
            "Have the gradient summed over the ranks. Where each applies the parameter to its own data, "
            "call `to_local(grad_placements=[Partial()])`. Under FSDP, turn the all-reduce on for the last "
            "backward."
        )
    if example.saved.stack:
        return (
            f"Call the DDP wrapper{at(example.saved)}, not the module inside it. Only the wrapper's forward "
            f"makes backward reduce the gradients. {_AVERAGED}"
        )
    if example.evidence.drift and example.evidence.drift.other_reductions:
        return (
            "Wrap the model in DDP again after you unfreeze, add or replace a parameter. DDP reduces only "
            "the gradients of those that required one when it was built. "
            "A communication hook must give every rank the same result."
        )
    return (
        "Run the last forward and backward before each step through the wrapper, outside `no_sync()`. Wrap "
        f"the model again after you move or convert it, which removes DDP's hooks. {_AVERAGED}"
    )
