"""Record a program in this process and analyse its trace."""

import runpy
from dataclasses import replace

import torch

import torch_vprof
from torch_vprof.analysis.diagnose import diagnose
from torch_vprof.analysis.job import Job, Member
from torch_vprof.analysis.load import load_job
from torch_vprof.analysis.merge import merge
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
    return load_job([path])


def record_trace(folder, program):
    """The trace with all its evidence, which a job does not keep."""
    return read_trace(record_job(folder, program).traces[0].path)


def only_finding(folder, program, **options):
    (finding,) = record_job(folder, program, **options).findings
    return finding


def source(place):
    return place.frame.source[0].strip()


def gate():
    """A tensor that its own backward node has saved."""
    return torch.randn(4, 3, requires_grad=True).sigmoid()


def as_rank(trace, rank, world_size, **changes):
    return replace(trace, identity=replace(trace.identity, rank=rank, world_size=world_size), **changes)


def job_of(traces, **fields):
    members = tuple(Member(trace, tuple(diagnose(trace))) for trace in traces)
    findings = tuple(merge(finding for member in members for finding in member.findings))
    return Job(members, findings, world_size=traces[0].identity.world_size, **fields)
