"""The first fix, followed to the letter, leaves no finding and changes no result.

The right results are those of the faulty program with every save copied, which gives the true gradient.
"""

import re
import runpy

import pytest
import torch

from support.following import with_edits
from support.inprocess import record_job
from support.processes import script
from torch_vprof.reports.data.findings_json import finding_to_dict
from torch_vprof.reports.prose.kinds import advise

SETUP = """\
import torch
import torch as th
from torch import nn
from functools import partial
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
w = torch.randn(4, 3, requires_grad=True)
"""
FIRST_LINE = SETUP.count("\n") + 1
# The program, the start of its advice, and that advice as a replacement. `{0}` is its first line.
PROGRAMS = {
    "augmented": (
        "h = w.exp()\nh *= 1 + w\nh.sum().backward()",
        "Write `h = h * (...)` instead of `h *= ...` at {1}.",
        ("h *= 1 + w", "h = h * (1 + w)"),
    ),
    "list item": (
        "hs = [w.exp()]\nhs[0] -= 1\nhs[0].square().sum().backward()",
        "Add `.clone()` to the result of the operation at {0}.",
        ("w.exp()", "w.exp().clone()"),
    ),
    "row": (
        "h = w.exp()\nh[0] -= 1\nh.square().sum().backward()",
        "Put `h = h.clone()` just before the write at {1}.",
        ("h[0] -= 1", "h = h.clone(); h[0] -= 1"),
    ),
    "torch under another name": (
        "y = w.tanh()\nth.relu_(y)\ny.sum().backward()",
        "Add `.clone()` to the result of the operation at {0}.",
        ("w.tanh()", "w.tanh().clone()"),
    ),
    "view": (
        "h = w.exp()\nh.view(-1).mul_(2)\nh.sum().backward()",
        "Add `.clone()` to the result of the operation at {0}.",
        ("w.exp()", "w.exp().clone()"),
    ),
    "named view": (
        "h = w.exp()\ncolumn = h[:, 0]\ncolumn += 1\nh.square().sum().backward()",
        "Add `.clone()` to the result of the operation at {0}.",
        ("w.exp()", "w.exp().clone()"),
    ),
    "loop variable": (
        "hs = [w.exp()]\nfor each in hs:\n    each.mul_(2)\nhs[0].sum().backward()",
        "Add `.clone()` to the result of the operation at {0}.",
        ("w.exp()", "w.exp().clone()"),
    ),
    "helper's argument": (
        "def halve(x):\n    x /= 2\nh = w.exp()\nhalve(h)\nh.sum().backward()",
        "Add `.clone()` to the result of the operation at {2}.",
        ("w.exp()", "w.exp().clone()"),
    ),
    "temperature through data": (
        "scale = torch.tensor(5.0, requires_grad=True)\nloss = (w * scale).sum()\n"
        "scale.data.clamp_(max=1)\nloss.backward()",
        "Pass a `.clone()` of `scale` to the operation at {1}.",
        ("w * scale", "w * scale.clone()"),
    ),
    "leaf under no_grad": (
        "loss = w.square().sum()\nwith torch.no_grad():\n    if True:\n        w -= 1\nloss.backward()",
        "Pass a `.clone()` of `w` to the operation at {0}.",
        ("w.square()", "w.clone().square()"),
    ),
    "initializer": (
        "noise = torch.ones(4, 3)\nloss = (w * noise).sum()\ntorch.nn.init.xavier_uniform_(noise)\n"
        "loss.backward()",
        "Pass a `.clone()` of `noise` to the operation at {1}.",
        ("w * noise", "w * noise.clone()"),
    ),
    "data assigned": (
        "t = torch.ones(3)\nloss = (w * t).sum()\nt.data = torch.zeros(3)\nloss.backward()",
        "Pass a `.clone()` of `t` to the operation at {1}.",
        ("w * t", "w * t.clone()"),
    ),
    "rows in place": (
        "h = w * 1\nh[0].exp_()\nh[1] = 0\nh.sum().backward()",
        "Use a `.clone()`, and `copy_` the result back, in the in-place operation at {1}.",
        ("h[0].exp_()", "h[0].copy_(h[0].clone().exp_())"),
    ),
    "buffer in a free function": (
        "vq = nn.Module()\nvq.register_buffer('embed', torch.ones(3))\n"
        "def distance(x, book):\n    return (x * book.embed).sum()\n"
        "loss = distance(w, vq)\nvq.embed.mul_(0.5)\nloss.backward()",
        "Pass a `.clone()` of `book.embed` to the operation at {3}.",
        ("x * book.embed", "x * book.embed.clone()"),
    ),
    "buffer under another name": (
        "vq = nn.Module()\nvq.register_buffer('embed', torch.ones(3))\n"
        "def distance(x, codes):\n    return (x * codes).sum()\n"
        "loss = distance(w, vq.embed)\nvq.embed.mul_(0.5)\nloss.backward()",
        "Pass a `.clone()` of `codes` to the operation at {3}.",
        ("x * codes", "x * codes.clone()"),
    ),
    "batch norm": (
        "net = nn.BatchNorm1d(3).eval()\nfirst = net(w).sum()\nsecond = net.train()(w * 3)\nfirst.backward()",
        "Run the training-mode forward at {2} before the forward at {1}, or call backward between them.",
        ("second = net.train()(w * 3)\nfirst.backward()", "first.backward()\nsecond = net.train()(w * 3)"),
    ),
    "view that is added to": (
        "bank = torch.ones(2, 3)\nslot = bank[0]\nloss = (w * slot).sum()\nslot += 1\nloss.backward()",
        "Pass a `.clone()` of `slot` to the operation at {2}.",
        ("w * slot", "w * slot.clone()"),
    ),
    "result under another name": (
        "h = w.tanh()\nout = h.mul_(2)\n(h + out).sum().backward()",
        "Add `.clone()` to the result of the operation at {0}.",
        ("w.tanh()", "w.tanh().clone()"),
    ),
    "slice through a helper": (
        "def helper(row):\n    return row * row\nx = w + 1\nx[0] = helper(x[0])\nx.sum().backward()",
        "Pass a `.clone()` of `row` to the operation at {1}.",
        ("row * row", "row.clone() * row.clone()"),
    ),
    "product that a selective checkpoint keeps": (
        "def net(x):\n    return (x @ x.T).mul_(2).sin()\n"
        "keep = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default], True)\n"
        "checkpoint(net, w, use_reentrant=False, context_fn=keep).sum().backward()",
        "Call `mul` instead of `mul_` at {1}.",
        ("mul_(2)", "mul(2)"),
    ),
    "max_norm": (
        "net = nn.Embedding(4, 3, max_norm=0.1)\nloss = (w * net.weight).sum()\n"
        "(loss + net(torch.tensor([0])).sum()).backward()",
        "Pass a `.clone()` of `net.weight` to the operation at {1}.",
        ("w * net.weight", "w * net.weight.clone()"),
    ),
    "step before backward": (
        "net = nn.Linear(3, 1)\nscore = net(w).mean()\nnet.weight.grad = torch.ones(1, 3)\n"
        "torch.optim.SGD([net.weight], lr=1).step()\nscore.backward(inputs=[w])",
        "Move the `step()` at {3} to after the backward call at {4}",
        (
            "torch.optim.SGD([net.weight], lr=1).step()\nscore.backward(inputs=[w])",
            "score.backward(inputs=[w])\ntorch.optim.SGD([net.weight], lr=1).step()",
        ),
    ),
    "weight under a checkpoint": (
        "net = nn.Linear(3, 1)\nloss = checkpoint(net, w, use_reentrant=False).sum()\n"
        "net.weight.data.add_(1)\nloss.backward()",
        "Move the write at {2} to after the backward call at {3}",
        ("net.weight.data.add_(1)\nloss.backward()", "loss.backward()\nnet.weight.data.add_(1)"),
    ),
    "activation": (
        "nn.ReLU(inplace=True)(w.tanh()).sum().backward()",
        "Pass `inplace=False` where you construct the `ReLU`",
        ("inplace=True", "inplace=False"),
    ),
    "compiled write": (
        "halve = torch.compile(lambda x: x.div_(2), backend='aot_eager')\nh = w.exp()\nhalve(h)\n"
        "h.sum().backward()",
        "Add `.clone()` to the result of the operation at {1}.",
        ("w.exp()", "w.exp().clone()"),
    ),
    "two losses": (
        "h = w.exp()\nh.sum().backward()\nh.mean().backward()",
        "Pass `retain_graph=True` to the backward call at {1}",
        ("sum().backward()", "sum().backward(retain_graph=True)"),
    ),
}


