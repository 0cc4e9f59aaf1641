"""Advice fits the line, the values and the torch version. test_following_advice.py follows it."""

import gc
import re
from contextlib import nullcontext, suppress
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import CheckpointError, checkpoint

from support.inprocess import diagnose, gate, record_finding, record_job, record_trace
from support.processes import CASES, script
from torch_vprof.analysis.findings.syntax import parse_write
from torch_vprof.analysis.fixes.edits import Source
from torch_vprof.analysis.fixes.rewrites import out_of_place
from torch_vprof.reports.prose.kinds import advise, kind_of
from torch_vprof.reports.terminal.text import render_findings


def program_with(folder, line, name="train.py"):
    setup = "import torch\nx = torch.randn(4, 3, requires_grad=True).sigmoid()\nloss = x.sum()\nd = {'h': x}"
    return script(folder, f"{setup}\n{line}\nloss.backward()\n", name)


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("x += 1", "Write `x = x + ...` instead of `x += ...` at train.py:5."),
        ("x **= 2", "`x = x ** ...`"),
        ("x *= 1 + 2", "`x = x * (...)`"),
        ("d['h'] /= 2", "`d['h'] = d['h'] / ...`"),
        ("x.clamp_(max=0.5)", "`x = x.clamp(...)`"),
        ("y = x.detach(); x.mul_(y)", "`x = x.mul(...)`"),
        ("é = 'é'; y = 1 + x.t().exp_()", "Call `exp` instead of `exp_`"),
        ("torch.tanh_(x)", "Call `tanh` instead of `tanh_`"),
        ("import torch as th; th.tanh_(x)", "Use a `.clone()` of the tensor"),
        ("low = 0.5; x.clamp_(low)", "`x = x.clamp(...)`"),
        ("from torch import tanh_; tanh_(x)", "Call `tanh` instead of `tanh_`"),
        ("x.zero_()", "`x = x.clone()`"),
        ("x[:, 0] = 0", "`x = x.clone()`"),
        ("row = [x]; row[0].mul_(2)", "Use a `.clone()` of the tensor"),
        ("x[0] *= 2", "`x = x.clone()`"),
        ("y = x.detach(); torch.ones(4, 3, out=y)", "Drop `out=y`"),
        ("torch.nn.ELU(inplace=True)(x)", "`inplace=False`"),
    ],
)
def test_advice_quotes_the_line(tmp_path, line, advice):
    finding = record_finding(tmp_path, program_with(tmp_path, line))
    assert advice in out_of_place(finding.example, Source.recorded).text() + advise(finding)

    # Python 3.10 gives no columns. The write must then be found in its whole line.
    frame, op = finding.write.frame, finding.onset.write_op
    bare = replace(frame, column=None, end_column=None, end_line=None)
    assert parse_write(bare, op) == parse_write(frame, op)


@pytest.mark.parametrize("method", ["copy_", "mul_"])
def test_a_method_on_a_line_of_its_own_does_not_write_its_argument(tmp_path, method):
    lines = f"other = torch.ones(4, 3)\n(\n    x\n    .{method}(other)\n)"
    advice = advise(record_finding(tmp_path, program_with(tmp_path, lines)))
    assert ".clone()" in advice
    assert "`other" not in advice
    assert "_()" not in advice


def edited_programs(folder, lines, columns):
    """The program under each edit that `vprof fix` would try. Python 3.10 records no columns."""
    setup = "import torch; from torch.utils.checkpoint import checkpoint as cp"
    tensors = "leaf, mask, other = torch.ones(3, requires_grad=True), torch.ones(3), torch.ones(3)"
    path = script(folder, f"{setup}\n{tensors}\n{lines}\ntorch.autograd.grad(loss, leaf)\n")
    trace = record_trace(folder, path)
    (evidence,) = trace.evidence

    def bare(moment):
        return moment._replace(stack=tuple(replace(f, column=None, end_column=None) for f in moment.stack))

    if not columns:
        evidence = replace(evidence, saved=bare(evidence.saved), write=bare(evidence.write))
    (finding,) = diagnose(replace(trace, evidence=(evidence,)))
    source = Source(str(path), path.read_text())
    remedies = kind_of(finding.example).remedies(finding, lambda f: source if f.file == source.file else None)
    return [source.edited(remedy.edits) for remedy in remedies if remedy.edits]


