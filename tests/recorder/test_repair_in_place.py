"""Repair where Python reads: the old values go into the tensor itself, and the new ones come back."""

import contextlib
import threading
from functools import partial

import numpy
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_vprof
from support import raw
from support.tags import counters, only_finding, results

REFUSED = "modified by an inplace operation"
WRITES = {
    "conflict": lambda tensor: tensor.detach().mul_(0.5),
    "silent": lambda tensor: tensor.data.mul_(0.5),
    "assigned": lambda tensor: setattr(tensor, "data", tensor.data * 0.5),
}


@pytest.fixture
def recording(tmp_path):
    return torch_vprof.record(tmp_path / "trace.bin", repair=True)


def product(backward):
    """`x * weight`, whose gradient for x is what `backward(ctx, gradient)` returns."""

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(weight)
            return x * weight.as_subclass(torch.Tensor)

        @staticmethod
        def backward(ctx, gradient):
            return backward(ctx, gradient), None

    return Product.apply


def ones():
    return torch.ones(3, requires_grad=True)


def values():
    return torch.tensor([2.0, 4.0, 6.0])


class Marked(torch.Tensor):
    pass


def ways_to_reach(weight):
    address, array = weight.data_ptr(), weight.detach().numpy()

    def fetched(ctx):
        return ctx.saved_tensors[0]

    return {
        "class": lambda ctx, g: g * fetched(ctx).as_subclass(torch.Tensor) * (type(fetched(ctx)) is Marked),
        "identity": lambda ctx, g: g * {id(weight): weight}[id(fetched(ctx))].as_subclass(torch.Tensor),
        "address": lambda ctx, g: g * torch.tensor(array) * (fetched(ctx).data_ptr() == address),
        "before the fetch": lambda ctx, g: g * weight.as_subclass(torch.Tensor) * len(fetched(ctx)) / 3,
        "alias as result": lambda ctx, g: fetched(ctx).as_subclass(torch.Tensor)[:],
    }


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("way", ways_to_reach(values()))
def test_however_a_backward_reaches_its_save(way, write, recording):
    if (way, write) == ("address", "assigned"):
        pytest.skip("the address has changed with the assignment")
    x, weight = ones(), values().as_subclass(Marked)
    with recording:
        loss = product(ways_to_reach(weight)[way])(x, weight).sum()
        WRITES[write](weight)
        version = weight._version
        loss.backward()
    assert x.grad.tolist() == [2, 4, 6] and (weight.tolist(), weight._version) == ([1, 2, 3], version)
    finding = only_finding(recording)
    assert finding["repaired"] and finding["values"]["changed"] == 3 and finding["count"] == 1


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("keeps_graph", [False, True])
def test_the_new_values_come_back_when_backward_raises(write, keeps_graph, recording):
    weight = values()
    with recording, pytest.raises(ZeroDivisionError):
        loss = product(lambda ctx, gradient: ctx.saved_tensors[0] * (1 / 0))(ones(), weight).sum()
        WRITES[write](weight)
        loss.backward(retain_graph=keeps_graph)
    assert weight.tolist() == [1, 2, 3]


@pytest.mark.parametrize("scratch", [torch.Tensor.mul_, lambda tensor, other: raw.alias(tensor).mul_(other)])
def test_a_backward_may_use_up_an_activation(scratch, recording):
    def backward(ctx, gradient):
        scratch(ctx.saved_tensors[0], gradient * 2)
        return ctx.saved_tensors[0]

    x = ones()
    with recording:
        hidden = ones() * values()
        loss = product(backward)(x, hidden).sum()
        hidden.add_(1)
        loss.backward()
    assert x.grad.tolist() == [4, 8, 12] and (hidden.tolist(), hidden._version) == ([3, 5, 7], 1)
    assert only_finding(recording)["repaired"]


@pytest.mark.parametrize("write", ["conflict", "silent"])
def test_a_backward_that_updates_a_weight_keeps_that_and_is_not_repaired(write, recording):
    def backward(ctx, gradient):
        result = gradient * ctx.saved_tensors[0]
        weight.data.add_(10)
        return result

    weight = values()
    with (
        recording,
        pytest.raises(RuntimeError, match=REFUSED) if write == "conflict" else contextlib.nullcontext(),
    ):
        loss = product(backward)(ones(), weight).sum()
        WRITES[write](weight)
        loss.backward()
    finding = only_finding(recording)
    assert weight.tolist() == [11, 12, 13]
    assert (finding["repaired"], finding["unrepaired"], finding["raised"]) == (
        False,
        ["in_use"],
        write == "conflict",
    )


