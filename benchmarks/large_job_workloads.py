"""The paths that large jobs take, on tensors so small that the recorder's share is at its largest."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.utils.checkpoint import checkpoint
from workloads import Step, training_step

WIDTH = 16


class Residual(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


def blocks(device: str, prepare: Callable[[nn.Module], object], foreach: bool | None = None) -> Step:
    """Twelve residual blocks, each of which has been given to `prepare`."""
    model = nn.Sequential(*(Residual() for _ in range(12))).to(device)
    for block in model:
        prepare(block)
    batch = torch.randn(16, WIDTH, device=device, requires_grad=True)
    return training_step(model, lambda: model(batch).square().mean(), foreach)


def foreach(device: str) -> Step:
    return blocks(device, lambda block: None, foreach=True)


def checkpointed(device: str, reentrant: bool = False) -> Step:
    def wrap(block: nn.Module) -> None:
        block.forward = partial(checkpoint, block.forward, use_reentrant=reentrant)

    return blocks(device, wrap)


def reentrant(device: str) -> Step:
    return checkpointed(device, reentrant=True)


# A block is compiled at its first call, and so while the tool is on.
def aot_eager(device: str) -> Step:
    return blocks(device, lambda block: block.compile(backend="aot_eager"))


def inductor(device: str) -> Step:
    return blocks(device, nn.Module.compile)


def mesh_of_one(device: str) -> DeviceMesh:
    backend = "gloo" if device == "cpu" else "nccl"
    torch.distributed.init_process_group(backend, store=torch.distributed.HashStore(), rank=0, world_size=1)
    return init_device_mesh(device, (1,))


def fsdp(device: str) -> Step:
    from torch.distributed.fsdp import fully_shard

    return blocks(device, partial(fully_shard, mesh=mesh_of_one(device)))


def dtensor(device: str) -> Step:
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    mesh, plan = mesh_of_one(device), {"1": ColwiseParallel(), "3": RowwiseParallel()}
    # The norms stay plain tensors, and a foreach kernel refuses to mix the two kinds.
    return blocks(device, lambda block: parallelize_module(block, mesh, plan), foreach=False)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(left, right)
        ctx.shape = left.shape
        return left * right

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(gradient * factor for factor in reversed(ctx.saved_tensors))


def functions(device: str) -> Step:
    """300 Python Functions on four elements, with a tanh after each."""
    weight = torch.full((4,), 1.1, device=device, requires_grad=True)

    def step() -> None:
        x = weight
        for _ in range(300):
            x = Product.apply(x, weight).tanh()
        x.sum().backward()

    return step
