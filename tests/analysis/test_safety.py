"""Which edits are safe by construction, and which could change what no run reaches."""

import pytest

from support.inprocess import record_finding
from support.processes import script
from torch_vprof.analysis.fixes.edits import Source
from torch_vprof.analysis.fixes.project import Project
from torch_vprof.reports.prose.kinds import kind_of

SETUP = """\
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
w, bank, kept = torch.ones(3, 3, requires_grad=True), torch.ones(3, 3), []
net = nn.Module()
net.register_buffer("gain", torch.ones(3))
net.register_buffer("optional", torch.ones(3) if len(w) else None)
"""
CALL = "\nf(w * 1, bank).sum().backward()"
SAFE, UNSAFE, NOT_OFFERED = {False}, {True}, set()

# The lines of `f(x, t)`, a part of an edit, and what that is.
EDITS = [
    ("h = x.exp(); h += 1; return h", "h = h + 1", SAFE),
    ("h = x @ w; y = h.sin(); h.mul_(len(h.shape)); return h + y", "h = h.mul(", SAFE),
    ("h = F.softmax(x, -1); h[0] = 0; return h", "h = h.clone()", SAFE),
    ("y = x.sin(); x += y; return x", "x = x + y", UNSAFE),
    ("h = x.exp(); kept.append(h); h += 1; return h", "h = h + 1", UNSAFE),
    ("h = x.exp(); row = h[0]; h += 1; return h + row", "h = h + 1", UNSAFE),
    ("h = other = x.exp(); h += 1; return h + other", "h = h + 1", UNSAFE),
    ("h = t[0]; y = x * h; h += 1; return y + h", "h = h + 1", UNSAFE),
    ("h = x.contiguous(); y = h.sin(); h += 1; return y + h", "h = h + 1", UNSAFE),
    ("h = x * 2; if t is None: h = x; y = h.sin(); h += 1; return y + h", "h = h + 1", UNSAFE),
    ("h = x * 2; for _ in 'ab':;  y = h.sin();  h += 1;  kept.append(h); return y + h", "h = h + 1", UNSAFE),
    ("h = x * 2; y = h.sin(); h += 1; return y", "h = h + 1", NOT_OFFERED),
    ("y = x.sin(); x.detach().zero_(); return y", "x.clone().sin()", SAFE),
    ("y = F.gelu(x); x.detach().zero_(); return y", "gelu(x.clone())", SAFE),
    ("y = x * t; t.zero_(); return y", "t.clone()", SAFE),
    ("y = x * bank; kept.append(bank.zero_()); return y", "x * bank.clone()", SAFE),
    ("y = x @ w @ t; bank.zero_(); return y", "t.clone()", SAFE),
    ("f.t = torch.ones(3); y = x / f.t; kept.append(f.t.add_(1)); return y", "/ f.t.clone()", SAFE),
    (
        "f.t = torch.ones(3); y = x / f.t; kept.append(f.t.add_(1)); w.t = 1; return y",
        "/ f.t.clone()",
        UNSAFE,
    ),
    ("y = x / t; bank.add_(1); return y", "t.clone()", UNSAFE),
    ("y = torch.mul(t, x); bank.add_(1); return y", "t.clone()", UNSAFE),
    ("y = x * t; if torch.is_tensor(t): t.zero_(); return y", "t.clone()", UNSAFE),
    ("y = x @ t; bank.zero_(); return y", "t.clone()", UNSAFE),
    ("y = x.std(); x.detach().zero_(); return y", "x.clone()", UNSAFE),
    ("v = t[0]; y = F.layer_norm(x, [3], v); bank.zero_(); return y", "v.clone()", UNSAFE),
    ("v = bank[0]; y = F.batch_norm(x, v * 0, v, training=True); v.add_(1); return y", "v.clone()", UNSAFE),
    ("y = checkpoint(abs, x, use_reentrant=False); x.detach().zero_(); return y", "x.clone()", UNSAFE),
    (
        "f = nn.Sequential(nn.ReLU(True), nn.Linear(3, 3)); y = f(t); bank.zero_(); return y",
        "t.clone",
        UNSAFE,
    ),
    ("y = x.tanh(); y.data.zero_(); return y", "tanh().clone()", SAFE),
    ("y = F.relu(x, len(kept) > 0); y.data.zero_(); return y", "0).clone()", UNSAFE),
    ("y = x.tanh_(); y.data.zero_(); return y", "tanh_().clone()", UNSAFE),
    ("y = x / t; bank.add_(1); return y", "saved_tensors_hooks", SAFE),
    ("y = x / t; bank.add_(1); torch.func.grad; return y", "saved_tensors_hooks", UNSAFE),
    ("h = x.exp(); h = F.relu(h, inplace=True); return h", "inplace=False", SAFE),
    ("h = x.exp(); y = F.relu(h, inplace=True); return h + y", "inplace=False", UNSAFE),
    ("h = x.exp(); F.relu(h, inplace=True); return h", "inplace=False", NOT_OFFERED),
    ("return nn.Sequential(nn.Tanh(), nn.ReLU(inplace=True))(x)", "inplace=False", SAFE),
    ("return nn.Sequential(nn.Identity(), nn.ReLU(inplace=True))(x.exp())", "inplace=False", UNSAFE),
    ("act = nn.ReLU(inplace=True); return act(x.exp())", "inplace=False", SAFE),
    ("act = nn.ReLU(inplace=True); act(t); return act(x.exp())", "inplace=False", UNSAFE),
    ("f.act = nn.GELU(); y = f.act(x); x.detach().zero_(); return y", "x.clone()", SAFE),
    ("f.act = kept or nn.GELU(); y = f.act(x); x.detach().zero_(); return y", "x.clone()", UNSAFE),
    ("h = x.exp(); h *= t; return h", "h = h * t", SAFE),
    ("s = x; h = F.relu(x); h += F.gelu(s); return h if len(t) else f(x.half(), t)", "h = h + F", SAFE),
    ("h = x.exp(); h.mul_(torch.ones(3)); return h if len(t) else f(x.half(), t)", "h = h.mul(", UNSAFE),
    ("h = x.exp(); h *= t; return h if len(t) else f(x.half(), t)", "h = h * t", UNSAFE),
    ("h = x.exp(); h *= 2; return h if len(t) else f(x.half(), t)", "h = h * 2", SAFE),
    ("y = F.layer_norm(x, [3], net.gain); net.gain.add_(1).sum(); return y", "net.gain.clone()", SAFE),
    (
        "y = F.layer_norm(x, [3], net.optional); net.optional.add_(1).sum(); return y",
        "optional.clone()",
        UNSAFE,
    ),
    ("y = x * net.optional; net.optional.add_(1).sum(); return y", "optional.clone()", SAFE),
]


