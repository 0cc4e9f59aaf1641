"""What a finding says of the values: how much they changed, and whether a write reached them at all."""

import pytest
import torch
from torch import nn

import torch_vprof
from support.tags import counters, only_finding, pairs


def times(saved):
    """A loss whose graph has saved this tensor, and nothing else."""
    return (torch.ones((), requires_grad=True) * saved).sum()


def test_the_worst_occurrence_is_shown(recording):
    with recording:
        for shift in (1e-7, 3.0, 0.5):
            saved = torch.full((4,), 0.5)
            loss = times(saved)
            saved.data.add_(shift)
            loss.backward()
    finding = only_finding(recording)
    assert (finding["count"], finding["values"]["largest"], finding["values"]["relative"]) == (3, 3, 6)


def test_the_worst_is_shown_whichever_module_had_it(recording):
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(3)))
    with recording:
        loss = model(torch.ones(2, requires_grad=True)).sum()
        for layer, factor in zip(model, (1.5, 9, 2), strict=True):
            layer.weight.data.mul_(factor)
        loss.backward()
    assert only_finding(recording)["values"]["relative"] == pytest.approx(8)


@pytest.mark.parametrize(
    ("dtype", "change", "is_rounding"),
    [
        (torch.float32, lambda t: t.add_(3).sub_(3), True),
        (torch.float64, lambda t: t.mul_(1 + 1e-7), False),
        (torch.bfloat16, lambda t: t.mul_(1.05), False),
        (torch.float32, lambda t: t[:1].add_(1e-5), False),  # too little to show in the norm
    ],
)
def test_a_change_is_called_rounding_only_if_every_element_is(dtype, change, is_rounding, recording):
    with recording:
        saved = torch.rand(1000).add(1).to(dtype)
        loss = (torch.ones_like(saved, requires_grad=True) * saved).sum()
        change(saved.data)
        loss.backward()
    assert ("no more than rounding" in " ".join(str(recording.report()).split())) == is_rounding


def test_the_relative_size_counts_the_rows_that_were_not_copied(recording):
    with recording:
        saved = torch.ones(400, 400)
        loss = times(saved.t())
        saved.data[7] = 3
        saved.data[300, :100] = -3
        loss.backward()
    values = only_finding(recording)["values"]
    assert values == pytest.approx(
        {"state": "changed", "changed": 500, "elements": 160_000, "largest": 4, "relative": 3200**0.5 / 400}
    )
    assert counters(recording)["copied_bytes"] < saved.nbytes / 10


ROWS = {
    "index_put_": lambda t, rows, value: t.index_put_((rows,), torch.tensor(value)),
    "boolean index": lambda t, rows, value: t.__setitem__(torch.isin(torch.arange(8), rows), value),
    "index_copy_": lambda t, rows, value: t.index_copy_(0, rows, torch.full((2, 3), value)),
    "index_fill_": lambda t, rows, value: t.index_fill_(0, rows, value),
    "index_add_": lambda t, rows, value: t.index_add_(0, rows.int(), torch.full((2, 3), value - 1)),
    "scatter_": lambda t, rows, value: t.scatter_(0, rows[:, None].expand(2, 3), value),
    "masked_fill_": lambda t, rows, value: t.masked_fill_(torch.isin(torch.arange(8), rows)[:, None], value),
    "put_": lambda t, rows, value: t.put_(3 * rows, torch.full((2,), value)),
}


@pytest.mark.parametrize("name", ROWS)
@pytest.mark.parametrize(
    ("rows", "value", "state"), [([4, 7], 5.0, "disjoint"), ([3, 7], 1.0, "equal"), ([3, 7], 5.0, "changed")]
)
def test_a_write_by_index_or_mask_is_judged_by_what_it_selects(name, rows, value, state, recording):
    with pytest.raises(RuntimeError, match="inplace"), recording:
        queue = torch.ones(8, 3)
        loss = times(queue[1:4])
        ROWS[name](queue, torch.tensor(rows), value)
        loss.backward()
    assert only_finding(recording)["values"]["state"] == state


@pytest.mark.parametrize(
    "make", [torch.clone, torch.ones_like, lambda t: t.t().contiguous(), torch.Tensor.double]
)
def test_a_bump_is_not_credited_to_the_write_that_filled_a_new_tensor(make, recording):
    with pytest.raises(RuntimeError), recording:
        saved = make(torch.ones(2, 2))
        loss = torch.ones((), requires_grad=True).mul(saved)
        torch.autograd.graph.increment_version(saved)
        loss.sum().backward()
    finding = only_finding(recording)
    assert (finding["write"]["op"], finding["values"]["state"]) == (None, "unknown")


@pytest.mark.parametrize("view", [torch.conj, lambda t: t.conj().imag], ids=["conjugate", "negative"])
@pytest.mark.parametrize("same_values", [True, False])
def test_views_that_flip_a_sign_are_compared_by_value(view, same_values, recording):
    with recording:
        saved = view(torch.full((4,), 1 + 2j))
        loss = times(saved).real
        saved.data = saved.clone() if same_values else saved.clone().neg()
        loss.backward()
    assert len(pairs(recording)) == (not same_values)


def test_saves_that_share_a_copy_part_ways_when_one_is_moved(unaudited):
    with unaudited:
        first = torch.ones(3)
        second = first.view(3)
        losses = [times(first), times(second)]
        first.data.mul_(1)
        first.data = torch.full((3,), 2.0)
        losses[1].backward()
        assert (pairs(unaudited), counters(unaudited)["unchecked"]) == (set(), 0)
        losses[0].backward()
    assert (pairs(unaudited), counters(unaudited)["unchecked"]) == (set(), 1)


def test_a_second_pass_through_an_rnn_may_find_its_workspace_used(tmp_path):
    with torch_vprof.record(tmp_path / "trace.bin", deep=True) as recording:
        loss = nn.LSTM(4, 4)(torch.ones(3, 2, 4))[0].sum()
        loss.backward(retain_graph=True)
        loss.backward()
    assert pairs(recording) == set()
