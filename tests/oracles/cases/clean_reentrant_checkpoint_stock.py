"""Torch's own reentrant checkpoint, used plainly. It keeps the generator's state on ctx, which is no reason for a
`context_tensor` blind spot."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

EXPECT = {"ranks": 1, "raises": None, "findings": [], "blind_spots": []}

torch.manual_seed(0)
stem, block = nn.Linear(4, 8), nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2))
model = nn.ModuleList([stem, block])


def gradients(x, checkpointed):
    model.zero_grad()
    out = checkpoint(block, stem(x), use_reentrant=True) if checkpointed else block(stem(x))
    out.pow(2).mean().backward()
    return [p.grad.clone() for p in model.parameters()]


for _ in range(4):
    x = torch.randn(5, 4)
    torch.testing.assert_close(gradients(x, True), gradients(x, False), rtol=0, atol=0)
