"""Where a library lies between the user's line and torch: which line is named, and what a pattern hides."""

import runpy

import pytest
import torch
import torch.distributed as dist

from support.inprocess import gate, record_finding, record_job, source
from support.processes import script
from torch_vprof.analysis.findings.suppress import split
from torch_vprof.reports.prose.kinds import advise, first_remedy

LIBRARY = """
class Pipeline:
    def __init__(self, model, optimizer):
        self.model, self.optimizer = model, optimizer

    def step(self, batch):
        losses = [self.model(batch).sum() for _ in range(2)]
        for loss in losses:
            loss.backward()
            self.optimizer.step()

    def average(self):
        self.model.weight.data.mul_(0.5)

def halve(x):
    x /= 2

def run(x, hook):
    hidden = x.exp()
    hook(hidden)
    return hidden
"""


@pytest.fixture
def library(tmp_path):
    folder = tmp_path / "site-packages" / "trainer"
    folder.mkdir(parents=True)
    return runpy.run_path(str(script(folder, LIBRARY, "engine.py")))


def line_of(location):
    return f"test_libraries.py:{location.own.line}"


def test_what_a_library_itself_does_can_be_suppressed(tmp_path, library):
    model = torch.nn.Linear(3, 2)
    pipeline = library["Pipeline"](model, torch.optim.SGD(model.parameters()))

    def averaged():
        loss = model(gate()).sum()
        pipeline.average()
        loss.backward()

    for program in (averaged, lambda: pipeline.step(torch.ones(3, requires_grad=True))):
        finding = record_finding(tmp_path, program)
        assert split([finding], ["trainer"]) == ([], [finding])


def test_a_fix_in_the_users_code_comes_before_one_in_a_library(tmp_path, library):
    def program():
        x = torch.ones(3, requires_grad=True).exp()
        library["halve"](x)
        x.sum().backward()

    finding = record_finding(tmp_path, program)
    first, _, rest = advise(finding).partition(". ")
    assert first == f"Add `.clone()` to the result of the operation at {line_of(finding.saved)}"
    assert "engine.py" not in rest


def test_a_hook_that_runs_inside_the_librarys_call_is_mended_in_the_hook(tmp_path, library):
    def hook(hidden):
        hidden.clamp_(max=1)

    finding = record_finding(tmp_path, lambda: library["run"](gate(), hook).sum().backward())
    # `hidden = hidden.clamp(...)` would assign a variable that nothing reads.
    assert advise(finding).startswith("Return or store a new tensor") and not first_remedy(finding).edits
    assert line_of(finding.write) in advise(finding)


def test_a_fault_within_a_library_gets_advice_for_the_users_own_line(tmp_path, library):
    model = torch.nn.Linear(3, 2)
    pipeline = library["Pipeline"](model, torch.optim.SGD(model.parameters()))
    finding = record_finding(tmp_path, lambda: pipeline.step(torch.ones(3, requires_grad=True)))
    assert "saved_tensors_hooks" in advise(finding) and line_of(finding.saved) in advise(finding)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
        assert not record_job(tmp_path, lambda: pipeline.step(torch.ones(3, requires_grad=True))).findings


@pytest.mark.filterwarnings("ignore")
def test_a_deprecation_wrapper_is_not_the_line(tmp_path):
    def program():
        gathered = torch.zeros(3)
        loss = (gate() * gathered).sum()
        dist.all_gather_into_tensor(gathered, torch.ones(3))
        loss.backward()

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        finding = record_finding(tmp_path, program)
    finally:
        dist.destroy_process_group()
    assert source(finding.write).startswith("dist.all_gather_into_tensor")
    assert advise(finding).startswith(f"Give the collective at {line_of(finding.write)}")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["conflict", "freed_graph"])
def test_a_bug_in_a_training_step_is_the_users(tmp_path, kind):
    lightning = pytest.importorskip("lightning")

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.layer = torch.nn.Linear(3, 2)

        def training_step(self, batch):
            loss = self.layer(gate()).sum()
            self.manual_backward(loss, retain_graph=kind == "conflict")
            self.optimizers().step()
            self.manual_backward(loss)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    trainer = lightning.Trainer(accelerator="cpu", max_steps=1, barebones=True, default_root_dir=tmp_path)
    findings = list(record_job(tmp_path, lambda: trainer.fit(Model(), [torch.ones(3)])).findings)
    assert {finding.kind for finding in findings} == {kind}
    assert split(findings, ["lightning"]) == (findings, [])
    assert split(findings, ["training_step"]) == ([], findings)
    for finding in findings:
        assert advise(finding).count(".py:") == advise(finding).count("test_libraries.py:")
        assert kind != "conflict" or f"`step()` at {line_of(finding.write)}" in advise(finding)


@pytest.mark.filterwarnings("ignore")
def test_a_bug_in_a_loop_over_fabrics_wrappers_is_the_users(tmp_path):
    fabric = pytest.importorskip("lightning").Fabric(accelerator="cpu")
    layer = torch.nn.Linear(3, 2)
    model, optimizer = fabric.setup(layer, torch.optim.SGD(layer.parameters()))

    def program():
        loss = model(gate()).sum()
        fabric.backward(loss, retain_graph=True)
        optimizer.step()
        fabric.backward(loss)

    finding = record_finding(tmp_path, program)
    assert split([finding], ["lightning"]) == ([finding], [])
