"""Fill in the parts of `torch.cuda` that a CPU build of torch lacks and the tests use."""

from contextlib import nullcontext
from types import SimpleNamespace

import torch

from simulator import control
from simulator.device_module import common_members


class Stream(torch.Stream):
    def __new__(cls, device="cuda", priority=0):
        return torch.Stream(device)


class CUDAGraph:
    def replay(self):
        """The kernels have run already, while they were captured."""


def pose():
    vars(torch.cuda).update(
        common_members(),
        _exchange_device=torch._C._accelerator_exchangeDevice,
        _maybe_exchange_device=torch._C._accelerator_maybeExchangeDevice,
        is_bf16_supported=lambda including_emulation=True: True,
        get_device_capability=lambda device=None: (8, 0),
        # Dynamo asks this wherever Triton is installed, as it stays after a CUDA build of torch is replaced.
        get_device_properties=lambda device=None: SimpleNamespace(major=8, minor=0),
        get_device_name=lambda device=None: "the simulator",
        Stream=Stream,
        stream=lambda stream: stream or nullcontext(),
        is_current_stream_capturing=lambda: torch.accelerator.current_stream().is_capturing(),
        CUDAGraph=CUDAGraph,
        graph=lambda graph, stream=None: control.capture(stream or Stream()),
        max_memory_allocated=lambda device=None: control.counts()["peak_bytes"],
        reset_peak_memory_stats=lambda device=None: control.reset_peak(),
    )
    # DDP's statistics assert that CUDA has registered a timer.
    torch.distributed.Logger.set_runtime_stats_and_log = lambda self: None
