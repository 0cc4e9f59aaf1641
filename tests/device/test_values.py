"""A device's answer comes late. The finding must still be the one that the CPU gives."""

import gc

import pytest
import torch
from torch import nn

import torch_vprof
from device.helpers import assert_harmless, catch_up, leaf
from device.targets import COPY_BUDGET, DEVICE, ON_ACCELERATOR, SIMULATORS
from simulator import control
from support.tags import counters, only_finding, pairs, results


def names(recording):
    return [[tensor["name"] for tensor in finding["tensors"]] for finding in results(recording)["findings"]]


class Keep(torch.autograd.Function):
    """Saves a tensor of any dtype, and reads it in backward."""

    @staticmethod
    def forward(ctx, x, saved):
        ctx.save_for_backward(saved)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.saved_tensors[0].data_ptr()  # as a raw kernel reads it
        return gradient, None


@pytest.mark.parametrize(
    ("dtype", "before", "after", "largest"),
    [
        (torch.float32, 1, 3.5, 2.5),
        (torch.bfloat16, 1, 3.5, 2.5),
        (torch.float16, -60000, 60000, 120000),
        (torch.complex64, 1, 4 + 4j, 5),
        (torch.int64, 1 << 40, (1 << 40) + 1, 1),
        (torch.uint8, 200, 1, 199),
        (torch.bool, False, True, 1),
    ],
    ids=str,
)
def test_a_silent_write_is_measured(dtype, before, after, largest, recording):
    def program():
        saved = torch.full((8,), before, dtype=dtype, device=DEVICE)
        loss = Keep.apply(leaf(1), saved).sum()  # [keep]
        saved.data[:3].fill_(after)  # [fill]
        loss.backward()

    assert_harmless(recording, program)
    assert pairs(recording) == {("silent", "keep", "fill")}
    values = only_finding(recording)["values"]
    assert (values["changed"], values["elements"], values["largest"]) == (3, 8, pytest.approx(largest))


@pytest.mark.runs_on("sim_rocm", *SIMULATORS)
def test_a_harmless_write_is_checked_and_a_harmful_one_found(recording):
    def program():
        same, changed = leaf(4).exp(), leaf(4).tanh()  # [saves]
        same.data.add_(0)
        changed.data.add_(1)  # [add]
        (same + changed).sum().backward()

    assert_harmless(recording, program)
    assert (pairs(recording), counters(recording)["unchecked"]) == ({("silent", "saves", "add")}, 0)


def test_a_write_after_the_read_changes_nothing(recording):
    def program():
        y = leaf(4).exp()  # [exp]
        y.data[0].add_(1)  # [add]
        y.sum().backward(retain_graph=True)
        y.data.zero_()

    assert_harmless(recording, program)
    assert pairs(recording) == {("silent", "exp", "add")}
    assert only_finding(recording)["values"]["changed"] == 1


def test_the_harmful_write_after_many_harmless_ones_is_blamed(recording):
    def program():
        y = leaf(4).exp()  # [exp]
        for _ in range(40):
            y.data.clamp_(-100, 100)
        y.data.mul_(2)  # [harmful]
        y.sum().backward()

    assert_harmless(recording, program)
    assert pairs(recording) == {("silent", "exp", "harmful")}


def test_the_harmful_write_after_many_undone_ones_is_blamed(recording):
    def program():
        y = leaf(4).exp()  # [exp]
        for _ in range(20):
            y.data.mul_(2)
            y.data.div_(2)
        y.data.add_(1)  # [harmful]
        y.sum().backward()

    assert_harmless(recording, program)
    assert pairs(recording) == {("silent", "exp", "harmful")}


def test_a_buffer_is_named_although_its_model_dies_before_the_answer(recording):
    with recording:
        model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)).to(DEVICE)
        model[1].register_buffer("scale", torch.ones(3, device=DEVICE))
        loss = model(leaf(2, 3)).sum()
        model[1].scale = torch.ones(3, device=DEVICE)
        loss = loss + (leaf(3) * model[1].scale).sum()
        model[1].scale.data.add_(1)
        loss.backward()
        del model, loss
        gc.collect()
    assert (names(recording), only_finding(recording)["cause"]) == ([["1.scale"]], "buffer_update")


def test_a_buffer_that_is_replaced_at_every_step_is_always_named(recording):
    model = nn.Linear(3, 3).to(DEVICE)
    model.register_buffer("scale", torch.ones(3, device=DEVICE))
    with recording:
        for _ in range(4):
            model.scale = torch.ones(3, device=DEVICE)
            loss = (model(leaf(2, 3)) * model.scale).sum()
            model.scale.data.add_(1)
            catch_up()
            loss.backward()
    assert (names(recording), only_finding(recording)["count"]) == ([["scale"]], 4)


# On a real GPU, whether the answer is late would be a race.
@pytest.mark.runs_on("cpu", *SIMULATORS)
def test_every_step_is_checked_where_one_copy_fits_the_budget(recording):
    x = torch.ones(COPY_BUDGET * 6 // 10 // 4, device=DEVICE)
    with recording:
        for _ in range(4):
            loss = Keep.apply(leaf(1), x).sum()
            x.data[:1].add_(1)
            catch_up()
            loss.backward()
    assert (counters(recording)["unchecked"], only_finding(recording)["count"]) == (0, 4)


@pytest.mark.runs_on(*SIMULATORS)
def test_an_error_of_the_device_costs_one_comparison_at_most(recording):
    with recording:
        for _ in range(3):
            y = leaf(4).exp()
            y.data.add_(1)
            y.sum().backward()
        with control.one_failing_event_query():
            catch_up()
            leaf(4).exp().sum().backward()
    found = sum(finding["count"] for finding in results(recording)["findings"])
    assert (found, counters(recording)["unchecked"]) in [(3, 0), (2, 1)]


class Offload(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.to("cpu", non_blocking=True))
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient * ctx.saved_tensors[0].to(gradient.device, non_blocking=True)


@pytest.mark.runs_on("cpu", *SIMULATORS)
def test_deep_mode_does_not_accuse_offloading(tmp_path):
    with torch_vprof.record(tmp_path / "trace.bin", deep=True) as recording:
        x = leaf(4)
        loss = Offload.apply(x).sum()
        catch_up()
        loss.backward()
    assert torch.equal(x.grad, 2 * x)
    assert results(recording)["findings"] == []


@pytest.mark.runs_on("cpu", *SIMULATORS)
def test_a_download_into_a_saved_buffer_is_blamed(recording):
    with recording:
        buffer = torch.ones(4, pin_memory=ON_ACCELERATOR)
        loss = (leaf(4, device="cpu") * buffer).sum()  # [product]
        buffer.data.copy_(torch.zeros(4, device=DEVICE), non_blocking=True)  # [download]
        catch_up()
        loss.backward()
    assert pairs(recording) == {("silent", "product", "download")}
