"""Random graphs of Python Functions, which keep their input in many ways, judged by the true gradient."""

import random
from dataclasses import dataclass
from functools import partial

import pytest
import torch

import torch_vprof
from support.random_programs import Machine
from support.raw import alias
from support.tags import results

PROGRAMS = 120


@dataclass
class Box:
    tensor: torch.Tensor


# How a Function keeps a tensor, and how it gets it back. None stands for `save_for_backward`.
CONTAINERS = {
    "saved": None,
    "attribute": (lambda x: x, lambda kept: kept),
    "nested": (lambda x: {"all": [(1, x)]}, lambda kept: kept["all"][0][1]),
    "dataclass": (Box, lambda kept: kept.tensor),
    "closure": (lambda x: lambda: x, lambda kept: kept()),
    "partial": (lambda x: partial(torch.Tensor.detach, x), lambda kept: kept()),
}
# The factor by which backward multiplies its gradient.
USES = {
    "operator": lambda x: x.cos(),
    "numpy": lambda x: torch.from_numpy(x.detach().numpy() ** 2),
    "address": lambda x: alias(x).cos(),
    "list": lambda x: torch.tensor(x.tolist(), dtype=x.dtype),
    "row": lambda x: x[2].cos(),
    "columns": lambda x: x.t()[::2].sum(0),
    "shape": lambda x: torch.ones_like(x).type_as(x) * x.size(0),
}
# How backward fills the workspace that all layers share.
REFILLS = {
    "copy": lambda workspace, values: workspace.copy_(values),
    "out": lambda workspace, values: torch.mul(values, 1, out=workspace),
    "rows": lambda workspace, values: [workspace[row].copy_(values[row]) for row in range(4)],
    "columns": lambda workspace, values: [workspace[:, at::2].copy_(values[:, at::2]) for at in range(2)],
    "raw": lambda workspace, values: alias(workspace).copy_(values),
    "half": lambda workspace, values: workspace[:2].copy_(values[:2]),
}
WRITES = [
    "{a}.data.mul_(1.5)",
    "{a}.data[1] = fresh()",
    "{a}.data[:, 1::2].add_(1)",
    "{a}.data[2, 2].sub_(2)",
]


class Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, kept, container, use):
        ctx.container, ctx.use = container, use
        if container:
            ctx.kept = container[0](kept)
        else:
            ctx.save_for_backward(kept)
        return x.sin() + 2

    @staticmethod
    def backward(ctx, gradient):
        kept = ctx.container[1](ctx.kept) if ctx.container else ctx.saved_tensors[0]
        return gradient * ctx.use(kept), None, None, None


class FunctionMachine(Machine):
    """Its corrected version gives each layer a copy of its own."""

    def __init__(self, seed, corrected):
        super().__init__(seed)
        self.own = torch.clone if corrected else lambda tensor: tensor
        self.workspaces = {name: torch.zeros(4, 4, dtype=torch.float64) for name in REFILLS}
        self.scope |= {"keep": self.keep, "borrow": self.borrow}

    def keep(self, x, container, use):
        return Layer.apply(x, self.own(x.detach()), CONTAINERS[container], USES[use])

    def borrow(self, x, container, refill):
        values = x.detach().clone()
        self.workspaces[refill].data.copy_(values)

        def use(workspace):
            REFILLS[refill](workspace.data, values)
            return workspace.cos()

        return Layer.apply(x, self.own(self.workspaces[refill]), CONTAINERS[container], use)


def make_program(seed):
    pick = random.Random(seed)
    names, lines, refill = ["x", "y"], [], pick.choice(list(REFILLS))
    for _ in range(pick.randint(2, 5)):
        call, how = pick.choice([("keep", pick.choice(list(USES))), ("borrow", refill)])
        lines.append(
            f"v{len(names)} = {call}({pick.choice(names)}, {pick.choice(list(CONTAINERS))!r}, {how!r})"
        )
        names.append(f"v{len(names)}")
        if pick.random() < 0.6:
            lines.append(pick.choice(WRITES).format(a=pick.choice(names)))
    return [*lines, f"backward([{', '.join(names[2:])}], None)"]


@pytest.mark.parametrize("batch", range(2))
def test_there_is_a_finding_exactly_where_the_gradient_is_wrong(batch, tmp_path):
    wrong = 0
    for seed in range(batch * PROGRAMS, (batch + 1) * PROGRAMS):
        lines, machine, reference = (
            make_program(seed),
            FunctionMachine(seed, False),
            FunctionMachine(seed, True),
        )
        reference.run(lines, "<reference>")
        with torch_vprof.record(tmp_path / f"{seed}.bin") as recording:
            machine.run(lines, "<program>")
        is_wrong = not all(map(torch.equal, machine.gradients(), reference.gradients()))
        assert bool(results(recording)["findings"]) == is_wrong, (seed, lines)
        wrong += is_wrong
    assert PROGRAMS / 8 < wrong < PROGRAMS * 7 / 8
