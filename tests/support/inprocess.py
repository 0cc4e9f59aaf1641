"""Record a program in this process and analyse its trace, or compare it with an unrecorded run."""

import runpy
from dataclasses import replace

import torch

import torch_vprof
from support.tags import results
from torch_vprof.analysis.findings.diagnose import judge
from torch_vprof.analysis.findings.merge import merge
from torch_vprof.analysis.job.job import Job, Member
from torch_vprof.analysis.job.load import load_job
from torch_vprof.trace.reader import read_trace

AUTOGRAD_ERRORS = ("modified by an inplace operation", "a second time", "use_reentrant=True")


def record_job(folder, program, **options):
    """Run a function, or the file at a path, to its end or to one of the errors that we explain."""
    path = folder / f"{len(list(folder.glob('*.bin')))}.bin"
    torch.manual_seed(0)
    with torch_vprof.record(path, **options):
        try:
            program() if callable(program) else runpy.run_path(str(program))
        except RuntimeError as error:
            if not any(message in str(error) for message in AUTOGRAD_ERRORS):
                raise
    return load_sound(path)


def load_sound(path):
    job = load_job([path], check_rings=True)
    assert [trace.reason for trace in job.traces if trace.status == "damaged"] == []
    return job


def record_trace(folder, program):
    """The trace with all its evidence, which a job does not keep."""
    return read_trace(record_job(folder, program).traces[0].path)


def record_finding(folder, program, **options):
    (finding,) = record_job(folder, program, **options).findings
    return finding


def source(location):
    return location.frame.source[0].strip()


def cloning_saves():
    """Under this, backward gives the true gradient whatever is overwritten."""
    return torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach().clone(), lambda copy: copy)


def gate():
    """A tensor that its own backward node has saved."""
    return torch.randn(4, 3, requires_grad=True).sigmoid()


def as_rank(trace, rank, world_size, **changes):
    return replace(trace, identity=replace(trace.identity, rank=rank, world_size=world_size), **changes)


def diagnose(trace):
    """The findings of a trace, with each record judged by itself."""
    return merge(filter(None, (judge(evidence, trace.identity) for evidence in trace.evidence)))


def job_of(traces, **fields):
    members = tuple(Member(trace, tuple(diagnose(trace))) for trace in traces)
    findings = tuple(merge(finding for member in members for finding in member.findings))
    return Job(members, findings, world_size=traces[0].identity.world_size, **fields)


def train(model, loss_of, steps=2, optimizer=torch.optim.AdamW, **options):
    """Return every loss, and the final weights and buffers."""
    stepper = optimizer(model.parameters(), lr=1e-3, **options)
    losses = []
    for _ in range(steps):
        stepper.zero_grad()
        loss = loss_of(model)
        loss.backward()
        stepper.step()
        losses.append(loss.detach())
    return [*losses, *model.state_dict().values()]


def assert_unchanged(recording, program):
    """The results are bit-identical, and the recorder has found nothing and copied nothing."""
    torch.manual_seed(0)
    plain = [*program(), torch.get_rng_state()]
    torch.manual_seed(0)
    with recording:
        recorded = [*program(), torch.get_rng_state()]
    torch.testing.assert_close(recorded, plain, rtol=0, atol=0)
    report = results(recording)
    (trace,) = report["ranks"]
    assert (report["findings"], trace["copies"], trace["unchecked"]) == ([], 0, 0)
    assert trace["events"] > 0
