"""Repair on a device: the true gradient, with no wait and no race."""

from contextlib import nullcontext

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import torch_vprof
from device.helpers import added_by_recording, assert_harmless, leaf, on_stream
from device.targets import ACCELERATORS, DEVICE, SIMULATED, SIMULATORS
from simulator import control
from support import raw
from support.inprocess import cloning_saves
from support.random_programs import BUMPING, SILENT, Machine, make_program
from support.tags import only_finding, results

pytestmark = pytest.mark.runs_on(*ACCELERATORS)
PROGRAMS = 80


@pytest.fixture
def recording(tmp_path):
    return torch_vprof.record(tmp_path / "trace.bin", repair=True)


def gradients_of_programs():
    gradients = []
    for seed in range(PROGRAMS):
        machine = Machine(seed, DEVICE, torch.float32)
        machine.run(make_program(seed, BUMPING[:-1] + SILENT), f"<program {seed}>")
        gradients += machine.gradients()
    return gradients


def test_random_programs_give_the_gradients_of_their_references(recording):
    runs = []

    def program():
        # The simulator's first run is without the recorder, where PyTorch would raise.
        with cloning_saves() if SIMULATED and not runs else nullcontext():
            runs.append(gradients_of_programs())

    added = added_by_recording(recording, program)
    with cloning_saves():
        expected, got = ([gradient.cpu() for gradient in run] for run in (gradients_of_programs(), runs[-1]))
    torch.testing.assert_close(got, expected)
    findings = results(recording)["findings"]
    assert len(findings) > PROGRAMS / 8 and all(finding["repaired"] for finding in findings)
    assert control.hazards(added) == {}


@pytest.mark.parametrize("write", ["in place", "assignment"])
def test_a_copy_that_is_made_on_another_stream(write, recording):
    gradients = []

    def program():
        x, new = torch.ones(4, device=DEVICE, requires_grad=True), torch.zeros(4, device=DEVICE)
        loss = x.square().sum()
        with on_stream(torch.Stream(DEVICE)):
            x.data.add_(1) if write == "in place" else setattr(x, "data", new)
        loss.backward()
        gradients.append(x.grad)

    assert_harmless(recording, program)
    assert gradients[-1].cpu().tolist() == [2.0] * 4
    assert only_finding(recording)["repaired"]


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(weight)
        ctx.owner = {"weight": weight}
        return x * weight

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.owner["weight"] * len(ctx.saved_tensors), None


@pytest.mark.parametrize("on_a_side_stream", [False, True])
@pytest.mark.parametrize("way", ["function", "reentrant", "non-reentrant"])
def test_old_values_are_put_back_for_python(way, on_a_side_stream, recording):
    runs = []

    def program():
        layer = torch.nn.Module()
        layer.weight = torch.nn.Parameter(torch.full((4,), 3.0, device=DEVICE))
        x = torch.ones(4, device=DEVICE, requires_grad=True)
        layer.forward = lambda x: x * layer.weight
        with on_stream(torch.Stream(DEVICE)) if on_a_side_stream else nullcontext():
            if way == "function":
                loss = Product.apply(x, layer.weight).sum()
            else:
                loss = checkpoint(layer, x, use_reentrant=way == "reentrant", preserve_rng_state=False).sum()
        layer.weight.data.add_(1)
        loss.backward()
        runs.append((x.grad, layer.weight))

    assert_harmless(recording, program)
    assert [tensor.cpu().tolist() for tensor in runs[-1]] == [[3.0] * 4, [4.0] * 4]
    assert {finding["repaired"] for finding in results(recording)["findings"]} == {True}


def test_a_raw_write_before_the_copy_is_reported_when_the_device_has_answered(recording):
    def program():
        x = leaf(4)
        loss = x.square().sum()
        raw.alias(x).add_(1)
        x.data.add_(1)
        loss.backward()

    assert_harmless(recording, program)
    assert only_finding(recording)["unrepaired"] == ["unseen_write"]


def test_values_that_were_put_back_are_no_finding(recording):
    def program():
        x = leaf(4)
        loss = x.square().sum()
        x.data.neg_().neg_()
        loss.backward()

    assert_harmless(recording, program)
    assert results(recording)["findings"] == []


@pytest.mark.runs_on(*SIMULATORS)
def test_nothing_is_copied_under_capture(recording):
    def program():
        with control.capture(torch.Stream(DEVICE)), pytest.raises(RuntimeError, match="inplace"):
            leaf(4).exp().add_(1).sum().backward()

    assert_harmless(recording, program)
    assert only_finding(recording)["unrepaired"] == ["graph_capture"]
