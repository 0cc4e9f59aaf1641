"""Which lines a finding names, what counts as one finding, and what counts as none."""

import pickle
import random
import sys

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from support.inprocess import as_rank, diagnose, gate, record_finding, record_job, record_trace, source
from support.processes import run
from torch_vprof.analysis.findings.merge import merge
from torch_vprof.reports.data.findings_json import finding_to_dict
from torch_vprof.reports.prose.kinds import advise
from torch_vprof.reports.terminal.text import render_findings


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(3)

    def forward(self, x):
        x += self.norm(x)
        return x


def twelve_blocks():
    nn.Sequential(*(Block() for _ in range(12)))(gate() * 2).sum().backward()


def test_layers_with_one_bug_are_one_finding(tmp_path):
    finding = record_finding(tmp_path, twelve_blocks)
    assert finding.saved_modules == tuple(f"{index}.norm" for index in range(12))
    assert (finding.count, finding.raised, finding.onset.write_op) == (12, True, "aten::add_")
    assert source(finding.saved) == source(finding.write) == "x += self.norm(x)"
    assert "12 times, in {0..11}.norm" in render_findings([finding])


def test_merging_ranks_does_not_depend_on_their_order(tmp_path):
    trace = record_trace(tmp_path, twelve_blocks)
    findings = [finding for rank in (0, 1, 1, 5) for finding in diagnose(as_rank(trace, rank, 8))]
    (merged,) = merge(findings)
    assert [(share.rank, share.occurrences) for share in merged.shares] == [(0, 12), (1, 24), (5, 12)]
    random.Random(0).shuffle(findings)
    assert merge(pickle.loads(pickle.dumps(findings))) == [merged]


def test_json_has_the_promised_fields(tmp_path):
    found = finding_to_dict(record_finding(tmp_path, twelve_blocks))
    assert found["tensors"] == [{"name": None, "shape": [4, 3], "dtype": "float32", "device": "cpu"}]
    assert (found["ranks"], found["count"], found["first_step"], found["last_step"]) == ([0], 12, 0, 0)
    assert (found["saved"]["node"], found["saved"]["role"]) == ("NativeLayerNormBackward0", "input")
    assert found["write"]["version"] == found["saved"]["version"] + 1
    line = Block.forward.__code__.co_firstlineno + 1
    assert found["write"]["stack"][-1] == {"file": __file__, "line": line, "function": "forward"}


def test_a_harmful_occurrence_outranks_a_harmless_one(tmp_path):
    def program():
        for factor in (1, 2):
            x = gate()
            x.mul_(factor)
            with pytest.raises(RuntimeError):
                x.sum().backward()

    finding = record_finding(tmp_path, program)
    assert (finding.count, finding.first_step, finding.last_step) == (2, 0, 1)
    assert "equal" not in advise(finding)


@pytest.mark.parametrize("input_needs_grad", [False, True])
def test_a_changed_weight_matters_only_for_the_gradient_of_the_input(tmp_path, input_needs_grad):
    def program():
        conv = nn.Conv1d(1, 2, 2)
        loss = conv(torch.randn(1, 1, 4, requires_grad=input_needs_grad)).sum()
        conv.weight.data.zero_()
        loss.backward()

    assert len(record_job(tmp_path, program).findings) == input_needs_grad


@pytest.mark.parametrize("wanted", [0, 1])
def test_one_line_that_changes_both_factors(tmp_path, wanted):
    def program():
        factors = torch.randn(3, requires_grad=True), torch.randn(3, requires_grad=True)
        loss = (factors[0] * factors[1]).sum()
        for factor in factors:
            factor.data.zero_()
        torch.autograd.grad(loss, factors[wanted])

    finding = record_finding(tmp_path, program)
    assert (finding.count, finding.example.evidence.role) == (1, ["other", "self"][wanted])


def test_a_reentrant_recomputations_save_is_shown_under_its_checkpoint_call(tmp_path):
    def program():
        layer = nn.Linear(3, 1)
        out = checkpoint(layer, gate(), use_reentrant=True)
        with torch.no_grad():
            layer.weight.add_(1)
        out.sum().backward()

    finding = record_finding(tmp_path, program)
    assert source(finding.saved).startswith("out = checkpoint(")
    assert finding.saved.stack[-1].file.endswith("linear.py")


def test_a_replayed_write_is_shown_under_its_checkpoint_call(tmp_path):
    def program():
        layers = nn.Sequential(nn.Sigmoid(), nn.SiLU(inplace=True), nn.Linear(3, 1))
        out = checkpoint(layers, gate(), use_reentrant=False)
        out.sum().backward()

    finding = record_finding(tmp_path, program)
    assert source(finding.saved).startswith("out = checkpoint(")
    assert source(finding.write).startswith("out = checkpoint(")
    assert finding.cause == "inplace_activation"


def sine_then_eager(x):
    y = x.sin()
    torch._dynamo.graph_break()
    return eager_exp(y)


@torch.compiler.disable
def eager_exp(y):
    return y.exp()


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_compiled_save_is_told_from_one_of_eager_code(tmp_path, backend):
    def program(spoil_input):
        x = gate().clone()
        out = torch.compile(sine_then_eager, backend=backend)(x)
        (x if spoil_input else out).add_(1)
        out.sum().backward()

    torch.compiler.reset()
    compiled = record_finding(tmp_path, lambda: program(spoil_input=True))
    eager = record_finding(tmp_path, lambda: program(spoil_input=False))
    # Dynamo's own backend runs the graph as it was captured, and only the call is known there.
    line = "y = x.sin()" if backend == "aot_eager" else "out = torch.compile("
    assert compiled.saved.compiled and source(compiled.saved).startswith(line)
    assert "compiled" in render_findings([compiled])
    assert (eager.saved.compiled, source(eager.saved)) == (False, "return y.exp()")


def double(x):
    x.mul_(2)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_compiled_write_is_blamed_on_its_line_or_else_on_the_call(tmp_path, backend):
    def program():
        torch.compiler.reset()
        x = gate()
        torch.compile(double, backend=backend)(x.detach())
        x.sum().backward()

    finding = record_finding(tmp_path, program)
    assert source(finding.write).startswith("x.mul_(2)" if backend == "aot_eager" else "torch.compile(double")
    assert (finding.cause, finding.write.compiled) == ("inplace_operator", True)
    assert advise(finding).startswith("Add `.clone()` to the result")


def test_code_that_fx_generated_is_not_the_users(tmp_path):
    def program():
        traced = torch.fx.symbolic_trace(nn.Sequential(nn.Sigmoid(), nn.ReLU(inplace=True)))
        traced(gate()).sum().backward()

    finding = record_finding(tmp_path, program)
    assert source(finding.saved) == source(finding.write) == "traced(gate()).sum().backward()"


def test_diagnosis_imports_no_heavy_package(tmp_path):
    program = (
        "import sys, torch_vprof.analysis.findings.diagnose, torch_vprof.analysis.findings.suppress;"
        "import torch_vprof.reports.terminal.text;"
        "print(sorted(sys.modules.keys() & {'torch', 'numpy', 'pandas'}))"
    )
    assert run([sys.executable, "-c", program], tmp_path).stdout == "[]\n"
