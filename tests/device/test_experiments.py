"""A replay or a watch decides whether a change mattered, and leaves training as it was."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from device.helpers import assert_harmless, catch_up, leaf
from device.targets import DEVICE
from support.raw import alias
from support.tags import blind_spots, counters, only_finding, pairs, results, tags_at


def test_the_effect_is_that_on_the_gradient_which_the_hooks_have_made(recording):
    calls, gradients = [], []

    def program():
        x = torch.tensor([1.0, 2.0], device=DEVICE, requires_grad=True)
        result = x.relu()
        result.register_hook(lambda gradient: calls.append(1) or gradient * (2 + x.detach()))
        result.grad_fn.register_hook(lambda *_: calls.append(2))
        result.data[:1].zero_()
        result.sum().backward()
        gradients.append(x.grad)

    assert_harmless(recording, program)
    assert only_finding(recording)["effect"] == pytest.approx(3 / 5)
    assert calls == [1, 2] * len(gradients) and gradients[-1].tolist() == [0, 4]
    assert str(recording.report()).split("\n\n")[0].count("gradient 60% wrong") == 1
    assert recording.report().offenders["effect"].tolist() == pytest.approx([0.6])


def test_an_unpack_hook_runs_once(recording):
    unpacked = []
    with recording, torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: unpacked.append(1) or x):
        first, second = leaf(3) * 1, leaf(3) * 1
        loss = (first * second).sum()
        first.data.mul_(2)
        second.data.mul_(2)
        loss.backward()
    assert len(unpacked) == 2
    # Each change doubles one of the two gradients.
    sizes = torch.stack([first.norm(), second.norm()]).detach()
    effects = [finding["effect"] for finding in results(recording)["findings"]]
    assert effects == pytest.approx(sorted((sizes / sizes.norm()).tolist(), reverse=True))


def test_of_two_changed_saves_only_the_one_that_matters_is_a_finding(recording):
    with recording:
        x, weight = leaf(1, 2, 4), leaf(2, 2, 1).detach()
        loss = F.conv1d(x, weight).sum()  # [conv]
        x.data.add_(1)
        weight.data.mul_(3)  # [weight]
        loss.backward()
    assert pairs(recording) == {("silent", "conv", "weight")}
    assert only_finding(recording)["effect"] == pytest.approx(2)


def test_the_node_of_a_write_to_a_view_is_replayed(recording):
    with recording:
        base, factor = leaf(2, 3) * 1, torch.ones(3, device=DEVICE)
        base[0].mul_(factor)
        factor.data.mul_(3)
        base.sum().backward()
    assert only_finding(recording)["effect"] == pytest.approx(2**0.5)


def test_silent_findings_go_by_their_effect(recording):
    with recording:
        for factor in (1.5, 9):
            small = leaf(3).exp()
            small.data.mul_(1.1)
            large = leaf(3).exp()
            large.data.mul_(factor)
            small.sum().backward()
            large.sum().backward()
    assert [finding["effect"] for finding in results(recording)["findings"]] == pytest.approx(
        [8, 0.1], rel=1e-4
    )


def test_a_harmless_pair_is_found_as_soon_as_it_does_harm(unaudited):
    with unaudited:
        for step in range(21):
            result = leaf(8).relu()
            result.data.mul_(2 if step < 20 else -1)
            result.sum().backward()
            catch_up()
    finding = only_finding(unaudited)
    assert (finding["first_step"], finding["effect"]) == (20, pytest.approx(1))
    assert counters(unaudited)["unchecked"] == 0


def test_a_harmless_raw_write_to_a_large_save_is_cleared_by_a_whole_copy(audited):
    with audited:
        for _ in range(5):
            result = leaf(70, 80).relu()  # [relu]
            alias(result).mul_(2)
            result.sum().backward()
            catch_up()
    assert pairs(audited) == set()
    assert [tags_at(spot, __file__) for spot in results(audited)["blind_spots"]] == [["relu"]]


def test_a_change_that_cannot_be_decided_names_both_lines(recording):
    class Scatter(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, buffer):
            ctx.save_for_backward(buffer)
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            buffer = ctx.saved_tensors[0].data
            return buffer.index_copy_(0, torch.arange(3, device=DEVICE), gradient).clone(), None

    with recording:
        buffer = torch.zeros(3, device=DEVICE)
        loss = Scatter.apply(leaf(3), buffer).sum()  # [apply]
        buffer.data.add_(5)  # [write]
        loss.backward()
    (spot,) = [spot for spot in results(recording)["blind_spots"] if spot["reason"] != "not_audited"]
    lines = tags_at(spot, __file__), tags_at({"stack": spot["write_stack"]}, __file__)
    assert (pairs(recording), spot["reason"], lines) == (set(), "undecided_change", (["apply"], ["write"]))


class Accumulate(torch.autograd.Function):
    """As in Megatron and Transformer Engine, the layers' backwards share a buffer on `ctx`."""

    @staticmethod
    def forward(ctx, x, total, raw):
        ctx.total, ctx.raw = total, raw
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        (alias(ctx.total) if ctx.raw else ctx.total).add_(gradient)
        return gradient, None, None