def results(path):
    """All tensors that the program leaves behind, with their gradients."""
    torch.manual_seed(0)
    found = {}
    for name, value in runpy.run_path(str(path)).items():
        for index, item in enumerate(value if isinstance(value, list) else [value]):
            if isinstance(item, torch.nn.Module):
                found[name, index] = [*item.state_dict().values(), *(p.grad for p in item.parameters())]
            elif isinstance(item, torch.Tensor):
                found[name, index] = [item.detach(), item.grad if item.is_leaf else None]
    return found


def true_results(folder, text):
    text = text.replace(".backward()", ".backward(retain_graph=True)")
    text = re.sub(r"checkpoint\(net, w, [^)]*\)", "net(w)", text)
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.detach().clone(), lambda saved: saved):
        return results(script(folder, text, "copying.py"))


def follow(folder, text, advice, edit):
    findings = record_job(folder, script(folder, text)).findings
    assert findings
    for finding in findings:
        # Python 3.10 does not tell which operation of a line saved, so the operand may go unnamed.
        unnamed = re.sub(r"(?<=^Pass a `.clone\(\)` of ).*", "", advice)
        assert advise(finding).startswith(advice if finding.saved.frame.column is not None else unnamed)
    assert edit[0] in text
    offered = with_edits(text, map(finding_to_dict, findings))
    for followed in {text.replace(*edit), offered} - {text}:
        mended = script(folder, followed, "mended.py")
        assert not record_job(folder, mended).findings
        torch.testing.assert_close(results(mended), true_results(folder, text))


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_first_fix_changes_no_result(tmp_path, name):
    text, advice, edit = PROGRAMS[name]
    lines = [f"train.py:{FIRST_LINE + index}" for index in range(5)]
    follow(tmp_path, SETUP + text, advice.format(*lines), edit)


def test_an_intermediate_of_a_compiled_function_is_no_argument(tmp_path):
    text = """
def block(x):
    h = x.exp()
    torch._dynamo.graph_break()
    h += 1
    return h
torch.compile(block, backend="aot_eager")(w).sum().backward()
"""
    (finding,) = record_job(tmp_path, script(tmp_path, SETUP + text)).findings
    assert "argument" not in advise(finding) and "Write `h = h + ...`" in advise(finding)
    assert not record_job(tmp_path, script(tmp_path, SETUP + text.replace("h += 1", "h = h + 1"))).findings
