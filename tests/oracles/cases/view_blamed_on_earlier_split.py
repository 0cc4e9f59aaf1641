"""A table is split once while it is frozen, and again after it has been unfrozen. A part from the second split is written.
The first split has no node, and must not be taken for the leaf's."""

import sys

import torch

EXPECT = {
    "ranks": 1,
    "raises": "is a view and is being modified inplace",
    "findings": [{"kind": "forbidden_write", "saved": "split", "write": "scale"}],
}
FIXED = "--fixed" in sys.argv

table = torch.randn(4, 3)
halves = table.chunk(2)
print("norms", [half.norm().item() for half in halves])

table.requires_grad_()
penalty = table.pow(2).sum()
keys, values = table.chunk(2)  # [split]
if FIXED:
    keys = keys.clone()
keys *= 0.5  # [scale]
(penalty + (keys @ values.T).sum()).backward()
