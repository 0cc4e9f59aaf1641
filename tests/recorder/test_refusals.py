"""Writes that PyTorch refuses, and saves whose memory was freed."""

import runpy
import sys

import pytest
import torch
from torch import nn

import torch_vprof
from support.inprocess import load_sound, source
from support.processes import vprof
from torch_vprof.reports.prose.kinds import advise, headline


class Same(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class Doubles(Same):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)


def failure(folder, program):
    """The job of a program whose error leaves the recording, and that error."""
    with pytest.raises(RuntimeError) as caught, torch_vprof.record(folder / "trace.bin"):
        program() if callable(program) else runpy.run_path(str(program), {"Same": Same, "Doubles": Doubles})
    return load_sound(folder / "trace.bin"), caught.value


def script(folder, *lines):
    start = ["import torch", "from torch import nn", "w = torch.ones(4, 2, requires_grad=True)", "h = w * 2"]
    (folder / "program.py").write_text("\n".join([*start, *lines, "(x * w.sum()).sum().backward()", ""]))
    return folder / "program.py"


# The line that makes it, lines in between, the write, why it is refused, and the write as the advice has it.
REFUSED = {
    "factory": ("x = torch.zeros(2, requires_grad=True)", "", "x += 1", "leaf", "x = x + ..."),
    "method": ("x = h.detach().requires_grad_()", "", "x.mul_(2)", "leaf", "x = x.mul(...)"),
    "parameter": ("x = nn.Parameter(torch.ones(2))", "", "x[0] = 1", "view_of_leaf", "x = x.clone()"),
    "view of a leaf": (
        "y = torch.ones(4).requires_grad_()",
        "x = y[1:]",
        "x -= 1",
        "view_of_leaf",
        "x = x - ...",
    ),
    "split": ("x, _ = h.split(2)", "y, _ = h.split(2)", "x *= 2", "several_views", "x = x * ..."),
    "unbind": ("rows = h.unbind()", "x = rows[1][:1]", "x[0] = 0", "several_views", "x = x.clone()"),
    "split of data": ("x, _ = torch.ones(8, 2).chunk(2)", "", "x[:] = h", "several_views", "x = x.clone()"),
    "function": ("y = Same.apply(h)", "x = y.t()", "x += 1", "function", "x = x + ..."),
    "no_grad": ("with torch.no_grad(): x = h[:2]", "", "x[0] = w[0]", "no_grad", "x = x.clone()"),
    "inference": ("with torch.inference_mode(): x = h[:2]", "", "x += w[0]", "inference_mode", "x = x + ..."),
}


@pytest.mark.parametrize(("made", "between", "write", "reason", "advice"), REFUSED.values(), ids=REFUSED)
def test_a_refused_write_names_where_its_target_was_made(tmp_path, made, between, write, reason, advice):
    job, error = failure(tmp_path, script(tmp_path, made, between, write))
    (finding,) = job.findings
    evidence = finding.example.evidence
    assert (finding.kind, evidence.refused, finding.count) == ("forbidden_write", reason, 1)
    assert (source(finding.saved), source(finding.write), evidence.approximate) == (made, write, False)
    assert made in error.__notes__[0] and f"`{advice}`" in advise(finding)
    assert job.traces[0].blind_spots == ()

    followed = advice.replace("...", write.rpartition(" ")[2] if " " in write else "2")
    program = script(tmp_path, made, between, followed, write if "clone" in advice else "")
    assert runpy.run_path(str(program), {"Same": Same})["w"].grad is not None


def test_a_function_that_marks_a_leaf_dirty(tmp_path):
    job, _ = failure(tmp_path, script(tmp_path, "x = Doubles.apply(w)"))
    (finding,) = job.findings
    assert "requires_grad=True" in source(finding.saved) and source(finding.write) == "x = Doubles.apply(w)"


