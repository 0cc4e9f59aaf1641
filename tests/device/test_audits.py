"""Audits find by value what no hook sees, and leave healthy steps alone."""

import itertools
import time

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_vprof
from device.helpers import added_by_recording, assert_harmless, catch_up, leaf, on_stream
from device.targets import ACCELERATORS, DEVICE, SIMULATORS
from simulator import control
from support.inprocess import assert_unchanged, train
from support.raw import alias
from support.tags import blind_spots, counters, only_finding, pairs


def spoilt_step(*shape):
    result = leaf(*shape).exp()  # [exp]
    alias(result).mul_(2)  # [raw]
    result.sum().backward()
    catch_up()


@pytest.mark.parametrize("shape", [(3,), (700, 300)], ids=str)
def test_a_raw_writer_is_one_finding_with_its_line(shape, tmp_path):
    with torch_vprof.record(tmp_path / "trace.bin", audit=True) as recording:
        for _ in range(6):
            spoilt_step(*shape)
    assert pairs(recording) == {("silent", "exp", "raw")}
    finding = only_finding(recording)
    assert (finding["cause"], finding["first_step"]) == ("raw_write", 0)
    assert finding["values"]["relative"] == pytest.approx(1)


def test_a_raw_write_that_happens_once_has_no_writer(audited):
    with audited:
        spoilt_step(3)
    assert pairs(audited) == {("silent", "exp", None)}
    assert only_finding(audited)["cause"] == "unknown"


@pytest.mark.runs_on(*ACCELERATORS)
def test_a_device_is_audited_only_on_request_and_the_report_says_so(recording):
    with recording:
        spoilt_step(3)
    assert (pairs(recording), counters(recording)["audited_steps"]) == (set(), 0)
    assert "not_audited" in blind_spots(recording)


def test_audits_can_be_switched_off(unaudited):
    with unaudited:
        spoilt_step(3)
    assert (pairs(unaudited), counters(unaudited)["audited_steps"]) == (set(), 0)
    assert "not_audited" in blind_spots(unaudited)


@pytest.mark.runs_on("cpu")
def test_audits_thin_out_and_return_on_a_new_path(recording):
    with recording:
        for step in range(1000):
            if 900 <= step < 910:
                spoilt_step(3)
            else:
                leaf(3).exp().sum().backward()
    assert pairs(recording) == {("silent", "exp", "raw")}
    assert 10 <= counters(recording)["audited_steps"] <= 22


def network():
    layers = [nn.Conv2d(2, 4, 1), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Dropout(), nn.Conv2d(4, 1, 1)]
    return nn.Sequential(*layers).to(DEVICE)


CALLS = {
    "plain": lambda model, x: model(x),
    "checkpoint": lambda model, x: checkpoint(model, x, use_reentrant=False),
    "reentrant": lambda model, x: checkpoint(model, x, use_reentrant=True),
}


def training(call):
    return train(network(), lambda model: sum(call(model, leaf(4, 2, 3, 3)).sin().sum() for _ in range(2)), 3)


@pytest.mark.parametrize("call", CALLS)
def test_audited_training_is_unchanged(call, audited):
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        assert_unchanged(audited, lambda: training(CALLS[call]))
    assert counters(audited)["audited_steps"] == 3


@pytest.mark.runs_on(*SIMULATORS)
@pytest.mark.parametrize("call", CALLS)
def test_an_audit_does_not_wait_for_the_device(call, audited):
    added = added_by_recording(audited, lambda: training(CALLS[call]))
    assert added and control.hazards(added) == {}


