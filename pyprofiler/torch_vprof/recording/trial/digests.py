"""Reduce a tensor to a few numbers, with one pass over it."""

from functools import lru_cache

import torch

from torch_vprof.recording.trial.protocol import Digest


def digest(name: str, tensor: torch.Tensor, sums: int = 251, most_elements: int | None = None) -> Digest:
    """Cut the tensor into rows of `sums` elements, and add them up with fixed random weights.

    That is linear and keeps norms on average, so two digests differ about as much as their tensors. Unlike a
    sample it depends on every element. `sums` is a prime, so that the rows do not line up with the tensor's.
    """
    values = _dense(tensor)
    if most_elements and values.numel() > most_elements:
        longest = values.transpose(0, values.shape.index(max(values.shape)))
        values = longest[:: -(-values.numel() // most_elements)]
    values = values.reshape(-1).to(torch.promote_types(values.dtype, torch.float32))
    whole = len(values) - len(values) % sums
    if len(values) > 2 * sums:
        rows = values[:whole].view(-1, sums)
        values = torch.cat([_weights(len(rows), rows.device).to(rows) @ rows, values[whole:]])
    # A copy, since `numpy()` would forbid the program to resize its own tensor.
    return Digest(name, tuple(tensor.shape), values.cpu().to(torch.float64, copy=True).numpy().tobytes())


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    tensor = tensor.detach()
    if hasattr(tensor, "to_local"):  # a DTensor
        tensor = tensor.to_local()
    tensor = tensor.values() if tensor.is_nested else tensor.to_dense()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


@lru_cache(maxsize=64)
def _weights(rows: int, device: torch.device) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)  # our own, so that the program's draws stay the same
    uniform = torch.rand(rows, generator=generator, dtype=torch.float32, device="cpu") - 0.5
    # About 1 in size, and no two alike, so that no errors cancel.
    return (uniform + uniform.sign() * 0.75).to(device)
