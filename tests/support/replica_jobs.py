"""Jobs whose replicas drift apart, or only seem to. `replica_jobs.py NAME...` records each in one launch.

A NAME is a function here, or the seed of a random job. Its traces go to a folder of that name, and
NAME.json tells which ranks ended with other weights than rank 0.
"""

import contextlib
import copy
import gc
import json
import random
import sys
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as local_sgd
from torch.distributed.algorithms.join import Join
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import PostLocalSGDOptimizer, ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP

import torch_vprof

FAULTS = ("write", "data", "skip", "no_sync", "bypass", "gradient", "rate", "noise")
LOOKALIKES = (None, "nothing", "undone")


class Plan(NamedTuple):
    event: str | None
    step: int
    ranks: list[int]
    steps: int
    optimizer: str
    options: dict[str, bool]
    accumulation: int
    clips: bool
    logs: bool
    views: bool


def plan(seed, size):
    rng = random.Random(seed)
    steps, events = rng.randint(3, 40), FAULTS + LOOKALIKES
    event = events[seed % len(events)]
    return Plan(
        event,
        rng.randrange(steps - (event == "skip")),  # to skip the last step is only to stop early
        sorted(rng.sample(range(size), rng.randint(1, size - 1))),
        steps,
        rng.choice(["SGD", "AdamW"]),
        rng.choice([{}, {"foreach": True}, {"fused": True}]),
        rng.choice([1, 1, 3]),
        *(rng.random() < 0.4 for _ in range(3)),
    )


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))


def backward(model):
    model(torch.randn(4, 4)).square().mean().backward()  # [forward]


