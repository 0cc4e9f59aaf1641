"""Make two runs of a program give the same bits, as far as PyTorch allows."""

import random
import threading
from contextlib import suppress
from functools import partial
from typing import Any, cast

import torch

from torch_vprof import torch_facts

_WARN = 1  # as `get_deterministic_debug_mode` gives it
# Its kernels stay registered for as long as it lives.
_LIBRARY: Any = cast(Any, torch.library.Library)("aten", "IMPL")
# The mode belongs to the process, and each device has a thread for backward.
_MODE_LOCK = threading.RLock()


def make_repeatable(seed: int) -> None:
    random.seed(seed)
    torch.manual_seed(seed)
    with suppress(ImportError):
        import numpy

        numpy.random.seed(seed)
    # With "error", one operator that has no deterministic kernel would end the run.
    # `use_deterministic_algorithms` would import Inductor, before the program has set its variables.
    torch.set_deterministic_debug_mode("warn")
    # But attention takes its deterministic backward only under "error", and cuDNN's attention has none.
    for name in torch_facts.ATTENTION_BACKWARDS:
        kernel = partial(_run_strictly, getattr(torch.ops.aten, name.text).default)
        _LIBRARY.impl(name.text, kernel, "BackendSelect", with_keyset=True)
    torch.backends.cuda.enable_cudnn_sdp(False)
    # Many programs turn this on, and then cuDNN takes whichever algorithm happens to be fastest in that run.
    cast(Any, type(torch.backends.cudnn)).benchmark = property(lambda _: False, lambda *_: None)


def _run_strictly(operator: Any, keys: Any, *args: Any, **options: Any) -> Any:
    with _MODE_LOCK:
        mode = torch.get_deterministic_debug_mode()
        torch.set_deterministic_debug_mode("error" if mode == _WARN else mode)
        try:
            return operator.redispatch(keys.remove(torch._C.DispatchKey.BackendSelect), *args, **options)
        finally:
            torch.set_deterministic_debug_mode(mode)
