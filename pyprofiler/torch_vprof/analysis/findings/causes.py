"""Classifies a write by what made it, such as an optimizer or DDP. docs/findings.md defines each cause."""

import re
from itertools import pairwise
from typing import NamedTuple

from torch_vprof import torch_facts
from torch_vprof.analysis.findings.handlers import without_handlers, without_passing_handlers
from torch_vprof.analysis.findings.stacks import (
    Stack,
    compiled_call,
    generated_as_torch,
    is_program,
    passes_through,
    per_stack,
    runs,
    through_graph,
)
from torch_vprof.analysis.findings.syntax import parse_write
from torch_vprof.trace.model import Evidence, Frame

# The first that applies is the cause.
CAUSES = (
    "ddp_buffer_broadcast",
    "collective",
    "optimizer_step",
    "parameter_update",
    "buffer_update",
    "custom_function",
    "raw_write",
    "inplace_activation",
    "index_assignment",
    "inplace_operator",
    "unreduced_gradient",  # these two are only of replicas; see drift.py
    "gradient_update",
    "unknown",
)

_STORES = frozenset(operator.text for operator in torch_facts.SUBSCRIPT_STORE_OPERATORS)
_COLLECTIVE_NAMESPACES = tuple(namespace.text for namespace in torch_facts.COLLECTIVE_NAMESPACES)
_CLOSURE_CALL = re.compile(rf"{torch_facts.OPTIMIZER_CLOSURE.text}\w*\(")


class _Writer(NamedTuple):
    """What a write's stack says about it."""

    buffer_sync: bool
    collective: bool
    optimizer: bool
    custom_operator: bool
    compiled: bool
    only_call: bool  # the line inside the compiled graph is unknown
    inplace_flag: bool
    line: Frame | None


def find_cause(evidence: Evidence) -> str:
    stack, op = evidence.write.stack, evidence.write.op
    if not stack and op is None:
        return "unknown"
    writer = _writer(stack)
    if writer.buffer_sync:
        return "ddp_buffer_broadcast"
    if writer.collective or (op and op.startswith(_COLLECTIVE_NAMESPACES)):
        return "collective"
    if writer.optimizer:
        return "optimizer_step"
    owner = evidence.tensor.owner if evidence.tensor and not evidence.lent else None
    if owner == "parameter":
        return "parameter_update"
    if owner == "buffer":
        return "buffer_update"
    if evidence.traced:
        return "custom_function" if writer.custom_operator else "raw_write"
    if writer.only_call:
        return "inplace_operator"
    if not writer.compiled and _is_custom(evidence, writer):
        return "custom_function"
    if writer.inplace_flag:
        return "inplace_activation"
    return "index_assignment" if stores_into_tensor(evidence) else "inplace_operator"


def is_optimizer_step(stack: Stack) -> bool:
    return _writer(stack).optimizer


def stores_into_tensor(evidence: Evidence) -> bool:
    """Tell whether the write is known to be part of an assignment to `x[...]` where `x` is a tensor.

    `x[i] -= y` is the same code for a list or a dict. It first writes to the item, and then stores the item
    back. Only a tensor makes a second write of that store.
    """
    line = _writer(evidence.write.stack).line
    if line is None or not line.subscript:
        return False
    write = parse_write(line, evidence.write.op)
    if evidence.write.op in _STORES or (write and (write.sliced or write.form == "assignment")):
        return True
    stores = (_writer(later.stack).line for later in evidence.later[:1] if later.op in _STORES)
    return any(
        store
        and store.subscript
        and (store.file, store.line, store.column) == (line.file, line.line, line.column)
        for store in stores
    )


def _is_librarys(op: str) -> bool:
    return "::" in op and not op.startswith(torch_facts.OWN_NAMESPACE.text)


def _is_custom(evidence: Evidence, writer: _Writer) -> bool:
    op = evidence.write.op
    if evidence.refused and op is None and evidence.use is None:  # before any operator ran
        return writer.custom_operator or runs(evidence.write.stack[-1], torch_facts.CUSTOM_FUNCTION_APPLY)
    if op is None or writer.custom_operator or _is_librarys(op):
        return True
    # A custom Function that writes with ordinary operators leaves two records: the operator's write, and then
    # a version bump with no operator, when `apply` handles `mark_dirty`. That bump happens in a caller of the
    # write, so its stack is a prefix of the write's.
    stack = without_passing_handlers(evidence.write.stack)
    bumps = (without_passing_handlers(later.stack) for later in evidence.later if later.op is None)
    return any(0 < len(bump) < len(stack) and bump == stack[: len(bump)] for bump in bumps)


@per_stack
def _writer(stack: Stack) -> _Writer:
    inside = through_graph(stack)
    stack = inside or stack
    only_call = not inside and compiled_call(stack) is not None
    # A handler's line that runs inside `step` is not the optimizer's closure.
    optimizer = _in_optimizer_step(generated_as_torch(without_handlers(stack)))
    stack = generated_as_torch(without_passing_handlers(stack))
    line = max((index for index, frame in enumerate(stack) if is_program(frame)), default=0)
    return _Writer(
        buffer_sync=passes_through(stack, torch_facts.DDP_BUFFER_SYNC),
        collective=passes_through(stack[line:], *torch_facts.COLLECTIVES),
        optimizer=optimizer,
        custom_operator=_in_custom_operator(stack),
        compiled=bool(inside) or only_call,
        only_call=only_call,
        inplace_flag=any(_has_inplace_flag(frame) for frame in stack[line:]),
        line=stack[line] if stack else None,
    )


def _has_inplace_flag(frame: Frame) -> bool:
    return frame.takes_inplace or any(torch_facts.INPLACE_ATTRIBUTE.text in line for line in frame.source)


def _in_custom_operator(stack: Stack) -> bool:
    """An operator is running whose kernel is Python code."""
    return any(
        runs(frame, torch_facts.OPERATOR_CALL) and is_program(callee) for frame, callee in pairwise(stack)
    ) or passes_through(stack, torch_facts.CUSTOM_OPERATOR)


def _in_optimizer_step(stack: Stack) -> bool:
    """Inside the innermost `step`, and not in the closure that runs the user's forward and backward."""
    for index in reversed(range(len(stack))):
        frame = stack[index]
        if runs(frame, torch_facts.OPTIMIZER_STEP) and not runs(frame, torch_facts.LR_SCHEDULER):
            # torch's own optimizers leave torch only to call the closure.
            return not any(is_program(callee) for callee in stack[index + 1 :])
        if runs(frame, torch_facts.OPTIMIZER_STEP_WRAPPER):
            return not _runs_closure(stack[index + 1 :])
    return False


def _runs_closure(frames: Stack) -> bool:
    return (
        any(torch_facts.OPTIMIZER_CLOSURE.text in frame.function for frame in frames)
        or passes_through(frames, torch_facts.BACKWARD_CALL, torch_facts.MODULE_CALL)
        or any(_CLOSURE_CALL.search(line) for frame in frames[:-1] for line in frame.source)
    )