def steps(model, count, optimizer=None):
    """The caller's code runs between backward and the update."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.05)
    for step in range(count):
        optimizer.zero_grad()
        backward(model)
        yield step
        optimizer.step()  # [step]


def train(model, count, optimizer=None):
    list(steps(model, count, optimizer))
    return model


def random_job(rank, job):
    model = DDP(network(), gradient_as_bucket_view=job.views)
    optimizer = getattr(torch.optim, job.optimizer)(model.parameters(), lr=0.05, **job.options)
    weight = model.module[2].weight
    for step in range(job.steps):
        everywhere = job.event if step == job.step else None
        here = everywhere if rank in job.ranks else None
        with torch.no_grad():
            if here == "write":
                weight.mul_(0.5)  # [write]
            if here == "data":
                weight.data[0] += 1  # [data]
            if everywhere == "noise":
                weight.add_(torch.randn_like(weight))  # [noise]
            if here == "nothing":
                weight.mul_(1)
            if here == "undone":
                weight.neg_()
                weight.neg_()
        if here == "rate":
            optimizer.param_groups[0]["lr"] /= 2
        optimizer.zero_grad(set_to_none=not job.views)
        for left in reversed(range(job.accumulation)):
            with model.no_sync() if left or everywhere == "no_sync" else contextlib.nullcontext():
                backward(model.module if everywhere == "bypass" else model)
        if here == "gradient":
            weight.grad.neg_()  # [gradient]
        if job.clips:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        if job.logs:
            dist.all_reduce(torch.ones(1))
        if here != "skip":
            optimizer.step()  # [skip] [no_sync] [bypass] [rate]
    return model


def sharded(net):
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    fully_shard(net[0], mesh=mesh)
    return fully_shard(net, mesh=mesh)


def clean_hsdp(rank):
    torch.manual_seed(0)
    model = sharded(network())
    torch.manual_seed(rank)
    for _ in steps(model, 12, torch.optim.AdamW(model.parameters())):
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)


def hsdp_write(rank):
    torch.manual_seed(0)
    model = sharded(network())
    for step in steps(model, 12):
        if (rank, step) == (3, 5):
            with torch.no_grad():
                model[2].weight.mul_(2)  # [hsdp_write]


def hsdp_loaded_on_one_rank(rank):
    torch.manual_seed(0)
    model = sharded(network())
    if rank == 2:
        nn.init.ones_(model[0].bias)  # [hsdp_loaded_on_one_rank]
    train(model, 4)


def hsdp_seeded_by_rank(rank):
    train(sharded(network()), 4)


def clean_mixed_precision(rank):
    model, scaler = DDP(network()), torch.amp.GradScaler("cpu", init_scale=2.0**20)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(36):
        with model.no_sync() if step % 3 < 2 else contextlib.nullcontext():
            with torch.autocast("cpu", torch.float16):
                loss = model(torch.randn(4, 4)).square().mean()
            scaler.scale(loss).backward()
        if step % 3 == 2:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()


def clean_join(rank, kind=torch.optim.SGD):
    model = DDP(network())
    optimizer = kind(model.parameters(), lr=0.05)
    for _ in range(3):
        with Join([model]):
            train(model, 3 + 2 * (rank > 0), optimizer)


def join_with_adam(rank):
    clean_join(rank, torch.optim.Adam)


def clean_post_local_sgd(rank):
    model, (subgroup, _) = DDP(network()), dist.new_subgroups(2)
    model.register_comm_hook(local_sgd.PostLocalSGDState(None, subgroup, 10), local_sgd.post_localSGD_hook)
    plain = torch.optim.SGD(model.parameters(), lr=0.05)
    train(model, 65, PostLocalSGDOptimizer(plain, PeriodicModelAverager(period=4, warmup_steps=10)))


def clean_averaged_on_one_rank(rank):
    model = DDP(network())
    for _ in range(12):
        for parameter in model.parameters():
            dist.reduce(parameter.data, 0)
            if rank == 0:
                parameter.data /= dist.get_world_size()
            dist.broadcast(parameter.data, 0)
        train(model.module, 4)


def clean_reduced_by_hand(rank):
    model = DDP(network())
    for _ in steps(model.module, 10):
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)


def clean_perturbed_for_a_pass(rank):
    """Sharpness-aware minimization, with each rank's own perturbation."""
    model = DDP(network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for _ in range(9):
        with model.no_sync():
            backward(model)
        kept = [parameter.detach().clone() for parameter in model.parameters()]
        for parameter in model.parameters():
            parameter.data.add_(parameter.grad, alpha=0.1)
        optimizer.zero_grad()
        backward(model)
        for parameter, old in zip(model.parameters(), kept, strict=True):
            parameter.data = old
        optimizer.step()
    with torch.no_grad():  # which leaves no last check to clear the job
        model.module[0].bias.add_(rank)


def clean_passes_before_the_update(rank):
    model, probe = DDP(network()), network()
    for _ in steps(model, 10):
        if rank == 0:
            backward(probe)
        if rank < 2:
            dist.send(torch.ones(1), 1) if rank == 0 else dist.recv(torch.ones(1), 0)


def clean_loaded_after_training(rank):
    model = train(DDP(network()), 6)
    if rank == 0:
        model.module.load_state_dict(network().state_dict())
    dist.all_reduce(torch.ones(1))


def clean_tuned_after_training(rank):
    model = train(DDP(network()), 6)
    dist.all_reduce(torch.ones(1))
    train(model.module, rank == 0)


def clean_healed(rank):
    model = DDP(network())
    if rank == 1:
        model.module.load_state_dict(network().state_dict())
    train(model, 3)
    for parameter in model.parameters():
        dist.broadcast(parameter.data, 0)
    train(model, 6)
    return model


def healed_and_parted_again(rank):
    model = clean_healed(rank)
    if rank == 2:
        nn.init.zeros_(model.module[0].bias)  # [healed_and_parted_again]
    train(model, 3)


def clean_zero_with_accumulation(rank):
    model = DDP(network())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01)
    for _ in steps(model, 10, optimizer):
        backward(model)


def zero_with_a_frozen_layer_loaded(rank):
    net = network()
    net[0].requires_grad_(False)
    model = DDP(net)
    optimizer = ZeroRedundancyOptimizer(net[2].parameters(), torch.optim.AdamW, lr=0.01)
    for step in steps(model, 14, optimizer):
        if (rank, step) == (1, 4):
            net[0].bias.data.add_(1)  # [zero_with_a_frozen_layer_loaded]


def twin_models(rank):
    net = network()
    first, second = DDP(copy.deepcopy(net)), DDP(net)
    for step, _ in zip(steps(first, 8), steps(second, 8), strict=True):
        if (rank, step) == (1, 3):
            second.module[0].bias.data.add_(1)  # [twin_models]


def head_added(rank):
    model = DDP(network(), find_unused_parameters=True)
    torch.manual_seed(0)
    model.module.append(nn.Linear(2, 2))
    torch.manual_seed(rank)
    train(model, 6)