@pytest.mark.parametrize("columns", [True, False])
@pytest.mark.parametrize(
    ("lines", "right", "wrong"),
    [
        ("loss = (leaf * mask).sum()\nmask.zero_()", "(leaf * mask.clone()).sum()", []),
        ("mask += torch.mul(leaf, mask).exp()\nloss = mask.sum()", "mul(leaf, mask.clone()).exp()", []),
        ("loss = cp(abs, leaf, use_reentrant=True).sum(0)", "use_reentrant=False).sum(0)", []),
        ("loss = cp(abs, cp(abs, leaf, use_reentrant=False), use_reentrant=True).sum()", "False).sum()", []),
        # A clone of a write's target would take the write.
        (
            "loss = (leaf * mask.view(3).copy_(other)).sum()\nmask.zero_()",
            "copy_(other).clone()",
            ["mask.clone().view", "view(3).clone()"],
        ),
        ("h = leaf + 1\nloss = h.mul_(mask).sum()\nmask.zero_()", "mul_(mask.clone())", ["h.clone()"]),
        (
            "h = leaf.exp()\nloss = h.sum()\nd = {\n 'a': mask.add_(1),\n 'b': h.add_(1),\n}",
            "h.add(1)",
            ["mask.add(1)"],
        ),
        (
            "loss = (leaf * torch.nn.functional.relu(mask, inplace=True)).sum()\nmask.zero_()",
            "inplace=True).clone()",
            ["relu(mask.clone()"],
        ),
        (
            "h, self = leaf * 2, torch.nn.ModuleDict({'mse_': torch.nn.MSELoss()})\n"
            "loss = self.mse_(h, mask)\nh.detach().zero_()",
            "mse_(h.clone(), mask)",
            [],
        ),
        ("h = leaf.exp()\nloss = h.sum()\nprint(h.add_(1))", "print(h.add(1))", ["h = print"]),
        ("h = leaf.exp()\nloss = (\n h\n .copy_(other)\n .sum()\n)", "exp().clone()", ["other.clone()"]),
    ],
)
def test_an_edit_finds_its_operation_inside_a_statement(tmp_path, lines, right, wrong, columns):
    programs = edited_programs(tmp_path, lines, columns)
    assert any(right in program for program in programs)
    assert not [text for text in wrong for program in programs if text in program]


def test_a_statement_that_saves_and_writes(tmp_path):
    finding = record_finding(tmp_path, CASES / "column_assigned_from_itself.py")
    assert "Pass a `.clone()` of `out[:, 1]`" in advise(finding)


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.adapters, self.active = nn.ModuleList(nn.Linear(3, 3) for _ in range(2)), 0

    def forward(self, x):
        return x if self.active is None else x + self.adapters[self.active](x)


@pytest.mark.parametrize(
    ("layer", "switch", "start"),
    [
        (nn.Dropout, nn.Module.eval, "Call `eval()`"),
        (lambda: nn.BatchNorm1d(3), nn.Module.eval, "Call `eval()`"),
        (lambda: nn.TransformerEncoderLayer(3, 1, 8), nn.Module.eval, "Call `eval()`"),
        (Adapted, lambda layer: setattr(layer, "active", 1), "Switch an adapter"),
        (Adapted, lambda layer: setattr(layer, "active", None), "Switch an adapter"),
    ],
)
def test_a_switch_before_a_recomputation_is_named_and_moving_it_helps(tmp_path, layer, switch, start):
    def program(too_early=True):
        net = nn.Sequential(nn.Linear(3, 3), layer(), nn.Linear(3, 2), nn.Tanh())
        loss = checkpoint(net, torch.randn(4, 3, requires_grad=True), use_reentrant=False).sum()
        if too_early:
            switch(net[1])
        with suppress(CheckpointError) if too_early else nullcontext():
            loss.backward()

    advice = advise(record_finding(tmp_path, program))
    assert advice.startswith(start) and "use_cache" not in advice
    assert not record_job(tmp_path, lambda: program(too_early=False)).findings