@pytest.mark.parametrize(
    ("body", "edit", "expected"), EDITS, ids=[f"{each[1]} in {each[0]}" for each in EDITS]
)
def test_an_edit_is_safe_only_if_no_other_caller_can_tell(tmp_path, body, edit, expected):
    check_edit(tmp_path, body, edit, expected)


def check_edit(tmp_path, body, edit, expected, other=""):
    """`other` is the text of another file of the project."""
    path = script(tmp_path, f"{SETUP}def f(x, t):\n    " + body.replace("; ", "\n    ") + CALL)
    finding, source = record_finding(tmp_path, path), Source(str(path), path.read_text())
    if finding.saved.frame.column is None and expected == SAFE:
        pytest.skip("Python 3.10 does not tell which operation of a line saved, so fewer edits are safe")
    source.project = Project({source.file: path.read_text(), "other.py": other})
    remedies = kind_of(finding.example).remedies(finding, lambda f: source if f.file == source.file else None)
    assert {bool(each.risk) for each in remedies if edit in source.edited(each.edits)} == expected


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        ("model.t = 2", UNSAFE),
        ("model.t = torch.ones(3)", UNSAFE),
        ("self.a = self.t=None", UNSAFE),
        ("self.t = torch.ones(3)", SAFE),
        ("model.t == model.tt; model.tt = 2", SAFE),
    ],
)
def test_another_file_may_set_an_attribute(tmp_path, other, expected):
    body = "f.t = torch.ones(3); y = x / f.t; kept.append(f.t.add_(1)); return y"
    check_edit(tmp_path, body, "/ f.t.clone()", expected, other)