@pytest.mark.parametrize("raw", [False, True])
def test_a_buffer_that_backwards_share_is_no_finding_however_the_engine_is_called(raw, audited):
    with audited:
        for _ in range(5):
            total = torch.zeros(3, device=DEVICE)
            result = Accumulate.apply(Accumulate.apply(leaf(3), total, raw), total, raw)
            torch.autograd.Variable._execution_engine.run_backward(
                (result,),
                (torch.ones_like(result),),
                False,
                False,
                (),
                allow_unreachable=True,
                accumulate_grad=True,
            )
            catch_up()
    assert (pairs(audited), set(blind_spots(audited))) == (set(), {"context_tensor"} if raw else set())


def test_a_recomputation_that_differs_has_an_effect(audited):
    state = {"scale": 1.0}
    with audited:
        for _ in range(4):
            state["scale"] = 1.0
            result = checkpoint(
                lambda x: x.exp() * (x.detach() * state["scale"]), leaf(5), use_reentrant=False
            )
            state["scale"] = 3.0
            result.sum().backward()
            catch_up()
    finding = only_finding(audited)
    assert (finding["kind"], finding["effect"]) == ("recompute_mismatch", pytest.approx(2))


def test_each_of_two_changed_saves_has_its_own_effect(recording):
    with recording:
        first, second = torch.ones(2, 3, device=DEVICE, requires_grad=True).unbind()
        loss = (first * second).sum()
        first.data.mul_(1.5)
        second.data.mul_(3)
        loss.backward()
    effects = [finding["effect"] for finding in results(recording)["findings"]]
    assert effects == pytest.approx([2 / 2**0.5, 0.5 / 2**0.5])


def test_a_gradient_of_zeros_that_is_differentiated_clears_nothing(recording):
    def function(x):
        result = x.exp()
        result.data.mul_(2)
        return result

    with recording:
        torch.autograd.functional.jvp(function, leaf(3).detach(), torch.ones(3, device=DEVICE))
    assert only_finding(recording)["effect"] is None


def test_under_a_checkpoint_one_node_does_not_tell_the_effect(recording):
    with recording:
        x, weight = leaf(2, 2), leaf(2, 2)
        loss = checkpoint(lambda x: (x @ weight).exp(), x, use_reentrant=False).sum()
        weight.data.add_(1)
        loss.backward()
    assert {finding["effect"] for finding in results(recording)["findings"]} == {None}


def test_a_hook_that_an_unpack_hook_adds_does_not_stop_the_replay(recording):
    given = []

    def unpack(x):
        torch._C._current_autograd_node().register_hook(lambda _, gradients: given.append(gradients))
        return x

    with recording, torch.autograd.graph.saved_tensors_hooks(torch.detach, unpack):
        result = leaf(3).exp()
        result.data.mul_(2)
        result.sum().backward()
    assert only_finding(recording)["effect"] == pytest.approx(1) and given == [()]


def test_a_replay_that_would_outgrow_the_budget_is_not_made(recording):
    with recording:
        rows = torch.tensor([1, 2], device=DEVICE)
        loss = F.embedding(rows, torch.empty(1 << 20, 36, device=DEVICE, requires_grad=True)).sum()
        rows.data.add_(1)
        loss.backward()
    assert only_finding(recording)["effect"] is None


LATER = []
# What a backward does with a save of which the first half has changed, and what that comes to.
USES = {
    "kept for later": (LATER.append, "undecided_change"),
    "a view kept for later": (lambda x: LATER.append(x[:1]), "undecided_change"),
    "rows by index": (lambda x: x[torch.tensor([3], device=DEVICE)], "undecided_change"),
    "changed rows by index": (lambda x: x[:2][torch.tensor([1], device=DEVICE)], "silent"),
    "filled by address": (lambda x: (x.data_ptr(), alias(x).fill_(7), x + 1), "undecided_change"),
    "read, then put back by address": (lambda x: (x + 1, x.data_ptr(), alias(x).fill_(1)), "silent"),
}


@pytest.mark.parametrize(("use", "outcome"), USES.values(), ids=USES)
def test_a_watch_does_not_claim_more_than_it_saw(audited, use, outcome):
    class Uses(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, state):
            ctx.save_for_backward(state)
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            use(*ctx.saved_tensors)
            return gradient * 2, None

    with audited:
        state = torch.ones(4, device=DEVICE)
        loss = Uses.apply(leaf(2), state).sum()
        state.data[:2] = 5
        loss.backward()
    LATER.clear()
    assert [each["kind"] for each in results(audited)["findings"]] + [*blind_spots(audited)] == [outcome]


def test_an_accumulator_on_ctx_is_no_finding(audited):
    total = torch.ones(2, device=DEVICE)

    class Adds(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.main_grad, ctx.sizes = total, list(range(100_000))
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            ctx.main_grad.add_(gradient)
            return gradient * 2

    with audited:
        loss = Adds.apply(leaf(2)).sum()
        total.zero_()
        loss.backward()
    assert (results(audited)["findings"], blind_spots(audited)) == ([], {})
