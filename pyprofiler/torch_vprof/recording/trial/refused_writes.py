"""Let through the writes that autograd refuses, to learn which values the program means to compute."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from torch_vprof import torch_facts


class AllowRefusedWrites(TorchFunctionMode):
    """Such a write is made again behind autograd's back. The losses are then right, and the gradients not."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: set[tuple[object, int]] = set()  # that have needed it
        self.operands: list[torch.Tensor] = []  # of those writes, where a gradient was to pass through them

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        try:
            return func(*args, **kwargs or {})
        except RuntimeError as error:
            phrases = torch_facts.LEAF_WRITE_ERROR, torch_facts.VIEW_WRITE_ERROR
            is_refusal = any(phrase in str(error) for phrase in phrases)
            # An error that comes out of `backward` is not about its first argument.
            if not (is_refusal and args and torch.is_tensor(args[0])) or func is torch.Tensor.backward:
                raise
        caller = sys._getframe(1)
        self.lines.add((caller.f_code, caller.f_lineno))
        operands = (*args[1:], *(kwargs or {}).values())
        self.operands += [each for each in operands if isinstance(each, torch.Tensor) and each.requires_grad]
        alias = args[0].data
        with torch.no_grad():
            result = func(alias, *args[1:], **kwargs or {})
        return args[0] if result is alias else result