@pytest.mark.parametrize(
    "update",
    [
        lambda weight: raw.alias(weight).fill_(7),
        lambda weight: setattr(weight, "data", torch.full((3,), 7.0)),
    ],
    ids=["raw", "assigned"],
)
def test_a_backward_that_updates_a_weight_another_way_keeps_that_too(update, recording):
    weight = values()
    with recording:
        loss = product(lambda ctx, g: (g * ctx.saved_tensors[0], update(weight))[0])(ones(), weight).sum()
        weight.data.mul_(0.5)
        loss.backward()
    assert weight.tolist() == [7, 7, 7] and only_finding(recording)["unrepaired"] == ["in_use"]


def test_an_update_is_computed_from_old_values_only_once(recording):
    weight, seen = values(), []
    function = product(
        lambda ctx, g: (seen.append(ctx.saved_tensors[0][0].item()), weight.data.add_(0), g)[2]
    )
    with recording:
        for _ in range(3):
            loss = function(ones(), weight).sum()
            weight.data.add_(1)
            loss.backward()
    assert seen == [2, 4, 5] and not only_finding(recording)["repaired"]


def test_a_reversible_layer_is_left_as_it_is(recording):
    class Reversible(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(y := x.data.mul_(2))
            return y

        @staticmethod
        def backward(ctx, gradient):
            ctx.saved_tensors[0].data.div_(2)
            return gradient * 2

    x = values().requires_grad_()
    with recording:
        Reversible.apply(Reversible.apply(x)).sum().backward()
    assert x.tolist() == [2, 4, 6] and not results(recording)["findings"]


def test_the_programs_hooks_on_the_node_see_the_new_values(recording):
    x, weight, seen = ones(), values(), []
    with recording:
        result = product(lambda ctx, gradient: gradient * ctx.saved_tensors[0])(x, weight)
        for register in (result.register_hook, result.grad_fn.register_prehook, result.grad_fn.register_hook):
            register(lambda *gradients: seen.append(weight.tolist()))
        weight.mul_(0.5)
        result.sum().backward()
    assert x.grad.tolist() == [2, 4, 6] and seen == [[1, 2, 3]] * 3


def test_memory_that_another_tensor_has_lent_is_left_alone(recording):
    weight, other = values(), torch.ones(3)
    with recording:
        loss = product(lambda ctx, gradient: gradient * ctx.saved_tensors[0] * other)(ones(), weight).sum()
        weight.data = other.data
        loss.backward()
    assert only_finding(recording)["unrepaired"] == ["displaced"]


def test_a_save_that_is_used_and_never_fetched_is_a_finding(recording):
    x, weight = ones(), values()
    with recording:
        loss = product(lambda ctx, gradient: gradient * weight)(x, weight).sum()
        weight.data.mul_(0.5)
        loss.backward()
    assert x.grad.tolist() == [2, 4, 6] and only_finding(recording)["repaired"]


def test_a_save_that_is_never_fetched_is_no_finding(recording):
    weight = values()
    with recording:
        loss = product(lambda ctx, gradient: gradient)(ones(), weight).sum()
        weight.mul_(0.5)
        loss.backward()
    assert weight.tolist() == [1, 2, 3] and not results(recording)["findings"]


def on_a_thread(write, tensor):
    thread = threading.Thread(target=write, args=(tensor,))
    thread.start()
    thread.join()


@pytest.mark.parametrize(
    ("make", "write"),
    [
        (lambda: torch.from_numpy(numpy.ones(3, "float32")), WRITES["conflict"]),
        (values, partial(on_a_thread, WRITES["conflict"])),
    ],
    ids=["foreign memory", "another thread"],
)
def test_memory_that_others_may_use_is_left_alone(make, write, recording):
    weight = make()
    with recording, pytest.raises(RuntimeError, match=REFUSED):
        loss = product(lambda ctx, gradient: gradient * ctx.saved_tensors[0])(ones(), weight).sum()
        write(weight)
        loss.backward()
    assert only_finding(recording)["unrepaired"] == ["in_use"]


def test_memory_that_holds_the_gradient_is_left_alone(recording):
    x, buffer = ones(), values()
    with recording:
        result = product(lambda ctx, gradient: gradient * ctx.saved_tensors[0])(x, buffer)
        buffer.data.fill_(3)
        result.backward(buffer)
    assert x.grad.tolist() == [9, 9, 9] and only_finding(recording)["unrepaired"] == ["in_use"]


@pytest.mark.parametrize("write", ["conflict", "silent"])
def test_a_derivative_of_the_backward_gets_the_old_values_too(write, recording):
    def second_derivative(write):
        x, weight = ones(), values().requires_grad_()
        loss = product(lambda ctx, g: g * weight * ctx.saved_tensors[0])(x, weight).pow(2).sum()
        write(weight)
        (first,) = torch.autograd.grad(loss, x, create_graph=True)
        return torch.autograd.grad(first.sum(), (x, weight))

    expected = second_derivative(id)
    with recording:
        torch.testing.assert_close(second_derivative(WRITES[write]), expected)
    assert only_finding(recording)["repaired"]


class Adapted(nn.Module):
    """A frozen layer with a low-rank adapter."""

    def __init__(self):
        super().__init__()
        self.base, self.down, self.up = (
            nn.Linear(6, 6).requires_grad_(False),
            nn.Linear(6, 2),
            nn.Linear(2, 6),
        )

    def forward(self, x):
        return (self.base(x) + self.up(self.down(x))).tanh()


class OwnCheckpoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx, function, x):
        ctx.function = function
        ctx.save_for_backward(x)
        return function(x)

    @staticmethod
    def backward(ctx, gradient):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            ctx.function(x).backward(gradient)
        return None, x.grad


