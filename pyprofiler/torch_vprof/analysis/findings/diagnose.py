"""From one record of evidence to its finding."""

from dataclasses import replace

from torch_vprof import torch_facts
from torch_vprof.analysis.findings.causes import find_cause
from torch_vprof.analysis.findings.example import Example, compares_outputs
from torch_vprof.analysis.findings.faults import is_fault
from torch_vprof.analysis.findings.finding import Finding, Repairs, Share
from torch_vprof.analysis.findings.handlers import without_handlers
from torch_vprof.analysis.findings.locations import locate
from torch_vprof.analysis.findings.stacks import Stack, recomputation, replayed_at, runs
from torch_vprof.trace.model import Evidence, Identity

# A kernel's own lines run only in Triton's interpreter. On a device there is only the launching line.
_KERNEL_LAUNCHER = "/triton/runtime/"
_KINDS_WITH_A_WRITER = ("conflict", "silent", "shared_gradient", "forbidden_write", "stale_cast")


def judge(evidence: Evidence, identity: Identity) -> Finding | None:
    """The verdict, cause and locations must not depend on the numbers that `trace/summaries.py` cuts out."""
    if not is_fault(evidence):
        return None
    saved, write = _forward_stacks(evidence)
    cause = find_cause(evidence) if evidence.kind in _KINDS_WITH_A_WRITER else None
    return Finding(
        Example(
            evidence, cause, locate(without_handlers(saved)), locate(write), identity.rank, identity.torch
        ),
        (Share(identity.rank, evidence.count, evidence.first_step, evidence.last_step),),
        (evidence.tensor,) if evidence.tensor else (),
        (evidence.saved.module,) if evidence.saved.module else (),
        (evidence.write.module,) if evidence.write.module else (),
        evidence.raised,
        Repairs.of(evidence),
    )


def _forward_stacks(evidence: Evidence) -> tuple[Stack, Stack]:
    """Give the stacks of the save and the write as they would be in the forward pass.

    A checkpoint runs its function again inside backward. A stack recorded then starts at `backward()`, which
    does not tell the user which `checkpoint` call is meant.
    """
    saved, write = evidence.saved.stack, evidence.write.stack
    if evidence.kind == "recompute_mismatch":
        return saved, saved if compares_outputs(evidence) else _checkpoint_call(saved)
    if evidence.cached and evidence.other:
        return _checkpoint_call(evidence.other.stack) + (recomputation(saved) or ()), write
    if evidence.traced:
        write = _whole_line(_launch(write))
    if evidence.checkpoint is not None and evidence.checkpoint.stack:
        inside = recomputation(saved)
        if inside is not None:
            saved = evidence.checkpoint.stack + inside
    if evidence.checkpoint is not None or evidence.recomputed:
        write = replayed_at(write, saved)
    return saved, write


def _checkpoint_call(stack: Stack) -> Stack:
    calls = [index for index, frame in enumerate(stack) if runs(frame, torch_facts.CHECKPOINT)]
    return stack[: calls[-1] + 1] if calls else stack


def _launch(stack: Stack) -> Stack:
    return stack[: next((at for at, frame in enumerate(stack) if _KERNEL_LAUNCHER in frame.file), len(stack))]


def _whole_line(stack: Stack) -> Stack:
    """A search knows the line that wrote, but not the expression."""
    return (*stack[:-1], *(replace(frame, column=None, end_column=None) for frame in stack[-1:]))
