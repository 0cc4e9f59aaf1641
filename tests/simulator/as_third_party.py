"""The Python side of the PrivateUse1 device `sim`, which stands for XPU, MPS and the NPUs."""

import types
from contextlib import nullcontext

import torch

from simulator.device_module import common_members

NAME = "sim"


def pose():
    module = types.ModuleType(f"torch.{NAME}")
    vars(module).update(
        common_members(),
        device=lambda device: torch.accelerator.device_index(getattr(device, "index", device)),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        Stream=torch.Stream,
        Event=torch.Event,
        stream=lambda stream: stream or nullcontext(),
    )
    torch.utils.rename_privateuse1_backend(NAME)
    torch._register_device_module(NAME, module)