CHECKPOINTS = {
    "reentrant": partial(checkpoint, use_reentrant=True),
    "non-reentrant": partial(checkpoint, use_reentrant=False),
    "a library's": OwnCheckpoint.apply,
    "nested": lambda f, x: checkpoint(partial(checkpoint, f, use_reentrant=False), x, use_reentrant=False),
}
UPDATES = {
    "step": lambda model: torch.optim.AdamW(trained(model), lr=0.1).step(),
    "fused step": lambda model: torch.optim.AdamW(trained(model), lr=0.1, fused=True).step(),
    "bias alone": lambda model: model[0].down.bias.data.add_(1),
    "merged": lambda model: model[1].base.weight.data.addmm_(
        model[1].up.weight.data, model[1].down.weight.data
    ),
}


def trained(model):
    for parameter in (found := [each for each in model.parameters() if each.requires_grad]):
        parameter.grad = torch.ones_like(parameter)
    return found


def adapter_step(call, update, is_early, autocast=False):
    torch.manual_seed(0)
    model, x = nn.Sequential(Adapted(), Adapted()), torch.randn(5, 6, requires_grad=True)
    with torch.autocast("cpu", enabled=autocast):
        loss = call(model[1], call(model[0], x)).float().pow(2).sum()
    if is_early:
        update(model)
    inputs = [x, *trained(model)]
    loss.backward()
    gradients = [each.grad.clone() for each in inputs]
    if not is_early:
        update(model)
    return gradients, model.state_dict()


@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_weights_under_a_checkpoint(kind, update, recording):
    expected = adapter_step(CHECKPOINTS[kind], UPDATES[update], is_early=False)
    with recording:
        torch.testing.assert_close(adapter_step(CHECKPOINTS[kind], UPDATES[update], is_early=True), expected)
    findings = results(recording)["findings"]
    assert findings and all(each["repaired"] and each["kind"] == "silent" for each in findings)
    assert all(each["write"]["stack"] and each["tensors"][0]["name"] for each in findings)