def head_replaced(rank):
    model = DDP(network(), find_unused_parameters=True)
    model.module[2] = nn.Linear(8, 2)
    train(model, 4)


def last_pass_not_synchronised(rank):
    model = DDP(network())
    for _ in steps(model, 4):
        with model.no_sync():
            backward(model)
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)


def noise_after_clipping(rank):
    model = DDP(network())
    for _ in steps(model, 4):
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        model.module[0].bias.grad.add_(torch.randn(8))  # [noise_after_clipping]


def reduced_by_hand_and_scaled(rank):
    model = DDP(network())
    for _ in steps(model.module, 4):
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
    with torch.no_grad():
        model.module[0].bias.mul_(1 + (rank == 2))  # [reduced_by_hand_and_scaled]
    for _ in steps(model.module, 4):
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)


def data_assigned(rank):
    model = DDP(network())
    if rank == 0:
        model.module[0].bias.data = torch.ones(8)  # [data_assigned]
    train(model, 3)


def rows_swapped(rank):
    model = DDP(network())
    if rank == 2:
        weight = model.module[0].weight.data
        weight.copy_(weight.flip(0))  # [rows_swapped]
    train(model, 3)


def noise_after_each_step(rank):
    model = DDP(network())
    for _ in range(5):
        train(model, 1)
        model.module[0].bias.data.add_(torch.randn(8))  # [noise_after_each_step]


def rates_differ_under_a_clamp(rank):
    model = DDP(network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1 + 0.1 * (rank == 3))
    for _ in range(5):
        train(model, 1, optimizer)
        for parameter in model.parameters():
            parameter.data.clamp_(-9, 9)


def rates_differ_late_under_a_clamp(rank):
    """Only the comparison at the end can see it."""
    model = DDP(network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(14):
        optimizer.param_groups[0]["lr"] += 0.1 * ((rank, step) == (3, 12))
        train(model, 1, optimizer)
        model.module[0].bias.data.clamp_(-9, 9)


def rates_differ_late_by_hand(rank):
    model = DDP(network())
    for step in range(14):
        backward(model)
        rate = 0.2 if (rank, step) == (3, 12) else 0.1
        for parameter in model.parameters():
            parameter.data.sub_(parameter.grad, alpha=rate)  # [rates_differ_late_by_hand]
        model.zero_grad()


def transposed_on_one_rank(rank):
    """As `to(memory_format=...)` does, it keeps the values and changes their order in memory."""
    model = DDP(network())
    weight = train(model, 2).module[0].weight
    if rank == 1:
        weight.data = weight.data.t().contiguous().t()  # [transposed_on_one_rank]
    train(model, 6)


def written_by_numpy(rank):
    model = DDP(network())
    if rank == 1:
        model.module[0].bias.detach().numpy()[0] = 1
    train(model, 3)


def never_synchronised(rank):
    train(DDP(network(), init_sync=False), 4)


def clean_trainer(rank):
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=32, n_positions=8))
    data = [{"input_ids": row, "labels": row} for row in torch.randint(32, (64, 8))]
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "logging_steps": 2}
    arguments = TrainingArguments(
        "out", max_steps=8, use_cpu=True, ddp_backend="gloo", report_to=[], **options
    )
    Trainer(model, arguments, train_dataset=data).train()


def clean_lightning(rank):
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = network()

        def training_step(self, batch):
            loss = self.net(batch).square().mean()
            self.log("loss", loss, sync_dist=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1, "logger": False, "max_epochs": 2}
    trainer = lightning.Trainer(accelerator="cpu", devices=dist.get_world_size(), strategy="ddp", **options)
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(32, 4), batch_size=2))


def run(name, rank, size):
    torch.manual_seed(rank)
    with torch_vprof.record(name):
        model = random_job(rank, plan(int(name), size)) if name.isdigit() else globals()[name](rank)
    if name.isdigit():
        weights = [None] * size
        dist.all_gather_object(weights, nn.utils.parameters_to_vector(model.parameters()).tolist())
        if rank == 0:
            Path(f"{name}.json").write_text(json.dumps([own != weights[0] for own in weights]))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    gc.freeze()  # which makes each collection below cheap
    for name in sys.argv[1:]:
        run(name, dist.get_rank(), dist.get_world_size())
        gc.collect()
    dist.destroy_process_group()
