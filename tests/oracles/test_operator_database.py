"""PyTorch is the judge, over all the operators in its database: of what they save, and of what they write."""

import warnings
from collections import Counter
from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_vprof
from support.operators import samples_of
from support.tags import assert_sound

SHARDS = 4
SAMPLES = 2
SAVE_LINE, WRITE_LINE = 1, 3
# Each trial is compiled under a file name of its own, which makes it a finding of its own.
TRIAL = """\
results = tensors(op(first, *args, **kwargs))
for target in [*tensors((first, args, kwargs)), *results][which : which + 1]:
    bump(target)
"""


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def fresh(tensor):
    # Not a leaf, so that operators may write to it.
    return tensor.detach().clone().requires_grad_(tensor.requires_grad).clone()


def backward_raises(results):
    roots = [result for result in results if result.requires_grad]
    try:
        torch.autograd.backward(roots, [torch.ones_like(root) for root in roots])
    except RuntimeError as error:
        if "modified by an inplace operation" not in str(error):
            raise
        return True
    return False


def trial(op, sample, which, name):
    first, args, kwargs = tree_map_only(torch.Tensor, fresh, (sample.input, sample.args, sample.kwargs))
    scope = {"op": op, "first": first, "args": args, "kwargs": kwargs, "which": which, "tensors": tensors}
    scope["bump"] = torch.autograd.graph.increment_version
    exec(compile(TRIAL, name, "exec"), scope)
    return len(tensors((first, args, kwargs, scope["results"]))), backward_raises(scope["results"])


def run_trials(op):
    """Map the name of each trial that ran to whether PyTorch raised in it."""
    dtype = next(
        (t for t in (torch.float32, torch.complex64) if t in op.supported_backward_dtypes("cpu")), None
    )
    samples = samples_of(op, dtype, SAMPLES, requires_grad=True)
    outcomes = {}
    for number, sample in enumerate(samples):
        which, count = 0, 1
        while which < count:
            name = f"<{op.name}.{op.variant_test_name} {number} {which}>"
            try:
                count, outcomes[name] = trial(op, sample, which, name)
            except (RuntimeError, NotImplementedError) as error:
                # PyTorch has other words for a modified chunk, whether or not that was saved.
                outcomes[name] = "either" if "has been modified inplace" in str(error) else None
            which += 1
    return outcomes


def line_in_trial(side):
    return [(frame["file"], frame["line"]) for frame in side["stack"] if frame["function"] == "<module>"][-1]