@pytest.mark.parametrize("kind", ["reentrant", "non-reentrant"])
def test_weights_that_autocast_copies_under_a_checkpoint(kind, recording):
    expected = adapter_step(CHECKPOINTS[kind], UPDATES["step"], is_early=False, autocast=True)
    with recording:
        torch.testing.assert_close(adapter_step(CHECKPOINTS[kind], UPDATES["step"], True, True), expected)
    assert {each["repaired"] for each in results(recording)["findings"]} == {True}


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_a_healthy_step_under_a_checkpoint_copies_nothing(kind, recording):
    step = partial(adapter_step, CHECKPOINTS[kind], UPDATES["step"], is_early=False)
    plain = step()
    with recording:
        torch.testing.assert_close(step(), plain, rtol=0, atol=0)
    assert not results(recording)["findings"] and counters(recording)["copies"] == 0


@pytest.mark.parametrize("kind", ["reentrant", "non-reentrant"])
def test_an_input_that_a_checkpoint_also_reaches_through_a_closure(kind, recording):
    x, scale = ones(), values()
    with recording:
        loss = checkpoint(
            lambda x, s: (x * s * scale).sin(), x, scale, use_reentrant=kind == "reentrant"
        ).sum()
        scale.mul_(0.5)
        loss.backward()
    torch.testing.assert_close(x.grad, values() ** 2 * (values() ** 2).cos())
    assert {each["repaired"] for each in results(recording)["findings"]} == {True}


@pytest.mark.parametrize("kind", ["reentrant", "non-reentrant"])
def test_a_buffer_that_a_recomputation_only_adds_to_is_left_alone(kind, recording):
    class Counting(nn.Linear):
        def forward(self, x):
            self.total.copy_(self.total + x.detach().sum())
            return super().forward(x).tanh()

    def total():
        layer = Counting(3, 3)
        layer.register_buffer("total", torch.zeros(()))
        loss = CHECKPOINTS[kind](layer, ones()).sum()
        layer.total.fill_(100)
        loss.backward()
        return layer.total.item()

    with recording:
        assert total() == 103
    assert total() == 103 and not results(recording)["findings"]


@pytest.mark.parametrize(
    "other",
    [
        lambda layer: setattr(layer.bias, "data", layer.bias.data + 1),
        lambda layer: raw.alias(layer.weight).add_(1),
    ],
    ids=["assigned", "raw"],
)
@pytest.mark.parametrize("kind", ["reentrant", "non-reentrant"])
def test_a_repair_does_not_hide_what_else_a_recomputation_got_wrong(kind, other, recording):
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh())
    with recording:
        loss = CHECKPOINTS[kind](model, ones()).sum()
        other(model[0])
        model[0].weight.data.mul_(2)
        loss.backward()
    assert False in {each["repaired"] for each in results(recording)["findings"]}


def test_a_part_that_is_swapped_does_not_stand_for_the_whole(recording):
    weight = nn.Parameter(torch.eye(3) + 1)
    inner = product(lambda ctx, gradient: gradient * ctx.saved_tensors[0])

    def gradient(write):
        x = ones()
        loss = CHECKPOINTS["non-reentrant"](lambda x: inner((x @ weight).sin(), weight[0]), x).sum()
        write(weight.data)
        loss.backward(inputs=[x])
        return x.grad

    expected = gradient(id)
    with recording:
        torch.testing.assert_close(gradient(lambda data: data.mul_(2)), expected)


@pytest.mark.parametrize("size", [8, 100_000])
def test_a_raw_write_on_a_late_step_cannot_hide_behind_a_seen_one(size, recording, caplog):
    x, batch = torch.ones(size, requires_grad=True), torch.ones(size)
    with recording, pytest.raises(RuntimeError, match=REFUSED):
        for step in range(31):
            loss = (x * batch).sum()
            if step == 30:
                raw.alias(batch)[5] = 7
            batch.mul_(0.99)
            loss.backward()
    finding = only_finding(recording)
    assert (finding["repaired"], finding["unrepaired"]) == (False, ["unseen_write"])
    assert ["; not repaired" in entry.message for entry in caplog.records] == [False, True]
    assert "repair 1 of 1 finding not repaired" in " ".join(str(recording.report()).split())


def test_the_summary_counts_a_suppressed_finding_that_was_not_repaired(recording):
    with recording:
        result = ones().exp()
        raw.alias(result).add_(1)
        result.data.add_(1)  # vprof: ignore
        result.sum().backward()
    assert "not repaired (1 suppressed), so the gradient may be wrong" in " ".join(
        str(recording.report()).split()
    )
