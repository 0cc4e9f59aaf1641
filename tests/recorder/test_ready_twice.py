"""DDP's "Expected to mark a variable ready only once", on one rank. `fixed` follows the advice."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import torch_vprof
from support.inprocess import load_sound, source
from torch_vprof.analysis.findings.locations import locate


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.left, self.right = (nn.Linear(2, 2, bias=False) for _ in range(3))

    def forward(self, body):
        return body(self, torch.ones(2, requires_grad=True))


def two_checkpoints(fixed):
    def body(net, x):
        one = checkpoint(net.block, net.right(x), use_reentrant=not fixed)
        two = checkpoint(net.block, one, use_reentrant=not fixed)
        return net.left(two)

    model = DistributedDataParallel(Net())
    model(body).sum().backward()


def inside_and_outside(fixed):
    def body(net, x):
        one = checkpoint(net.block, x, use_reentrant=not fixed)
        return net.left(net.block(one)) + net.right(x)

    model = DistributedDataParallel(Net())
    model(body).sum().backward()


def taken_for_unused(fixed):
    def body(net, x):
        one = checkpoint(net.block, x, use_reentrant=not fixed)
        return net.left(one)

    model = DistributedDataParallel(Net(), find_unused_parameters=True)
    model(body).sum().backward()


def two_calls(fixed):
    model = DistributedDataParallel(Net())
    one, two = model(lambda net, x: (net.left(net.block(x)).sum(), net.block(net.right(x)).sum()))
    if fixed:
        return (one + two).backward()
    one.backward()
    two.backward()


@pytest.fixture(autouse=True)
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("program", "kind", "saved", "also"),
    [
        (two_checkpoints, "reentrant_checkpoint", "two =", "one ="),
        (inside_and_outside, "reentrant_checkpoint", "one =", "model("),
        (taken_for_unused, "reentrant_checkpoint", "one =", None),
        (two_calls, "ready_twice", "one.backward", "two.backward"),
    ],
)
def test_both_arrivals_are_named(tmp_path, program, kind, saved, also):
    with (
        pytest.raises(RuntimeError, match="ready only once") as caught,
        torch_vprof.record(tmp_path / "a.bin"),
    ):
        program(fixed=False)
    (finding,) = load_sound(tmp_path / "a.bin").findings
    other = finding.example.evidence.other.stack
    assert (finding.kind, finding.onset.tensor) == (kind, "block.weight")
    assert source(finding.saved).startswith(saved) and "backward()" in source(finding.write)
    assert source(locate(other)).startswith(also) if also else not other
    assert "block.weight twice" in caught.value.__notes__[0]
    with torch_vprof.record(tmp_path / "b.bin"):
        program(fixed=True)
    assert load_sound(tmp_path / "b.bin").findings == ()
