"""A checkpoint that recomputes something else is a finding, and one that only rounds otherwise is none."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import CheckpointError, checkpoint

import torch_vprof
from device.helpers import assert_harmless, leaf
from device.targets import DEVICE
from support.checkpoints import OwnCheckpoint
from support.tags import blind_spots, only_finding, pairs, tags_at

KINDS = {
    "non-reentrant": partial(checkpoint, use_reentrant=False),
    "reentrant": partial(checkpoint, use_reentrant=True),
    "a framework's own": OwnCheckpoint.apply,
}


def gradient_of(wrap, later, as_argument=False):
    """The function reads a number that has become `later` by the time of backward."""
    state = {"scale": 1.0}

    def function(x, scale=None):
        return (x * (scale or state["scale"])).sin()  # [inside]

    torch.manual_seed(0)
    x = leaf(5)
    result = wrap(partial(function, scale=state["scale"]) if as_argument else function, x)  # [call]
    state["scale"] = later
    result.sum().backward()
    return x.grad


@pytest.mark.parametrize("kind", KINDS)
def test_changed_state_is_found(kind, audited):
    assert not torch.allclose(gradient_of(KINDS[kind], 2.0), gradient_of(KINDS[kind], 1.0))
    with audited:  # a framework's own is known by having once recomputed its output
        gradient_of(KINDS[kind], 1.0)
    assert_harmless(audited, lambda: gradient_of(KINDS[kind], 2.0))
    finding = only_finding(audited)
    assert (finding["kind"], finding["raised"]) == ("recompute_mismatch", False)
    assert tags_at(finding["saved"], __file__) == ["inside" if kind == "non-reentrant" else "call"]
    assert tags_at(finding["write"], __file__) == ["call"]


@pytest.mark.parametrize("kind", KINDS)
def test_passing_the_state_as_an_argument_mends_it(kind, audited):
    with audited:
        mended = gradient_of(KINDS[kind], 2.0, as_argument=True)
    assert torch.equal(mended, gradient_of(lambda function, x: function(x), 1.0))
    assert pairs(audited) == set()


@pytest.mark.parametrize("kind", KINDS)
def test_rounding_is_no_finding(kind, audited):
    with audited:
        gradient_of(KINDS[kind], 1 + 3e-7)
    assert pairs(audited) == set()


@pytest.mark.parametrize("kind", KINDS)
def test_a_written_weight_is_one_silent_finding(kind, audited):
    layer = torch.nn.Linear(5, 5, device=DEVICE)

    def function(x):
        return layer(x).sin()  # [product]

    with audited:
        for _ in range(2):
            result = KINDS[kind](function, leaf(5))
            layer.weight.data.mul_(2)  # [write]
            result.sum().backward()
    assert pairs(audited) == {("silent", "product", "write")}


def test_a_growing_cache_is_explained_without_an_audit(recording):
    cache = []

    def function(x):
        cache.append(x)
        return torch.cat(cache).sin()  # [sin]

    with pytest.raises(CheckpointError, match="different metadata"), recording:
        checkpoint(function, leaf(5), use_reentrant=False).sum().backward()  # [call]
    assert pairs(recording) == {("recompute_mismatch", "sin", "call")}
    assert only_finding(recording)["raised"]


def test_a_branch_that_backward_does_not_use_may_differ(audited):
    calls, logged = [], []

    def function(x):
        calls.append(None)
        logged.append((x * len(calls)).sin())
        return x.cos()

    with audited:
        checkpoint(function, leaf(5), use_reentrant=False).sum().backward()
    assert (len(calls), pairs(audited)) == (2, set())


def test_random_numbers_that_are_not_restored_are_found(audited):
    def function(x):
        return x * torch.rand(64, device=DEVICE)  # [noise]

    with audited:
        result = checkpoint(function, leaf(64), use_reentrant=False, preserve_rng_state=False)  # [call]
        result.sum().backward()
    assert pairs(audited) == {("recompute_mismatch", "noise", "call")}


@pytest.mark.parametrize("rows", [0, 4])
@pytest.mark.parametrize("audit", [False, True])
def test_another_line_that_computes_the_same_is_no_finding(audit, rows, tmp_path):
    cache = {}

    def function(x):
        if not cache:
            cache["table"] = torch.arange(3.0, device=DEVICE).cos()
            return (x * cache["table"]).tanh()
        return (x * cache["table"]).tanh()

    with torch_vprof.record(tmp_path / "trace.bin", audit=audit) as recording:
        checkpoint(function, leaf(rows, 3), use_reentrant=False).sum().backward()
    assert pairs(recording) == set()
    assert ("recomputation" in blind_spots(recording)) == (rows != 0 and not audit)


def test_a_recomputed_save_with_other_strides_is_a_blind_spot(audited):
    state = {"table": torch.rand(4, 4, device=DEVICE)}
    with audited:
        result = checkpoint(lambda x: x * (state["table"] * 2), leaf(4, 4), use_reentrant=False)
        state["table"] = state["table"].T
        result.sum().backward()
    assert "recomputation" in blind_spots(audited)


class InChunks(torch.autograd.Function):
    @staticmethod
    def forward(ctx, function, x):
        ctx.function = function
        ctx.save_for_backward(x)
        return function(x)

    @staticmethod
    def backward(ctx, gradient):
        chunks = [chunk.detach().requires_grad_() for chunk in ctx.saved_tensors[0].chunk(2)]
        for chunk, part in zip(chunks, gradient.chunk(2), strict=True):
            with torch.enable_grad():
                result = ctx.function(chunk)
            torch.autograd.backward(result, part)
        return None, torch.cat([chunk.grad for chunk in chunks])


def test_a_function_that_has_never_recomputed_its_output_is_a_blind_spot(audited):
    with audited:
        gradient_of(type("Unknown", (OwnCheckpoint,), {}).apply, 2.0)
    assert (pairs(audited), set(blind_spots(audited))) == (set(), {"nested_backward"})


def test_recomputing_in_chunks_is_no_finding(audited):
    with audited:
        InChunks.apply(torch.sin, leaf(4, 3)).square().sum().backward()
    assert (pairs(audited), set(blind_spots(audited))) == (set(), {"nested_backward"})


@pytest.mark.runs_on("cpu", "cuda")
@pytest.mark.skipif(torch.__version__ < "2.10", reason="the grouped product needs a recent GPU there")
def test_the_padding_of_a_grouped_product_is_no_finding(audited):
    weights = [leaf(2, 32, 32).detach().bfloat16().requires_grad_() for _ in range(2)]
    ends = torch.tensor([16, 32], dtype=torch.int32, device=DEVICE)
    litter = iter(range(1, 100))

    def experts(x):
        for weight in weights:
            torch.full_like(x, next(litter))  # what the product's result is likely to find in its memory
            x = torch.sin(torch._grouped_mm(x, weight, offs=ends) + 1)
        return x[:32]

    with audited:
        for _ in range(3):
            checkpoint(
                experts, leaf(48, 32).detach().bfloat16(), use_reentrant=False
            ).float().square().sum().backward()
    assert pairs(audited) == set()
