"""Advice for what outlives a mode: a tensor from `inference_mode`, or a cast that `autocast` has cached."""

from torch_vprof import torch_facts
from torch_vprof.analysis.findings.example import Example
from torch_vprof.analysis.findings.locations import at
from torch_vprof.analysis.findings.stacks import passes_through


def is_decorated(example: Example) -> bool:
    return passes_through(example.write.below[-3:], torch_facts.GRAD_MODE_DECORATOR)


def advise_inference_tensor(example: Example) -> str:
    copy = f"replace the tensor by its `.clone()` outside the mode, before the line{at(example.saved)}"
    if not example.write.stack:
        return (
            "Use `torch.no_grad()` instead of `torch.inference_mode()` where this tensor is made, or "
            f"{copy}. That place was not seen."
        )
    where = (
        f"on the function called{at(example.write)}" if is_decorated(example) else at(example.write).strip()
    )
    if example.write.caller:
        return (
            f"Have the library that is called{at(example.write)} use `torch.no_grad()`, as Lightning does "
            f"with `Trainer(inference_mode=False)`. Or {copy}. Neither changes a result."
        )
    return (
        f"Use `torch.no_grad()` instead of `torch.inference_mode()` {where}. What is made under that mode "
        f"can never be saved or written outside it. Or {copy}. Neither changes a result."
    )


def advise_stale_cast(example: Example) -> str:
    return (
        f"Pass `cache_enabled=False` to each `torch.autocast` around the line{at(example.saved)}, or end the "
        f"outermost of them before the write{at(example.write)}. Autocast casts a weight once, and keeps "
        "that copy until then. Only the forward and the loss belong inside it."
    )