class Stash(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        ctx.only_for_its_shape = x
        return x * scale

    @staticmethod
    def backward(ctx, gradient):
        return (gradient * ctx.scale).reshape(ctx.only_for_its_shape.shape), None


@pytest.mark.parametrize("copied", [False, True], ids=["faulty", "as advised"])
def test_a_tensor_on_ctx_is_a_save_if_backward_reads_its_values(copied, audited):
    def program():
        x, scale = leaf(3), torch.ones(3, device=DEVICE)
        hidden = x * 1
        result = Stash.apply(hidden, scale.clone() if copied else scale)  # [apply]
        hidden.detach().zero_()
        scale.mul_(3)  # [write]
        result.sum().backward()
        gradients.append(x.grad)

    gradients = []
    assert_harmless(audited, program)
    assert gradients[-1].tolist() == [1 if copied else 3] * 3
    assert pairs(audited) == (set() if copied else {("silent", "apply", "write")})


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.x, ctx.weight = x, weight
        return x * weight

    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient.to(ctx.x)
        return gradient * ctx.weight, gradient * ctx.x if ctx.needs_input_grad[1] else None


@pytest.mark.parametrize("frozen", [False, True])
def test_a_tensor_on_ctx_matters_only_for_a_gradient_that_is_needed(frozen, audited):
    with audited:
        hidden = leaf(3) * 1
        hidden += Product.apply(hidden, leaf(3).requires_grad_(not frozen))  # [residual]
        hidden.sum().backward()
    assert pairs(audited) == (set() if frozen else {("silent", "residual", "residual")})
    assert not blind_spots(audited)


class InDict(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.state = {"scale": scale}
        return x * scale

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.state["scale"], None


class ThroughHelper(Stash):
    @staticmethod
    def backward(ctx, gradient):
        return Stash.backward(ctx, gradient)


class UnderCondition(Stash):
    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.scale if gradient.ndim == 1 else gradient, None


@pytest.mark.parametrize("function", [InDict, ThroughHelper, UnderCondition])
@pytest.mark.parametrize("written", [False, True])
def test_a_tensor_on_ctx_is_judged_however_backward_reaches_it(function, written, audited):
    with audited:
        scale = torch.ones(3, device=DEVICE)
        loss = function.apply(leaf(3), scale).sum()  # [apply]
        if written:
            scale += 1  # [write]
        loss.backward()
    assert (pairs(audited), blind_spots(audited)) == (
        {("silent", "apply", "write")} if written else set(),
        {},
    )


@pytest.mark.runs_on("cpu", "cuda", "sim_third_party")  # as CUDA, the simulator cannot resize a storage
@pytest.mark.parametrize("factor", [1, 2])
def test_a_refill_is_a_finding_only_with_other_values(factor, audited):
    with audited:
        weight = nn.Parameter(torch.rand(8, device=DEVICE))
        shard, storage = weight.detach().clone(), weight.untyped_storage()
        loss = (leaf(8) * weight).sum()  # [use]
        size = storage.nbytes()
        storage.resize_(0)
        storage.resize_(size)
        weight.data.copy_(shard * factor)  # [refill]
        loss.backward()
    assert pairs(audited) == (set() if factor == 1 else {("silent", "use", "refill")})
    assert counters(audited)["copies"] == 0


@pytest.mark.runs_on(*ACCELERATORS)
def test_a_save_on_the_host_does_not_make_a_step_audited(recording):
    with recording:
        (leaf(3).exp() * torch.tensor(0.5)).sum().backward()
    assert counters(recording)["audited_steps"] == 0


@pytest.mark.runs_on(*SIMULATORS)
def test_a_sample_takes_few_kernels(audited):
    added = added_by_recording(audited, lambda: leaf(100).exp().sum().backward())
    assert added["kernels"] <= 4 and added["pinned_allocations"] == 1


@pytest.mark.runs_on("sim_cuda")
def test_the_next_audit_goes_on_where_the_budget_ended(audited):
    with audited:
        for _ in range(2):
            hidden = leaf(2)
            for layer in range(1620):
                hidden = hidden.tanh()
                if layer == 1610:
                    last = hidden
            alias(last).mul_(0.5)
            hidden.sum().backward()
            catch_up()
            time.sleep(0.3)  # refills the budget by sixty samples
    assert only_finding(audited)["kind"] == "silent" and "audit_budget" in blind_spots(audited)


@pytest.mark.runs_on(*SIMULATORS)
def test_a_seed_on_the_host_does_not_make_a_checkpoint_wait(audited):
    class Attention(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(torch.randint(1 << 30, (1,)) + next(calls))
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            assert len(ctx.saved_tensors) == 1
            return gradient * 2

    def program():
        checkpoint(lambda x: Attention.apply(x.exp().sin()), leaf(3), use_reentrant=False).sum().backward()

    calls = itertools.count()
    assert_harmless(audited, program)
    assert (pairs(audited), blind_spots(audited)) == (set(), {})


@pytest.mark.runs_on(*SIMULATORS)
def test_a_shared_gradient_is_sampled_on_its_stream_once_it_is_computed(audited):
    def program():
        x, weight = leaf(3), leaf(3)
        with on_stream(torch.Stream(DEVICE)):
            first = Stash.apply(x, torch.ones(3, device=DEVICE))
        ((first + x.sin()) * weight).sum().backward()

    assert_harmless(audited, program)
    assert pairs(audited) == set()


@pytest.mark.runs_on("sim_cuda", "cuda", "cpu")
def test_a_stale_cast_is_found_without_a_wait(recording):
    def program():
        weight = leaf(2, 2)
        with torch.autocast(DEVICE, torch.float16):
            weight @ weight
            with torch.no_grad():
                weight.mul_(2)  # [write]
            weight.mm(weight).sum().backward()  # [use]

    assert_harmless(recording, program)
    assert pairs(recording) == {("stale_cast", "use", "write")}


@pytest.mark.parametrize("is_reused", [False, True])
def test_what_an_unpack_hook_returns_is_compared_without_a_wait(is_reused, audited):
    def program():
        buffer = torch.empty(3, device=DEVICE)

        def pack(x):
            return (buffer if is_reused else torch.empty_like(x)).copy_(x.detach())  # [store]

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
            hidden = leaf(3).sin()  # [first]
            loss = hidden.cos().sum()
        loss.backward()

    assert_harmless(audited, program)
    assert pairs(audited) == ({("silent", "first", "store")} if is_reused else set())
