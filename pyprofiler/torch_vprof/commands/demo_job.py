"""The program that `vprof demo` records. Rank 1 meets an outlier at step 5, and rescales it in place."""

import sys
from typing import Any

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encode = nn.Linear(8, 16)
        self.activate = nn.ReLU()
        self.decode = nn.Linear(16, 1)

    def forward(self, batch: torch.Tensor) -> Any:
        hidden = self.activate(self.encode(batch))
        if hidden.max() > 100:
            hidden /= 100
        return self.decode(hidden)


def train(rank: int, folder: str) -> None:
    torch.manual_seed(rank)
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    model = nn.parallel.DistributedDataParallel(Net())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(10):
        batch = torch.randn(4, 8) * (1000 if (rank, step) == (1, 5) else 1)
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()


if __name__ == "__main__":
    torch.multiprocessing.spawn(train, (sys.argv[1],), nprocs=2)  # type: ignore[attr-defined,no-untyped-call]
