"""Turns a stack as the interpreter ran it into the stack that the user wrote."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import wraps
from itertools import dropwhile, pairwise, takewhile
from typing import TypeVar

from torch_vprof import torch_facts
from torch_vprof.analysis.findings.syntax import forwards_arguments
from torch_vprof.trace.format import GRAPH_BOUNDARY_FILE
from torch_vprof.trace.model import Frame

Stack = tuple[Frame, ...]
T = TypeVar("T")

PROGRAM = ("user", "library")  # the origins of frames that are neither torch's nor Python's own

_REMEMBERED_STACKS = 1 << 14
_GRAPH_STARTS = (torch_facts.DYNAMO_DISABLED, torch_facts.DYNAMO_CONVERSION, *torch_facts.GRAPH_RUNTIMES)
_FX_CODE = tuple(prefix.text for prefix in torch_facts.FX_FILE_PREFIXES)


def per_stack(function: Callable[[Stack], T]) -> Callable[[Stack], T]:
    """Cache a function of a stack, keyed by the stack's `id`.

    `lru_cache` would hash every frame at each call, which costs as much as the work that it saves. The id is
    enough, because the reader returns the same tuple for equal stacks.
    """
    known: dict[int, tuple[Stack, T]] = {}

    @wraps(function)
    def cached(stack: Stack) -> T:
        entry = known.get(id(stack))
        if entry is None:
            if len(known) >= _REMEMBERED_STACKS:
                known.clear()
            # The entry holds the stack, so its id cannot be reused.
            entry = known[id(stack)] = (stack, function(stack))
        return entry[1]

    return cached


def runs(frame: Frame, *parts: torch_facts.Code) -> bool:
    """Tell whether the frame is in one of these parts of torch."""
    return frame.origin == "torch" and any(part.holds(frame.file, frame.function) for part in parts)


def passes_through(frames: Iterable[Frame], *parts: torch_facts.Code) -> bool:
    return any(runs(frame, *parts) for frame in frames)


def is_wrapper(frame: Frame) -> bool:
    """Tell whether the frame only hands its arguments on, as a decorator does.

    The user's `self.layer(*args, **kwargs)` names a layer and is worth showing, so there the callee must be a
    bare name.
    """
    if frame.origin not in PROGRAM or frame.function == "<module>":
        return False
    return forwards_arguments(frame, any_callee=frame.origin == "library")


def is_program(frame: Frame) -> bool:
    """Tell whether the frame is a line of the user's or of a library that a finding may name."""
    return frame.origin in PROGRAM and not is_wrapper(frame)


def _is_generated(file: str) -> bool:
    return file.startswith(_FX_CODE)


def generated_as_torch(stack: Stack) -> Stack:
    """Treat code that torch.fx generated as torch's own, so that no finding points into it.

    Inductor's generated code needs no such care: `compiled_call` cuts the stack off before reaching it.
    """
    return tuple(
        replace(frame, origin="torch", source=())
        if frame.origin != "torch" and _is_generated(frame.file)
        else frame
        for frame in stack
    )


def compiled_call(stack: Stack) -> Stack | None:
    """The stack up to the call of the compiled function, where it runs through a compiled graph.

    Dynamo's rewritten frames carry the user's file name, but the line at which they call a graph is not
    the line of the operator. Eager code between graph breaks passes through no graph and keeps its lines.
    """
    entry = wrapper = None
    # In older torch, the wrapper that starts Dynamo has the name of the one that switches it off. Before a
    # graph, only the first has a frame of the program after it.
    is_old = not any(map(_starts_dynamo, stack))
    for index, frame in enumerate(stack):
        if _starts_dynamo(frame):
            entry = index
        elif is_old and runs(frame, torch_facts.DYNAMO_DISABLED):
            wrapper = index
        elif wrapper is not None and frame.origin in PROGRAM and not _is_generated(frame.file):
            entry = wrapper
        elif runs(frame, *torch_facts.GRAPH_RUNTIMES):
            return stack[: index if entry is None else entry]
        elif entry is not None and _is_generated(frame.file):
            return stack[:entry]
    return None


def _starts_dynamo(frame: Frame) -> bool:
    return runs(frame, torch_facts.DYNAMO_ENTRY) and not runs(frame, torch_facts.DYNAMO_DISABLED)


def through_graph(stack: Stack) -> Stack | None:
    """The stack as it would be without compiling, where the recorder found the lines inside a graph."""
    boundary = next((at for at, frame in enumerate(stack) if frame.file == GRAPH_BOUNDARY_FILE), None)
    if boundary is None:
        return None
    outer, lines = stack[:boundary], stack[boundary + 1 :]
    call = compiled_call(outer) or ()
    # Functions with a graph break are still running, except that the graph stands for the last of them.
    inside = dropwhile(lambda frame: runs(frame, torch_facts.DYNAMO_ENTRY), outer[len(call) :])
    running = takewhile(lambda frame: not runs(frame, *_GRAPH_STARTS), inside)
    broken = [frame for frame, callee in pairwise(running) if not _resumes(callee)]
    return (*call, *broken, *lines) if lines else None


def _resumes(frame: Frame) -> bool:
    """Dynamo runs what follows a graph break as a function of its own, called from the line of the break."""
    return frame.function.startswith(torch_facts.DYNAMO_RESUME_PREFIX.text)


def recomputation(stack: Stack) -> Stack | None:
    """The frames inside the innermost recomputation of a checkpoint, if there is one."""
    for index in reversed(range(len(stack))):
        if runs(stack[index], torch_facts.CHECKPOINT_RECOMPUTATION):
            inside = stack[index + 1 :]
            # A reentrant checkpoint also starts its inner backward pass from that frame.
            return None if inside and runs(inside[0], torch_facts.AUTOGRAD_API) else inside
    return None


def replayed_at(write: Stack, saved: Stack) -> Stack:
    """Give a write that ran in a checkpoint's recomputation the stack that it had in the forward pass.

    Recomputation runs inside backward, so the write's outer frames are those of the backward call. They are
    replaced by the save's outer frames, up to its call of the same checkpointed function.
    """
    inside = recomputation(write)
    if not inside:
        return write
    for index in reversed(range(1, len(saved))):
        frame = saved[index]
        same_function = (frame.file, frame.function) == (inside[0].file, inside[0].function)
        if same_function and runs(saved[index - 1], torch_facts.CHECKPOINT, torch_facts.CUSTOM_FUNCTION):
            return saved[:index] + inside
    return write
