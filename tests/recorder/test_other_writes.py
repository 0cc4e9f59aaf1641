"""Errors and wrong results from a write that is no write to a save. Each first advice is followed."""

import json
import runpy

import pytest
import torch

import torch_vprof
from support.inprocess import load_sound, source
from torch_vprof.reports.data import perfetto
from torch_vprof.reports.data.findings_json import finding_to_dict
from torch_vprof.reports.prose.errors import is_unexplained
from torch_vprof.reports.prose.kinds import advise, facts, headline
from torch_vprof.reports.prose.life import life

START = """\
import torch
from functools import partial
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
torch.manual_seed(0)
w = torch.randn(6, 6, requires_grad=True)
"""
VIEW = """
class Flat(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view(-1))
    backward = staticmethod(lambda ctx, grad: grad.view(6, 6))
"""
LENDS = """
buffer = torch.empty(6, 6)
class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight
    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        torch.mm(x.T, grad, out=buffer)
        return grad @ weight.T, buffer[:]
"""
NO_GRAD = ("inference_mode", "no_grad")
# The program, its kind, a part of its `saved` line and of its `write` line, a part of its report, and the
# advice as words and as a replacement.
PROGRAMS = {
    "base of a chunk": (
        "h = w * 2\na, b = h.chunk(2)\nh.add_(1)\n(a * b).sum().backward()",
        ("forbidden_write", "h.chunk", "h.add_", "after a write to its base"),
        ("`.clone()` of each part", "h.chunk(2)", "[part.clone() for part in h.chunk(2)]"),
    ),
    "another view of the base": (
        "h = w * 2\na, b = h.chunk(2)\nh[5] = 0\n(a * b).sum().backward()",
        ("forbidden_write", "h.chunk", "h[5] = 0", "index_assignment"),
        ("`.clone()` of each part", "h.chunk(2)", "[part.clone() for part in h.chunk(2)]"),
    ),
    "base of a Function's view": (
        f"{VIEW}h = w * 2\nflat = Flat.apply(h)\nh *= 2\nflat.sum().backward()",
        ("forbidden_write", "Flat.apply", "h *= 2", "a custom Function returned"),
        ("`.clone()` of what the Function returns", "Flat.apply(h)", "Flat.apply(h).clone()"),
    ),
    "base of a view without gradient": (
        "with torch.no_grad():\n row = w[0]\n torch._foreach_add_([w], 1)\n(row * w).sum().backward()",
        ("forbidden_write", "row = w[0]", "_foreach_add_", "made under no_grad"),
        ("`.clone()` of the view", "w[0]", "w[0].clone()"),
    ),
    "the earlier of two modes": (
        "with torch.inference_mode(True):\n table = torch.ones(6)\nwith torch.inference_mode():\n"
        " other = table + 1\n(w * table[1:2]).sum().backward()",
        ("inference_tensor", "w * table", "inference_mode(True)", "refused to save"),
        ("Use `torch.no_grad()` instead", "inference_mode(True)", "no_grad()"),
    ),
    "after an inner pause of the mode": (
        "with torch.inference_mode():\n with torch.inference_mode(False): w + 1\n table = torch.ones(6)\n"
        "(w * table).sum().backward()",
        ("inference_tensor", "w * table", "inference_mode():", "float32 [6]"),
        ("Use `torch.no_grad()` instead", "inference_mode()", "no_grad()"),
    ),
    "decorated": (
        "@torch.inference_mode()\ndef make(): return torch.ones(6)\ntable = make()\ntable += 1",
        ("inference_tensor", "table += 1", "table = make()", "refused to write to"),
        ("on the function called", *NO_GRAD),
    ),
    "foreach on an inference tensor": (
        "with torch.inference_mode():\n table = torch.ones(6)\n"
        "torch._foreach_mul_([torch.ones(2), table], 2)",
        ("inference_tensor", "_foreach_mul_", "inference_mode", "float32 [6]"),
        ("Use `torch.no_grad()` instead", *NO_GRAD),
    ),
    "inference tensor as a leaf": (
        "with torch.inference_mode():\n table = torch.ones(6)\ntable.requires_grad_()",
        ("inference_tensor", "requires_grad_", "inference_mode", "require a gradient"),
        ("Use `torch.no_grad()` instead", *NO_GRAD),
    ),
    "expanded": (
        "x = torch.ones(1, 3).expand(4, 3)\nx.pow_(2)",
        ("forbidden_write", None, "x.pow_", "along dim 0, with strides [0, 1]"),
        ("`.clone()` of the expanded tensor", "x.pow_", "x.clone().pow_"),
    ),
    "expanded parameter": (
        "p = nn.Parameter(torch.ones(3).expand(2, 3))\np.sum().backward()\n"
        "torch.optim.SGD([p], 0.1, foreach=True).step()",
        ("forbidden_write", "nn.Parameter", ".step()", "optimizer_step"),
        ("before it becomes a leaf", "expand(2, 3)", "expand(2, 3).clone()"),
    ),
    "shifted input": (
        "x = torch.ones(5, 2)\nx[1:] = x[:-1]",
        ("forbidden_write", None, "x[1:] =", "the input begins 2 elements before the target"),
        ("`.clone()` of the input", "x[:-1]", "x[:-1].clone()"),
    ),
    "index of itself": (
        "x = torch.arange(4)\nx.index_add_(0, torch.arange(4), x)",
        ("forbidden_write", None, "index_add_", "the input begins where the target does"),
        ("`.clone()` of the input", ", x)", ", x.clone())"),
    ),
    "selective checkpoint": (
        "def block(x):\n y = x @ w\n y += 1\n return y.sin()\n"
        "kept = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])\n"
        "checkpoint(block, w * 2, use_reentrant=False, context_fn=kept).sum().backward()",
        ("conflict", "y = x @ w", "y += 1", "the result of aten::mm was overwritten"),
        ("Write `y = y + ...`", "y += 1", "y = y + 1"),
    ),
    **{
        f"stale cast after {write}": (
            "net = nn.Linear(6, 6)\nwith torch.autocast('cpu'):\n first = net(w)\n"
            f" with torch.no_grad(): {write}\n second = net(w)\n assert second.grad_fn",
            ("stale_cast", "second = net", write, "old copy of parameter weight"),
            ("Pass `cache_enabled=False`", "'cpu'", "'cpu', cache_enabled=False"),
        )
        for write in ("net.weight[0] = 0", "net.weight.data.mul_(2)", "net.weight.data = w.data * 2")
    },
    "one staging buffer": (
        "buffer = torch.empty(6, 6)\ndef pack(x):\n return buffer.copy_(x.detach())\n"
        "with saved_tensors_hooks(pack, lambda x: x):\n y = w.sin()\n z = y.cos()\nz.sum().backward()",
        ("silent", "w.sin()", "buffer.copy_", "as a replay with the old values shows"),
        ("reuse a buffer before", "buffer.copy_", "torch.empty(6, 6).copy_"),
    ),
    "a key by shape": (
        "shelf = {}\ndef pack(x):\n shelf.setdefault(key := x.shape, x.detach().clone())\n return key\n"
        "with saved_tensors_hooks(pack, shelf.get):\n y = w.sin()\n z = y.t().cos()\nz.sum().backward()",
        ("silent", "y.t().cos()", None, "an unpack hook gave backward other values"),
        ("keep a copy for each save", "key := x.shape", "key := len(shelf)"),
    ),
    "copied only when unpacked": (
        "with saved_tensors_hooks(torch.detach, torch.clone):\n y = w * 2\n z = y.sin()\ny.mul_(1.01)\n"
        "z.sum().backward()",
        ("silent", "y.sin()", "y.mul_", "changed before backward read it"),
        (".clone()", "y.sin()", "y.clone().sin()"),
    ),
    "a lent buffer in the next micro-batch": (
        f"{LENDS}for _ in range(2):\n Product.apply(torch.randn(2, 6), w).sum().backward()",
        ("shared_gradient", "Product.apply", "out=buffer", "also the .grad of"),
        ("Return a `.clone()` of the buffer", "buffer[:]", "buffer.clone()"),
    ),
    "a lent buffer in the next layer": (
        f"{LENDS}h = Product.apply(torch.randn(2, 6), w)\nv = torch.randn(6, 6, requires_grad=True)\n"
        "Product.apply(h, v).sum().backward()",
        ("shared_gradient", "Product.apply", "out=buffer", "also the .grad of"),
        ("Return a `.clone()` of the buffer", "buffer[:]", "buffer.clone()"),
    ),
}


