"""A mode or a tensor subclass changes nothing in a finding, unless its handler is the one that writes."""

from contextlib import nullcontext
from functools import wraps

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from support.inprocess import gate, record_finding, record_job, source
from torch_vprof.reports.prose.kinds import advise, headline


class Dispatch(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


def logged(function):
    @wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


class Function(TorchFunctionMode):
    @logged
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = self.run(func, args, kwargs or {})
        return result

    def run(self, func, args, kwargs):
        return func(*args, **kwargs)


class Both:
    def __enter__(self):
        self.modes = [Function(), torch.device("cpu"), Dispatch(), Dispatch()]
        for mode in self.modes:
            mode.__enter__()

    def __exit__(self, *error):
        for mode in reversed(self.modes):
            mode.__exit__(*error)


class Subclass(torch.Tensor):
    """It carries out three operators by lines of its own."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is torch.Tensor.sigmoid or func is torch.Tensor.mul_:
            with torch._C.DisableTorchFunctionSubclass():
                result = args[0].sigmoid() if func is torch.Tensor.sigmoid else args[0].mul_(args[1])
                return result.as_subclass(cls)
        if func is torch.Tensor.add_ and not kwargs:
            with torch._C.DisableTorchFunctionSubclass():
                return torch.ops.aten.add_.Tensor(args[0], args[1])
        return super().__torch_function__(func, types, args, kwargs)


class DoubleInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        x.mul_(2)
        ctx.mark_dirty(x)
        return x


@torch.library.custom_op("vprof_tests::third_", mutates_args={"x"})
def third_(x: torch.Tensor) -> None:
    x.div_(3)


def spoiled_by(write):
    def program(x):
        hidden = x.sigmoid()
        loss = hidden.sum()
        write(hidden)
        loss.backward()

    return program


def add_to_row(x):
    x[0] += 1


def add_to_item(x, key=0):
    items = [x]
    items[key] **= 2


def layers(x):
    nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.ReLU(inplace=True))(x).sum().backward()


def early_step(x, fused=False):
    model = nn.Linear(3, 2)
    loss = model(x).sum()
    loss.backward(retain_graph=True)
    torch.optim.SGD(model.parameters(), lr=1, fused=fused).step()
    loss.backward()


def twice(x):
    loss = x.exp().sum()
    loss.backward()
    loss.backward()


def checkpointed(x):
    checkpoint(lambda x: x.exp().add_(1), x, use_reentrant=True).sum().backward()


def row_in_a_checkpoint(x):
    def block(x):
        hidden = x.exp()
        add_to_row(hidden)
        return hidden.sin()  # a later save, so that the recomputation runs past the write

    checkpoint(block, x, use_reentrant=False).sum().backward()


PROGRAMS = {
    "row in a checkpoint": row_in_a_checkpoint,
    "method": spoiled_by(lambda x: x.mul_(2)),
    "data": spoiled_by(lambda x: x.data.add_(2)),
    "row": spoiled_by(add_to_row),
    "item": spoiled_by(add_to_item),
    "functional": spoiled_by(lambda x: F.hardswish(x, inplace=True)),
    "function": spoiled_by(DoubleInPlace.apply),
    "operator": spoiled_by(lambda x: third_(x.detach())),
    "layers": layers,
    "step": early_step,
    "fused step": lambda x: early_step(x, fused=True),
    "twice": twice,
    "checkpoint": checkpointed,
}
HANDLERS = {
    "dispatch": Dispatch,
    "function": Function,
    "nested": Both,
    "flops": lambda: FlopCounterMode(display=False),
    "device": lambda: torch.device("cpu"),
    "subclass": nullcontext,
}


@pytest.mark.parametrize("handler", HANDLERS)
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_finding_is_the_same_under_a_handler(tmp_path, name, handler):
    def reported(mode, kind):
        def program():
            x = torch.randn(4, 3).as_subclass(kind).requires_grad_()
            with mode():
                PROGRAMS[name](x)

        return [
            (headline(finding), finding.cause, advise(finding), *map(own_lines, locations(finding)))
            for finding in record_job(tmp_path, program).findings
        ]

    plain, handled = (
        reported(*how)
        for how in [
            (nullcontext, torch.Tensor),
            (HANDLERS[handler], Subclass if handler == "subclass" else torch.Tensor),
        ]
    )
    assert plain and handled == plain


def locations(finding):
    return finding.saved, finding.write, finding.example.read


def own_lines(location):
    return [frame.line for frame in location.stack if frame.file == __file__]


def test_a_handlers_own_write_is_named(tmp_path):
    class Clamping(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            return result.clamp_(max=0.5) if func is torch.Tensor.sigmoid else result

    class Decaying(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.sum.default:
                args[0].mul_(0.5)
            return func(*args, **(kwargs or {}))

    for mode, line in ((Clamping, "result.clamp_"), (Decaying, "args[0].mul_")):

        def program(mode=mode):
            with mode(), Function():
                gate().sum().backward()

        finding = record_finding(tmp_path, program)
        assert line in source(finding.write)
        assert finding.saved.frame.function == "gate"


def test_a_decorator_is_not_the_line(tmp_path):
    def program():
        x = gate()
        logged(torch.tanh_)(x)
        x.sum().backward()

    assert source(record_finding(tmp_path, program).write) == "logged(torch.tanh_)(x)"