def test_harmless_conflicts_get_their_own_fix(tmp_path):
    def disjoint():
        cache = torch.zeros(2, 3)
        loss = (gate() * cache[0]).sum()
        cache[1] = 1
        loss.backward()

    def equal():
        x = gate()
        x.clamp_(0, 1)
        x.sum().backward()

    assert "touched no saved element" in advise(record_finding(tmp_path, disjoint))
    assert "left the saved values equal" in advise(record_finding(tmp_path, equal))


def test_equal_saved_values_do_not_make_a_write_idle(tmp_path):
    def program():
        table = torch.ones(3, 3)
        loss = (gate() * table[0]).sum()
        table.triu_()
        loss.backward()

    text = " ".join(render_findings([record_finding(tmp_path, program)]).split())
    assert "written with equal" not in text and "equal values were written" not in text
    assert "Skip the write" not in text


@pytest.mark.parametrize("step", [False, True])
def test_retain_graph_is_advised_only_where_it_works(tmp_path, step):
    def program(retain_graph=False):
        model = nn.Linear(3, 2)
        out = model(gate())
        out.sum().backward(retain_graph=retain_graph)
        if step:
            torch.optim.SGD(model.parameters()).step()
        out.mean().backward()

    findings = record_job(tmp_path, program).findings
    assert {finding.kind for finding in findings} == {"freed_graph"}
    assert ("Do not pass `retain_graph=True`" in advise(findings[0])) == step
    assert "is right" not in advise(findings[0])
    retained = record_job(tmp_path, lambda: program(retain_graph=True)).findings
    assert [finding.kind for finding in retained] == ["conflict"] * step


@pytest.mark.parametrize("case", ["checkpoint_closure_shared_graph.py", "core_reentrant_grad.py"])
def test_reentrant_checkpoints(tmp_path, case):
    assert advise(record_finding(tmp_path, CASES / case)).startswith("Pass `use_reentrant=False`")


def test_nan_names_the_derivative_at_fault(tmp_path):
    def program():
        (torch.zeros(3, requires_grad=True).sqrt() * 0).sum().backward()

    finding = record_finding(tmp_path, program, nan=True)
    assert (finding.kind, finding.cause) == ("nan", None)
    assert "infinite at 0" in advise(finding)


@pytest.mark.parametrize("epsilon", [0, 1e-8], ids=["faulty", "as advised"])
def test_nan_from_an_infinite_gradient_points_past_its_node(epsilon, tmp_path):
    def program():
        (torch.zeros(2, requires_grad=True).square().sum() + epsilon).sqrt().backward()

    advice = [advise(finding) for finding in record_job(tmp_path, program, nan=True).findings]
    assert ["was given an infinite gradient" in each for each in advice] == [True] * (epsilon == 0)


def test_nan_from_a_node_without_saves_says_that_its_line_is_a_neighbours(tmp_path):
    def program():
        x = torch.ones(1, requires_grad=True).exp()
        x.expand(2).backward(torch.tensor([float("inf"), -float("inf")]))

    assert "nearest neighbour" in advise(record_finding(tmp_path, program, nan=True))


def test_deep_says_that_the_writer_is_unknown(tmp_path):
    def program():
        x = gate()
        x.detach().numpy()[:] = 0
        x.sum().backward()

    finding = record_finding(tmp_path, program, deep=True)
    assert (finding.kind, finding.cause, finding.write.stack) == ("silent", "unknown", ())
    assert "writer is unknown" in advise(finding)


def test_ddp_option_follows_the_version_in_the_trace(tmp_path, monkeypatch):
    def program():
        model = DistributedDataParallel(nn.BatchNorm1d(3)).eval()
        (model(gate()) + model(gate())).sum().backward()

    # Recent releases hide the broadcast from the version counter, and one rank alone changes no value.
    monkeypatch.setattr(torch.autograd, "_unsafe_preserve_version_counter", nullcontext, raising=False)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        trace = record_trace(tmp_path, program)
    finally:
        gc.collect()  # DDP must not outlive its group
        dist.destroy_process_group()
    options = {}
    for version in ("2.10.0", "2.12.1+cu128", "2.13.0a0+git1", "3.0"):
        (finding,) = diagnose(replace(trace, identity=replace(trace.identity, torch=version)))
        options[version] = re.search(r"`(\w+)=False`", advise(finding))[1]
    assert list(options.values()) == ["broadcast_buffers"] * 2 + ["forward_sync_buffers"] * 2