def run(folder, program, name="program"):
    path = folder / f"{name}.py"
    path.write_text(START + program)
    try:
        with torch_vprof.record(path.with_suffix(".bin")):
            runpy.run_path(str(path))
    except RuntimeError as error:
        return load_sound(path.with_suffix(".bin")), error
    return load_sound(path.with_suffix(".bin")), None


@pytest.mark.parametrize(("program", "expected", "advice"), PROGRAMS.values(), ids=PROGRAMS)
def test_both_lines_are_named_and_the_advice_cures(tmp_path, program, expected, advice):
    kind, saved, write, said = expected
    job, error = run(tmp_path, program)
    (finding,) = job.findings
    assert finding.kind == kind and finding.raised == (error is not None)
    for part, side in ((saved, finding.saved), (write, finding.write)):
        assert part in source(side) if part else side.stack == ()
    assert said in " ".join([headline(finding), *(text for _, text in facts(finding))])
    assert not is_unexplained(job.members[0]) and job.traces[0].blind_spots == ()
    assert error is None or write in error.__notes__[0]

    words, old, new = advice
    assert words in advise(finding) and old in program
    job, error = run(tmp_path, program.replace(old, new), "followed")
    assert (error, job.findings, job.traces[0].blind_spots) == (None, (), ())


TIMELINES = {
    "base of a chunk": {"view made": "h.chunk", "base written": "h.add_", "use refused": "a * b"},
    "decorated": {"made under inference_mode": "make()", "write refused": "table += 1"},
    "shifted input": {"write refused": "x[1:] ="},
    "selective checkpoint": {"kept": "x @ w", "written": "y += 1", "needed to recompute": "backward"},
    "stale cast after net.weight[0] = 0": {"written": "net.weight[0]", "old copy used": "second ="},
    "a key by shape": {"packed": "cos()", "unpacked with other values": "backward"},
    "a lent buffer in the next layer": {"forward": "Product.apply", ".grad overwritten": "out=buffer"},
}


