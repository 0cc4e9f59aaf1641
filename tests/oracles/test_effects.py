"""Each save of each operator in PyTorch's database is overwritten silently, and the gradient is the judge."""

import warnings

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_vprof
from support.operators import samples_of
from support.tags import results

SHARDS = 4
# Each trial is compiled under a file name of its own, which makes it a finding of its own.
TRIAL = """\
roots = [each for each in tensors(op(first, *args, **kwargs)) if each.requires_grad]
overwrite(roots)
"""


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def nodes_of(roots):
    nodes = list(dict.fromkeys(root.grad_fn for root in roots if root.grad_fn))
    for node in nodes:
        nodes += [each for each, _ in node.next_functions if each and each not in nodes]
    return [node for node in nodes if node.next_functions]


def saves_of(roots):
    names = ((node, name) for node in nodes_of(roots) for name in dir(node) if name.startswith("_raw_saved_"))
    saves = tensors([getattr(node, name.removeprefix("_raw")) for node, name in names])
    return [
        save for save in saves if save.layout == torch.strided and save.numel() and save.dtype != torch.uint8
    ]


def spoil(save):
    # One of each element that the tensor repeats. An index of 0 is in range.
    values = save.data[tuple(slice(None) if stride else slice(1) for stride in save.stride())]
    if values.dtype == torch.bool:
        values.logical_not_()
    else:
        values.mul_(0.75).add_(0.125) if values.is_floating_point() or values.is_complex() else values.zero_()


def gradients(op, sample, which, name, passed_on=None):
    """Give the gradient of all inputs, and the graph's saves. `which` is the save to overwrite, or None.

    The gradients that leave each node are added to `passed_on`.
    """
    torch.manual_seed(0)
    inputs = tree_map_only(
        torch.Tensor,
        lambda each: each.detach().clone().requires_grad_(each.requires_grad),
        (sample.input, sample.args, sample.kwargs),
    )
    saves = []

    def overwrite(roots):
        saves.extend(saves_of(roots))
        if which is not None:
            spoil(saves[which])

    scope = dict(zip(("first", "args", "kwargs"), inputs, strict=True))
    scope |= {"op": op, "tensors": tensors, "overwrite": overwrite}
    exec(compile(TRIAL, name, "exec"), scope)
    roots, leaves = scope["roots"], [each for each in tensors(inputs) if each.requires_grad]
    is_one_node = len(nodes_of(roots)) == 1
    for node in nodes_of(roots) if passed_on is not None else ():
        node.register_hook(
            lambda made, _: passed_on.extend(each.to_dense().clone() for each in tensors(made))
        )
    found = torch.autograd.grad(roots, leaves, list(map(torch.randn_like, roots)), allow_unused=True)
    flat = [each.to_dense().flatten().to(torch.complex128) for each in found if each is not None]
    return torch.cat(flat), len(saves), is_one_node


def true_effects(op, recording):
    """Map the name of each trial to the relative change of the gradient, whether one node made that, and
    whether the gradient that leaves any node has changed. A later node may discard such a change.
    """
    supported = op.supported_backward_dtypes("cpu")
    dtype = next((each for each in (torch.float64, torch.complex128) if each in supported), None)
    samples = samples_of(op, dtype, 8, requires_grad=True)
    sample = max(samples, key=lambda each: min(8, sum(t.numel() for t in tensors(each.input))), default=None)
    try:
        truth, count, is_one_node = gradients(op, sample, None, "<reference>", true_parts := [])
    except (RuntimeError, AttributeError, ValueError):
        return {}
    effects = {}
    for which in range(count if truth.isfinite().all() else 0):
        name = f"<{op.name}.{op.variant_test_name} {which}>"
        try:
            expected = gradients(op, sample, which, name, parts := [])[0]
        except (RuntimeError, IndexError):
            continue
        with recording:
            got = gradients(op, sample, which, name)[0]
        torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)
        change = (got - truth).norm()
        pairs = zip(parts, true_parts, strict=True)
        differs = not all(torch.allclose(*pair, rtol=0, atol=0, equal_nan=True) for pair in pairs)
        effects[name] = (change / truth.norm()).item() if change else 0, is_one_node, differs
    return effects


@pytest.mark.parametrize("shard", range(SHARDS))
def test_a_silent_finding_is_where_the_gradient_differs_and_has_its_effect(shard, tmp_path, record_property):
    from torch.testing._internal.common_methods_invocations import op_db

    recording = torch_vprof.record(tmp_path / "trace.bin", max_bytes=1 << 28)
    truths = {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for op in [op for op in op_db if op.supports_autograd][shard::SHARDS]:
            truths |= true_effects(op, recording)
    report = results(recording)
    effects = {}
    for finding in report["findings"]:
        assert finding["kind"] == "silent"
        name = [frame["file"] for frame in finding["saved"]["stack"] if frame["function"] == "<module>"][-1]
        effects[name] = finding["effect"]
    wrong = {name for name, (effect, _, differs) in truths.items() if effect != 0 or differs}
    measured = {name: truths[name][0] for name in wrong if truths[name][1] and truths[name][0] < float("inf")}
    record_property("trials, wrong, measured", (len(truths), len(wrong), len(measured)))
    assert len(measured) > 50 and len(truths) - len(wrong) > 10
    assert effects.keys() == wrong
    assert {name: effects[name] for name in measured} == pytest.approx(measured, rel=1e-6)
