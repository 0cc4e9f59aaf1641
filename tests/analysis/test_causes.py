"""Who wrote, for the writers that tests/oracles/cases does not show."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from support.inprocess import gate, record_finding, source
from torch_vprof.reports.prose.kinds import advise


class SignDescent(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self, closure=None):
        if closure:
            closure()
        for parameter in self.param_groups[0]["params"]:
            self.move(parameter)

    @torch.no_grad()
    def move(self, parameter):
        parameter.sub_(parameter.grad.sign())


class DoubleInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        x.mul_(2)
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


@torch.library.custom_op("vprof_tests::halve_", mutates_args={"x"})
def halve_(x: torch.Tensor) -> None:
    x.mul_(0.5)


def scale(x, inplace=False):
    return x.mul_(2) if inplace else x * 2


def assign(x):
    x[0] = 1


def add_to_row(x):
    x[0] += 1


def add_to_row_of_data(x, row=0):
    x.data[row] += 1


def add_to_rows(x):
    x[torch.tensor([0, 2])] += 1


def add_to_item(container, key):
    for _ in range(2):
        container[key] += 1


def add_to_item_and_assign(x, key=0):
    items = [x]
    items[key] += 1
    x[key] = 1


def add_to_row_of_item(x, key=0):
    items = [x]
    items[key][key] += 1


def add_row_elsewhere(x):
    other = torch.zeros(4, 3)
    other[:] = x.add_(1)


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda x: x.relu_(), "inplace_operator"),
        (lambda x: x.t_(), "inplace_operator"),
        (lambda x: torch.neg(torch.ones(4, 3), out=x.detach()), "inplace_operator"),
        (add_row_elsewhere, "inplace_operator"),
        (assign, "index_assignment"),
        (add_to_row, "index_assignment"),
        (add_to_row_of_data, "index_assignment"),
        (add_to_rows, "index_assignment"),
        (add_to_row_of_item, "index_assignment"),
        (lambda x: add_to_item(x, (0, 1)), "index_assignment"),
        (lambda x: add_to_item(x, ...), "index_assignment"),
        (lambda x: add_to_item([x], 0), "inplace_operator"),
        (lambda x: add_to_item({(0, 1): x}, (0, 1)), "inplace_operator"),
        (lambda x: add_to_item({"h": x.data}, "h"), "inplace_operator"),
        (add_to_item_and_assign, "inplace_operator"),
        (lambda x: F.leaky_relu(x, inplace=True), "inplace_activation"),
        (nn.Hardtanh(inplace=True), "inplace_activation"),
        (lambda x: scale(x, inplace=True), "inplace_activation"),
        (DoubleInPlace.apply, "custom_function"),
        (lambda x: halve_(x.detach()), "custom_function"),
        (torch.autograd.graph.increment_version, "custom_function"),
    ],
)
def test_write_to_an_activation(tmp_path, write, cause):
    def program():
        x = gate()
        loss = x.sum()
        write(x)
        loss.backward()

    assert record_finding(tmp_path, program).cause == cause


@pytest.mark.parametrize(("listed", "cause"), [(False, "index_assignment"), (True, "inplace_operator")])
def test_an_item_updated_in_a_checkpoint(tmp_path, listed, cause):
    def block(x):
        hidden = x.exp()
        add_to_item([hidden] if listed else hidden, 0)
        return hidden.sin()  # a later save, so that the recomputation runs past the write

    finding = record_finding(
        tmp_path, lambda: checkpoint(block, gate(), use_reentrant=False).sum().backward()
    )
    assert (finding.kind, finding.cause) == ("silent", cause)


def scaled_step(model):
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(torch.ones(()))
    scaler.step(torch.optim.SGD(model.parameters(), lr=100))


def scheduled_step(model):
    optimizer = torch.optim.Adam(model.parameters())
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    optimizer.step(lambda: None)


@pytest.mark.parametrize(
    ("update", "cause"),
    [
        (lambda model: SignDescent(model.parameters()).step(), "optimizer_step"),
        (lambda model: SignDescent(model.parameters()).step(lambda: None), "optimizer_step"),
        (scaled_step, "optimizer_step"),
        (scheduled_step, "optimizer_step"),
        (lambda model: model.load_state_dict(nn.Linear(3, 2).state_dict()), "parameter_update"),
        (lambda model: model.reset_parameters(), "parameter_update"),
    ],
)
def test_write_to_a_parameter(tmp_path, update, cause):
    def program():
        model = nn.Linear(3, 2)
        loss = model(gate()).sum()
        loss.backward(retain_graph=True)
        update(model)
        loss.backward()

    finding = record_finding(tmp_path, program)
    assert (finding.cause, finding.onset.tensor) == (cause, "weight")


@pytest.mark.parametrize("optimizer", [torch.optim.LBFGS, torch.optim.SGD, SignDescent])
def test_a_closure_is_not_the_optimizer(tmp_path, optimizer):
    model = nn.Linear(3, 2)

    def evaluate():
        hidden = model(torch.ones(3)).tanh()
        hidden += 1
        hidden.sum().backward()

    finding = record_finding(tmp_path, lambda: optimizer(model.parameters()).step(evaluate))
    assert (finding.cause, source(finding.write)) == ("inplace_operator", "hidden += 1")


def test_buffer(tmp_path):
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("scale", torch.ones(3))

        def forward(self, x):
            out = x * self.scale
            self.scale[0] = 2
            return out

    finding = record_finding(tmp_path, lambda: Scaled()(gate()).sum().backward())
    assert finding.cause == "buffer_update"
    assert "a `.clone()` of `self.scale`" in advise(finding)


def test_a_write_before_recording_is_unknown(tmp_path):
    x = gate()
    x.add_(1)
    finding = record_finding(tmp_path, x.sum().backward)
    assert (finding.cause, finding.write.stack, finding.write.frame) == ("unknown", (), None)
    assert "not seen" in advise(finding)