@pytest.mark.parametrize(("name", "story"), TIMELINES.items(), ids=TIMELINES)
def test_the_timeline_tells_the_headlines_story_in_order_of_time(tmp_path, name, story):
    job, _ = run(tmp_path, PROGRAMS[name][0])
    (finding,) = job.findings
    stages = life(finding.example)
    assert [stage.label for stage in stages] == list(story)
    assert all(story[stage.label] in source(stage.location) for stage in stages)
    times = [stage.moment.time for stage in stages if stage.moment.time is not None]
    assert times == sorted(times)
    arrows = "".join(
        event["ph"] for event in json.loads(perfetto.render(job))["traceEvents"] if "id" in event
    )
    assert arrows == {1: "", 2: "sf", 3: "stf"}[len(stages)]
    use = finding_to_dict(finding)["use"]
    assert use["stack"][-1]["line"] == 11 if "use refused" in story else use is None


TRAIN = (
    "\n y = (w @ w.t().sin()).relu().t().softmax(-1)[:1].expand(6, 6) * w\ny.max(0).values.sum().backward()"
)
HEALTHY = {
    "save_on_cpu": f"with torch.autograd.graph.save_on_cpu():{TRAIN}",
    "contiguous copies": f"with saved_tensors_hooks(lambda x: x.data.contiguous() * 1, torch.detach):{TRAIN}",
    "bfloat16": f"with saved_tensors_hooks(lambda x: x.detach().bfloat16(), lambda x: x.float()):{TRAIN}",
    "eight bits, restored in place": (
        "def pack(x):\n scale = x.data.abs().max() / 127\n return (x.data / scale).round().char(), scale\n"
        f"with saved_tensors_hooks(pack, lambda pair: pair[0].float().mul_(pair[1])):{TRAIN}"
    ),
    "bfloat16, and a write afterwards": (
        "with saved_tensors_hooks(lambda x: x.detach().bfloat16(), lambda x: x.float()):\n"
        " y = w * 2\n z = y.sin()\ny.mul_(2)\nz.sum().backward()"
    ),
    "the sign for a ReLU": (
        "with saved_tensors_hooks(lambda x: x > 0, lambda x: x * 100.0):\n y = w.relu()\ny.sum().backward()"
    ),
    "a write before the first cast": (
        "v = nn.Linear(6, 6)\nwith torch.autocast('cpu'):\n y = w @ w\n with torch.no_grad(): v.weight *= 2\n"
        " v(v(y)).sum().backward()"
    ),
    "a write that is undone": (
        "with torch.autocast('cpu'):\n w @ w\n with torch.no_grad(): w.neg_().neg_()\n"
        " (w @ w).sum().backward()"
    ),
    "a lent buffer whose gradient is dropped": (
        f"{LENDS}for _ in range(3):\n w.grad = None\n Product.apply(torch.randn(2, 6), w).sum().backward()"
    ),
}


@pytest.mark.parametrize("program", HEALTHY.values(), ids=HEALTHY)
def test_what_only_looks_like_one_of_these_is_clean(tmp_path, program):
    job, error = run(tmp_path, program)
    assert (error, job.findings, job.traces[0].blind_spots) == (None, (), ())


def test_an_inference_tensor_from_before_the_recording_has_no_line(tmp_path):
    with torch.inference_mode():
        table = torch.ones(2)
    with pytest.raises(RuntimeError), torch_vprof.record(tmp_path / "trace.bin"):
        with torch.inference_mode():
            table + 1
        table * torch.ones(2, requires_grad=True)
    (finding,) = load_sound(tmp_path / "trace.bin").findings
    assert finding.write.stack == () and "That place was not seen" in advise(finding)