@pytest.mark.parametrize("shard", range(SHARDS))
def test_a_conflict_is_reported_exactly_when_pytorch_raises(shard, tmp_path, record_property):
    from torch.testing._internal.common_methods_invocations import op_db

    outcomes = {}
    with (
        torch_vprof.record(tmp_path / "trace.bin", max_bytes=1 << 28) as recording,
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        for op in [op for op in op_db if op.supports_autograd][shard::SHARDS]:
            outcomes |= run_trials(op)
    report = recording.report().to_dict()
    assert report["dropped_evidence"] == 0
    reported = set()
    for finding in report["findings"]:
        name, line = line_in_trial(finding["saved"])
        assert (finding["kind"], line, line_in_trial(finding["write"])) == (
            "conflict",
            SAVE_LINE,
            (name, WRITE_LINE),
        )
        reported.add(name)
    raised = {name for name, outcome in outcomes.items() if outcome is True}
    record_property("trials, raised", (len(outcomes), len(raised)))
    assert len(raised) > 150
    assert {name for name in reported if outcomes[name] != "either"} == raised


# These bump the version and write no element, and the report makes no claim about the values.
RESHAPING = {f"aten::{name}_" for name in ("as_strided", "resize", "squeeze", "t", "transpose", "unsqueeze")}


class Keep(torch.autograd.Function):
    """Saves a tensor of any dtype."""

    @staticmethod
    def forward(ctx, anchor, tensor):
        ctx.save_for_backward(tensor)
        return anchor.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.saved_tensors[0].data_ptr()  # as a raw kernel reads it
        return gradient, None


def with_margin(tensor):
    """A copy at the start of a longer storage, whose last element no operator should write."""
    if tensor.layout != torch.strided:
        return tensor
    storage = tensor.new_zeros(tensor.numel() + 1)
    return storage[:-1].view(tensor.shape).copy_(tensor)


def differs(now, before):
    return now.shape != before.shape or bool(((now != before) & ((now == now) | (before == before))).any())


def judge_write(name, write, arguments):
    """Save each argument and its margin, write, and read. Map each save's line to its finding."""
    dense = [tensor for tensor in tensors(arguments) if tensor.layout == torch.strided and tensor.numel()]
    # Views, so that an operator which changes an argument's shape does not change that of the save.
    saves = [tensor[...] for tensor in dense] + [tensor._base[-1:] for tensor in dense]
    before = [(save.clone(), save._version) for save in saves]
    scope = {"keep": partial(Keep.apply, torch.ones((), requires_grad=True)), "saves": saves, "write": write}
    lines = [f"root{number} = keep(saves[{number}])" for number in range(len(saves))]
    exec(compile("\n".join([*lines, "write()"]), name, "exec"), scope)
    expected = {}
    for number, (save, (copy, version)) in enumerate(zip(saves, before, strict=True)):
        raised, changed = backward_raises([scope[f"root{number}"]]), differs(save, copy)
        assert raised == (save._version != version)
        if raised or changed:
            state = "changed" if changed else "equal" if number < len(dense) else "disjoint"
            expected[name, number + 1] = ("conflict" if raised else "silent", state, (name, len(saves) + 1))
    return expected


def writing_calls(op, sample):
    """Yield each way in which the operator may write: its name, the call, and the arguments to be saved."""

    def copies(tree):
        return tree_map_only(torch.Tensor, with_margin, tree)

    def call(function, args, kwargs, alias=lambda tensor: tensor):
        given_args, given_kwargs = tree_map_only(torch.Tensor, alias, (args, kwargs))
        return partial(function, *given_args, **given_kwargs), (args, kwargs)

    given = (sample.input, *sample.args), sample.kwargs
    yield "plain", *call(op, *copies(given))
    if op.inplace_variant is not None and not sample.broadcasts_input:
        yield "in place", *call(op.inplace_variant, *copies(given))
        yield "through data", *call(op.inplace_variant, *copies(given), lambda tensor: tensor.data)
    if op.supports_out:
        args, kwargs = copies(given)
        out = copies(tree_map_only(torch.Tensor, torch.ones_like, op(*args, **kwargs)))
        yield "out", *call(op, args, {**kwargs, "out": out})


def judge_writes(op):
    """Map the name of each call to the findings that it must have, or to None if PyTorch refuses it."""
    supported = op.supported_dtypes("cpu")
    dtype = next((t for t in (torch.float32, torch.complex64, torch.int64) if t in supported), None)
    samples = samples_of(op, dtype, 8)
    # Many operators begin with scalars and empty tensors, which would show little.
    sample = max(samples, key=lambda each: min(8, sum(t.numel() for t in tensors(each.input))), default=None)
    calls = {}
    for variant, write, arguments in writing_calls(op, sample) if sample else ():
        name = f"<{op.name}.{op.variant_test_name} {variant}>"
        try:
            calls[name] = judge_write(name, write, arguments)
        except (RuntimeError, TypeError):
            calls[name] = None
    return calls


@pytest.mark.parametrize("shard", range(SHARDS))
def test_each_real_write_is_seen_and_its_effect_is_reported(shard, tmp_path, record_property):
    from torch.testing._internal.common_methods_invocations import op_db

    torch.manual_seed(0)
    calls = {}
    with (
        torch_vprof.record(tmp_path / "trace.bin", max_bytes=1 << 28) as recording,
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        # The jiterator needs a GPU.
        for op in [op for op in op_db if not op.name.startswith("jiterator")][shard::SHARDS]:
            calls |= judge_writes(op)
    report = assert_sound(recording.report().to_dict())
    assert (report["dropped_evidence"], report["unchecked"]) == (0, 0)
    expected = {save: finding for findings in calls.values() for save, finding in (findings or {}).items()}
    reported = {}
    for finding in report["findings"]:
        save, state = line_in_trial(finding["saved"]), finding["values"]["state"]
        if state == "unknown" and finding["write"]["op"] in RESHAPING:
            state = expected[save][1]
        reported[save] = finding["kind"], state, line_in_trial(finding["write"])
    assert reported == expected
    outcomes = Counter(finding[:2] for finding in expected.values())
    record_property("calls, findings", (len(calls), len(expected)))
    assert len(outcomes) == 4 and outcomes["conflict", "changed"] > 80 and outcomes["silent", "changed"] > 20
    assert len([name for name in calls if calls[name] is None]) < 5