def test_an_update_of_a_parameter_from_before_the_recording(tmp_path):
    net = nn.Sequential(nn.Linear(2, 2))

    def program():
        net(torch.ones(2)).sum().backward()
        net[0].weight -= 0.1 * net[0].weight.grad

    (finding,) = failure(tmp_path, program)[0].findings
    assert headline(finding) == "PyTorch refused a write to parameter 0.weight"
    assert finding.saved.stack == () and "Put `with torch.no_grad():` around" in advise(finding)


def test_an_error_that_is_caught_is_no_finding(tmp_path):
    def program():
        w = torch.ones(2, requires_grad=True)
        with pytest.raises(RuntimeError):
            w.add_(1)
        raise RuntimeError("something else")

    job, error = failure(tmp_path, program)
    assert job.findings == () and not hasattr(error, "__notes__")
    assert [(spot.reason, spot.count) for spot in job.traces[0].blind_spots] == [("caught_error", 1)]


def test_an_error_that_a_framework_wraps_is_one(tmp_path):
    def program():
        try:
            torch.ones(2, requires_grad=True).add_(1)
        except RuntimeError as error:
            raise RuntimeError("the step failed") from error

    assert [finding.kind for finding in failure(tmp_path, program)[0].findings] == ["forbidden_write"]


def test_an_error_while_compiling_is_a_finding_only_if_it_ends_the_program(tmp_path):
    def step(x):
        first, _ = (x * 2).chunk(2)
        first += 1
        return first

    def program():
        torch.compile(step, backend="aot_eager")(torch.ones(4, requires_grad=True))

    assert [finding.kind for finding in failure(tmp_path, program)[0].findings] == ["forbidden_write"]
    with torch_vprof.record(tmp_path / "caught.bin"), pytest.raises(RuntimeError):
        program()
    assert load_sound(tmp_path / "caught.bin").findings == ()


def freed_weight(refill):
    x, weight = torch.ones(2, 3, requires_grad=True), torch.ones(3, 3, requires_grad=True)
    loss = (x @ weight).sum()
    storage = weight.untyped_storage()
    storage.resize_(0)
    if refill:
        storage.resize_(36)
        weight.data.fill_(1)
        loss.backward(retain_graph=True)
        weight.untyped_storage().resize_(0)
    loss.backward()


@pytest.mark.parametrize(("refill", "freed"), [(False, "storage."), (True, "weight.untyped_storage().")])
def test_a_freed_save_names_the_last_call_that_freed_it(tmp_path, refill, freed):
    job, error = failure(tmp_path, lambda: freed_weight(refill))
    (finding,) = job.findings
    assert (finding.kind, finding.count, finding.raised) == ("freed_storage", 1, True)
    assert (source(finding.saved), source(finding.write)) == (
        "loss = (x @ weight).sum()",
        f"{freed}resize_(0)",
    )
    assert "freed_storage" in error.__notes__[0]


def test_a_freed_save_whose_values_are_not_used_is_no_finding(tmp_path):
    class Gathers(Same):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            return gradient.expand_as(ctx.saved_tensors[0])

    with torch_vprof.record(tmp_path / "trace.bin"):
        for forward in (Gathers.apply, lambda x: x.gather(0, torch.tensor([1]))):
            hidden = torch.ones(3, requires_grad=True) + 1
            loss = forward(hidden).sum()
            hidden.untyped_storage().resize_(0)
            loss.backward()
    job = load_sound(tmp_path / "trace.bin")
    assert (job.findings, job.traces[0].blind_spots) == ((), ())


def test_a_freed_save_that_kills_the_process(tmp_path):
    program = script(tmp_path, "x = h * w", "h.untyped_storage().resize_(0)")
    assert vprof(tmp_path, "run", "-o", "trace.bin", "--", sys.executable, program).returncode != 0
    (finding,) = load_sound(tmp_path / "trace.bin").findings
    assert (finding.kind, source(finding.saved)) == ("freed_storage", "x = h * w")
