"""With repair, backward gives the gradients of a reference that clones every save, to second order too."""

import re
import warnings

import pytest
import torch
from test_operator_database import fresh, tensors
from test_random_programs import DERIVATIVES, DIALECTS
from torch.utils._pytree import tree_map_only

import torch_vprof
from support.inprocess import cloning_saves
from support.operators import samples_of
from support.random_programs import BUMPING, OPERATORS, SILENT, Machine, make_program
from support.tags import results

PROGRAMS = 150
SHARDS = 4
# These rebase the history of a saved tensor, or of its base, or of a view of it.
REBASING = [
    f"{{a}}.requires_grad and {{a}}.is_leaf or {write}"
    for write in ("{a}.mul_({b}.clone())", "{a}[1:3].sin_()", "{a}.t()[0].add_(y[1])", "{a}.tanh_()")
] + ["{a}.requires_grad and {a}.is_leaf or {a}.t_()"]


def outcome(lines, seed, context, **tensors):
    """The line at which the program ended, and its gradients."""
    machine = Machine(seed, **tensors)
    with context:
        try:
            machine.run(lines, f"<program {seed}>")
        except RuntimeError as error:
            assert "modified by an inplace operation" not in str(error), lines
    return machine.line, machine.gradients()


def assert_like_references(programs, folder, **tensors):
    recording = torch_vprof.record(folder / "trace.bin", repair=True)
    for seed, lines in enumerate(programs):
        got, expected = (outcome(lines, seed, each, **tensors) for each in (recording, cloning_saves()))
        torch.testing.assert_close(got, expected, equal_nan=True, msg="\n".join(lines))
    findings = results(recording)["findings"]
    assert [finding for finding in findings if not finding["repaired"]] == []
    assert len(findings) > len(programs) / 8


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("writes", ["bumping", "silent", "rebasing", "all"])
def test_random_programs(writes, order, tmp_path):
    chosen = {"bumping": BUMPING, "silent": SILENT, "rebasing": REBASING}
    chosen["all"] = BUMPING + SILENT + REBASING
    programs = [make_program(seed, chosen[writes], OPERATORS) for seed in range(PROGRAMS)]
    if order == 2:
        for lines in programs:
            made = re.findall(r"^(v\d+) = ", "\n".join(lines), re.MULTILINE)
            total = " + ".join(["x * y", *(f"{name}.sin()" for name in made)])
            lines += [f"first = {DERIVATIVES[0].format(a=total)}", "backward([first * first], None)"]
    assert_like_references(programs, tmp_path)


@pytest.mark.parametrize("alias", ["detach()", "data"])
@pytest.mark.parametrize("name", DIALECTS)
def test_dialects(name, alias, tmp_path):
    dialect = DIALECTS[name]
    assert_like_references(
        [dialect.program(seed, alias) for seed in range(dialect.programs)], tmp_path, **dialect.tensors
    )


def spoil(tensor):
    """Overwrite every element, so that the version moves and the history is rebased."""
    if tensor.dtype == torch.bool:
        tensor.logical_not_()
    else:
        tensor.mul_(-2) if tensor.layout != torch.strided else tensor.mul_(-2).add_(1)


def derivatives(op, sample, which, context):
    """The number of tensors, and the first and second derivatives once one of them is overwritten."""
    torch.manual_seed(0)
    first, args, kwargs = tree_map_only(torch.Tensor, fresh, (sample.input, sample.args, sample.kwargs))
    given = tensors((first, args, kwargs))
    edges = [torch.autograd.graph.get_gradient_edge(tensor) for tensor in given if tensor.requires_grad]

    def derive(loss, again):
        found = torch.autograd.grad(loss, edges, create_graph=again, allow_unused=True)
        return [gradient for gradient in found if gradient is not None]

    def size(values):
        return sum((value.to_dense() + 0.5).abs().square().sum() for value in values if value.requires_grad)

    with context:
        outputs = tensors(op(first, *args, **kwargs))
        loss = size(outputs)
        spoil([*given, *outputs][which])
        gradients = derive(loss, op.supports_gradgrad)
        if any(gradient.requires_grad for gradient in gradients):
            gradients += derive(size(gradients), False)
    return len(given + outputs), [gradient.detach().to_dense() for gradient in gradients]


@pytest.mark.parametrize("shard", range(SHARDS))
def test_each_operator_with_each_tensor_overwritten(shard, tmp_path, record_property):
    from torch.testing._internal.common_methods_invocations import op_db

    recording = torch_vprof.record(tmp_path / "trace.bin", max_bytes=1 << 28, repair=True)
    trials, wrong = 0, []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # RReLU saves its noise before the kernel fills it, so the reference's clone holds garbage.
        for op in [op for op in op_db if op.supports_autograd and "rrelu" not in op.name][shard::SHARDS]:
            supported = op.supported_backward_dtypes("cpu")
            dtype = next(
                (t for t in (torch.float64, torch.float32, torch.complex128) if t in supported), None
            )
            samples = samples_of(op, dtype, 8, requires_grad=True)
            # Many operators begin with scalars and empty tensors, which would show little.
            sample = max(
                samples, key=lambda each: min(8, sum(t.numel() for t in tensors(each.input))), default=None
            )
            which, count = 0, sample is not None
            while which < count:
                try:
                    count, expected = derivatives(op, sample, which, cloning_saves())
                except (RuntimeError, NotImplementedError, TypeError):
                    count = max(count, len(tensors((sample.input, sample.args, sample.kwargs))))
                else:  # PyTorch allows this write, and has these derivatives
                    trials += 1
                    try:
                        got = derivatives(op, sample, which, recording)[1]
                        torch.testing.assert_close(got, expected, equal_nan=True)
                    except (AssertionError, RuntimeError) as error:
                        wrong.append((op.name, op.variant_test_name, which, str(error)[:200]))
                which += 1
    record_property("trials", trials)
    assert wrong == []
    assert trials > 200
    assert all(finding["repaired"] for finding in results(recording)["findings"])
