"""PyTorch's database of operators."""

import random
from itertools import islice

import torch


def samples_of(op, dtype, most, requires_grad=False):
    """`op.sample_inputs` would first read the source of each frame, which takes most of a test."""
    torch.manual_seed(0)
    random.seed(0)  # some margins come from there
    return list(islice(op.sample_inputs_func(op, "cpu", dtype, requires_grad), most)) if dtype else []
