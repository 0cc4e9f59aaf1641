"""Random programs of operators, views, detaches, writes and partial backward passes."""

import itertools
import random
import re

import torch
from torch.utils.checkpoint import checkpoint

import torch_vprof
from support.checkpoints import OwnCheckpoint
from support.modes import DispatchMode, FunctionMode
from support.raw import alias
from support.tags import results

OPERATORS = [
    "{a} * {b}", "{a} + {b}", "{a} @ {b}", "{a}.sin()", "{a}.tanh()", "{a}.sigmoid()", "{a}.softmax(1)",
    "{a}.clone()", "{a}.t()", "{a}[:]", "{a}.detach()", "{a}.flip(0)", "Cube.apply({a})",
    "torch.cat([{a}[:2], {b}[2:] * {a}[2:]])", "torch.cat([{a}[:, ::2].sin(), {b}[:, 1::2]], 1)",
]  # fmt: skip
BUMPING = [
    "{a}.detach().mul_(1.5)", "{a}.detach()[1] = 0.25", "{a}.detach()[:, 1::2].add_(1)",
    "torch._foreach_add_([{a}.detach()], 1)", "torch.ones(4, 4, out={a}.detach())",
    "{a}.requires_grad and {a}.is_leaf or {a}.mul_({b}.clone())",
]  # fmt: skip
SILENT = [
    "{a}.data.mul_(1.5)", "{a}.data[1] = 0.25", "{a}.data[:, 1::2].add_(1)", "{a}.data[3, 3].sub_(2)",
    "{a}.data.add_(0)", "{a}.data.neg_()", "{a}.data.unsafe_chunk(2, 1)[0].add_(0.5)",
]  # fmt: skip
# Writes and operators for UnseenMachine.
RAW = ["alias({a}).mul_(1.5)", "alias({a})[1] = fresh()", "alias({a})[3, 3].sub_(2)", "alias({a}).add_(0)"]
SHARING = [
    "{a} + {b}", "{a} + scribble({b})", "hooked({a}) + {b}", "scribble({a}.t()) - {b}", "hooked({a})",
    "{a}.sin() + scribble({b})", "{a}.t().cos() + hooked({b}.t()).t()", "scribble({a}) + {b}.sin()",
]  # fmt: skip
CHECKPOINTS = [
    f"recomputed({kind!r}, {stateful}, {{a}})"
    for kind in ("non-reentrant", "reentrant", "own")
    for stateful in (True, True, False)
]
UNSEEN = {
    "raw writers": (RAW, OPERATORS),
    "shared gradients": (["pass"], SHARING * 2 + OPERATORS),
    "checkpoints": (["change_state()"], CHECKPOINTS + OPERATORS),
    "all": ([*RAW, "change_state()"], SHARING + CHECKPOINTS + OPERATORS),
}


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] ** 2 * gradient


def make_program(seed, writes, operators=OPERATORS):
    """Return its lines. Each is an operator, a write or a backward pass."""
    pick = random.Random(seed)
    names, lines = ["x", "y", "z"], []

    def backward():
        inputs = pick.choice(["None", "[x]", "[y]", "[x, y]"])
        return f"backward([{', '.join(pick.sample(names[-4:], 2))}], {inputs})"

    for _ in range(pick.randint(4, 14)):
        operands = {"a": pick.choice(names[-4:]), "b": pick.choice(names)}
        roll = pick.random()
        if roll < 0.65:
            names.append(f"v{len(names)}")
            lines.append(f"{names[-1]} = {pick.choice(operators).format(**operands)}")
        else:
            lines.append(pick.choice(writes).format(**operands) if roll < 0.92 else backward())
    return [*lines, backward()]


def make_unseen_program(seed, name):
    """Left to chance, few would end with a write and a backward pass that reaches much of the graph."""
    writes, operators = UNSEEN[name]
    lines = make_program(seed, writes, operators)
    made = ["x", *re.findall(r"^(v\d+) = ", "\n".join(lines), re.MULTILINE)]
    pick = random.Random(seed)
    return [
        *lines[:-1],
        pick.choice(writes).format(a=pick.choice(made)),
        f"backward([{', '.join(made[-4:])}], None)",
    ]


class Machine:
    def __init__(self, seed, device="cpu", dtype=torch.float64, size=4):
        generator = torch.Generator().manual_seed(seed)
        x, y, z = (
            torch.rand(size, size, generator=generator, dtype=dtype).to(device) + 0.5 for _ in range(3)
        )
        self.leaves = [x.requires_grad_(), y.requires_grad_()]
        self.scope = {"torch": torch, "Cube": Cube, "backward": self.backward, "x": x, "y": y, "z": z}
        self.scope |= {"DispatchMode": DispatchMode, "FunctionMode": FunctionMode, "pad": self.pad}
        self.scope |= {"weights": self.weights, "fresh": itertools.count(2.125).__next__}
        self.size = size
        self.line = 0

    def weights(self, root):
        return torch.linspace(1, 2, self.size**2, dtype=root.dtype, device=root.device).view_as(root)

    def pad(self, part):
        return torch.nn.functional.pad(part, (0, self.size - part.size(1), 0, self.size - part.size(0)))

    def backward(self, roots, inputs):
        if roots := [root for root in roots if root.requires_grad]:
            torch.autograd.backward(
                roots, [self.weights(roots[0])] * len(roots), retain_graph=True, inputs=inputs
            )

    def run(self, lines, name, after_each=lambda: None):
        for self.line, text in enumerate(lines, 1):
            exec(compile("\n" * (self.line - 1) + text, name, "exec"), self.scope)
            after_each()

    def gradients(self):
        return [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in self.leaves]


class Scribble(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.scale(gradient), None


class UnseenMachine(Machine):
    """Its corrected version writes to no gradient and uses no checkpoint."""

    def __init__(self, seed, corrected=False, **tensors):
        super().__init__(seed, **tensors)
        self.corrected, self.state = corrected, 1.0
        self.scope |= {"alias": alias, "scribble": lambda x: Scribble.apply(x, self.scale)}
        self.scope |= {name: getattr(self, name) for name in ("hooked", "recomputed", "change_state")}

    def scale(self, gradient):
        return gradient * 1.5 if self.corrected else gradient.mul_(1.5)

    def hooked(self, x):
        result = x.clone()
        if result.requires_grad:
            result.register_hook(self.scale)
        return result

    def change_state(self):
        self.state += 0.25

    def recomputed(self, kind, stateful, x):
        def function(x):
            return (x * (self.state if stateful else 1.0)).sin()

        if self.corrected or not x.requires_grad:
            return function(x)
        if kind == "own":
            return OwnCheckpoint.apply(function, x)
        return checkpoint(function, x, use_reentrant=kind == "reentrant")

    def backward(self, roots, inputs):
        # A reentrant checkpoint refuses `inputs`, and each root needs a gradient of its own to write to.
        if roots := [root for root in roots if root.requires_grad]:
            sum((root * self.weights(root)).sum() for root in roots).backward(retain_graph=True)


def record_unseen(machine, lines, path):
    """Return the kinds of finding and the blind spots. Programs share lines, so each needs its own trace."""
    with torch_vprof.record(path, audit=True) as recording:
        machine.run(lines, "<program>")
    report = results(recording)
    return {finding["kind"] for finding in report["findings"]}, report["blind_spots"]
