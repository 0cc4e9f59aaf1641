"""Healthy training on two ranks over gloo, in each of torch's kinds of parallelism."""

import gc
from contextlib import contextmanager
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


@contextmanager
def two_ranks(device):
    """Yield their mesh."""
    dist.init_process_group("gloo" if device == "cpu" else f"cpu:gloo,{device}:gloo")
    yield init_device_mesh(device, (2,))
    dist.barrier()
    gc.collect()  # a wrapper that outlives its group can deadlock gloo
    dist.destroy_process_group()


def _device(mesh):
    return torch.empty(0, device=mesh.device_type).device


def _ddp(model, mesh):
    return nn.parallel.DistributedDataParallel(model.append(nn.BatchNorm1d(4, device=_device(mesh))))


def _fsdp1(model, mesh):
    policy = ModuleWrapPolicy([nn.Linear])
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=_device(mesh))


def _fsdp2(model, mesh, checkpointing=None):
    for index in (0, 2):
        if checkpointing:
            model[index] = checkpoint_wrapper(model[index], checkpointing)
        fully_shard(model[index], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def _tensor_parallel(model, mesh):
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def _train(wrap, mesh):
    torch.manual_seed(0)
    model = wrap(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4)).to(_device(mesh)), mesh)
    optimizer = torch.optim.Adam(model.parameters())
    torch.manual_seed(dist.get_rank())
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(5, 4, device=_device(mesh), requires_grad=True)).sin().sum().backward()
        optimizer.step()
    return [getattr(weight, "_local_tensor", weight).detach().clone() for weight in model.parameters()]


def _train_pipeline(schedule, mesh):
    torch.manual_seed(dist.get_rank())
    device = _device(mesh)
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh()).to(device)
    example = torch.ones(2, 4, device=device, requires_grad=True)
    stage = PipelineStage(model, dist.get_rank(), 2, device, example, example)
    runner = schedule(stage, 4, nn.functional.mse_loss)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(2):
        optimizer.zero_grad()
        batch = torch.randn(8, 4, device=device)
        runner.step(target=batch) if stage.is_last else runner.step(batch)
        optimizer.step()
    return [weight.detach() for weight in model.parameters()]


# Each takes the mesh and gives the final weights. It makes 3 backward passes, or 8 in a pipeline.
PROGRAMS = {
    "ddp": partial(_train, _ddp),
    "fsdp1": partial(_train, _fsdp1),
    "tensor": partial(_train, _tensor_parallel),
}
if torch.__version__ >= "2.7":  # before that, FSDP2 does not run on the CPU
    PROGRAMS |= {
        f"fsdp2 {kind}": partial(_train, partial(_fsdp2, checkpointing=kind))
        for kind in (None, *CheckpointImpl)
    }
if torch.__version__ >= "2.10":  # over gloo, these hang or abort in 2.6, 2.7 and 2.9, with no recorder too
    PROGRAMS |= {
        f"pipeline {schedule.__name__}": partial(_train_pipeline, schedule)
        for schedule in (ScheduleGPipe, Schedule1F1B)
    }
