"""Answers the recorder's questions about one call of a compiled graph, or about one that is being traced.

All of this reads what is private to torch, so any failure means only that the line is unknown.
"""

import sys
import weakref
from collections.abc import Callable, Sequence
from contextvars import Context
from functools import wraps
from types import CodeType
from typing import Any, ParamSpec, TypeVar

import torch
from torch.fx import GraphModule, Node

from torch_vprof import torch_facts
from torch_vprof.recording import frames, stored
from torch_vprof.recording.graphs.backward import origin_of_save
from torch_vprof.recording.graphs.forward import ForwardGraph, describe_node
from torch_vprof.recording.graphs.hidden_writes import find_hidden_writes
from torch_vprof.recording.graphs.lines import ModulePath, Origin, parse_trace
from torch_vprof.recording.models import submodules

P = ParamSpec("P")
T = TypeVar("T")

# The running frames, innermost first, each with its variables. A frame that tracebacks leave out is None.
Stack = Sequence[tuple[CodeType, dict[str, Any]] | None]
# The frames to append to a site, and the name and type of the innermost module if that is another.
Answer = tuple[list[str], tuple[str, str] | None]


def _or_unknown(function: Callable[P, T | None]) -> Callable[P, T | None]:
    @wraps(function)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> T | None:
        try:
            with torch._C.DisableTorchFunctionSubclass():  # the graph's example values may be the program's
                return function(*args, **kwargs)
        except Exception:
            return None

    return guarded


def _find(stack: Stack, part: torch_facts.Code) -> list[tuple[int, CodeType, dict[str, Any]]]:
    return [
        (depth, *level)
        for depth, level in enumerate(stack)
        if level and part.holds(level[0].co_filename, level[0].co_name)
    ]


class _Caller:
    """The module that was running when the graph was called, if any."""

    def __init__(self, stack: Stack, name: str | None) -> None:
        running = [variables["self"] for _, _, variables in _find(stack, torch_facts.MODULE_ENTRY)]
        # The wrapper that `torch.compile` returns may be gone by the time of backward.
        self._module = weakref.ref(_unwrapped(running[0])) if running else None
        self._name = name

    def answer(self, origin: Origin | None) -> Answer | None:
        if origin is None:
            return None
        described = [frames.describe_line(line, origin, line is origin.lines[-1]) for line in origin.lines]
        if origin.module:
            described.append(frames.describe_layer(origin.module.type, origin))
        return [frames.GRAPH_BOUNDARY, *filter(None, described)], self._label(origin.module)

    def _label(self, path: ModulePath | None) -> tuple[str, str] | None:
        if path is None:
            return None
        if self._module is None:
            return ".".join(path.names), stored.class_name(path.type)
        # Blocks of one class share a graph, so only a path from the running module tells which is meant.
        module = self._module()
        code = frames.forward_code(type(module))
        own_names = ("self", torch_facts.WRAPPED_FUNCTION.text, *(code.co_varnames[:1] if code else ()))
        for name in path.names:
            module = _unwrapped(submodules(module).get(name))
        if path.variable not in own_names or type(module) is not path.type:
            return None
        return ".".join(filter(None, (self._name, *path.names))), stored.class_name(path.type)


def _unwrapped(module: object) -> object:
    inner = submodules(module)
    return next(
        (_unwrapped(inner[name.text]) for name in torch_facts.WRAPPER_ATTRIBUTES if name.text in inner),
        module,
    )


class GraphCall:
    """A site inside a compiled graph. It keeps nothing of the program's alive."""

    def __init__(self, graph: GraphModule, caller: _Caller, depth: int, code: CodeType) -> None:
        self._graph = weakref.ref(graph)
        self._caller = caller
        # Where the recorder finds the graph's inputs while it runs: a frame, its code, and a variable.
        self.inputs = depth, code, torch_facts.WRAPPED_ARGUMENTS.text
        self.identity = id(graph)
        self.hidden_writes = self._hidden_writes(graph) or []

    @_or_unknown
    def _hidden_writes(self, graph: GraphModule) -> list[tuple[int, Answer | None, Answer | None]]:
        if graph not in _HIDDEN_WRITES:
            _HIDDEN_WRITES[graph] = []
            _HIDDEN_WRITES[graph] = [
                (-1 if position is None else position, describe_node(saver), describe_node(writer))
                for saver, writer, position in find_hidden_writes(graph)
            ]
        answer = self._caller.answer
        return [
            (position, answer(saver), answer(writer)) for position, saver, writer in _HIDDEN_WRITES[graph]
        ]

    @_or_unknown
    def line_of_save(self, context: object, index: int) -> Answer | None:
        function = getattr(context, torch_facts.FORWARD_CLASS.text)
        return self._caller.answer(origin_of_save(function, index, self._forward()))

    @_or_unknown
    def line_of_write(self, inputs: Sequence[int], count: int, by_version: bool) -> Answer | None:
        """The write was to the inputs at these positions, of `count` in all."""
        forward = self._forward()
        if forward is None or forward.inputs != count:
            return None
        return self._caller.answer(forward.writer(inputs, by_version))

    @_or_unknown
    def _forward(self) -> ForwardGraph | None:
        graph = self._graph()
        if graph is not None and graph not in _FORWARD_GRAPHS:
            _FORWARD_GRAPHS[graph] = ForwardGraph(graph)
        return None if graph is None else _FORWARD_GRAPHS[graph]


_FORWARD_GRAPHS: weakref.WeakKeyDictionary[GraphModule, ForwardGraph] = weakref.WeakKeyDictionary()
_HIDDEN_WRITES: weakref.WeakKeyDictionary[GraphModule, list[tuple[int, Origin, Origin]]] = (
    weakref.WeakKeyDictionary()
)


@_or_unknown
def find_call(stack: Stack, module_name: str | None) -> GraphCall | None:
    for depth, code, variables in _find(stack, torch_facts.DYNAMO_DISABLED):
        # AOTAutograd gives the function that it returns some methods of the graph that it was given.
        called = variables.get(torch_facts.WRAPPED_FUNCTION.text)
        graph: Any = stored.attribute(stored.attribute(called, torch_facts.GRAPH_METHOD.text), "__self__")
        if graph is None:  # Dynamo's own graph, as the eager backend returns it
            graph = called
        if issubclass(type(graph), GraphModule):
            return GraphCall(graph, _Caller(stack[depth:], module_name), depth, code)
    return None


@_or_unknown
def line_of_traced_write(stack: Stack, module_name: str | None) -> Answer | None:
    """AOTAutograd traces by interpreting Dynamo's graph, so the running node is a variable on the stack."""
    _, _, variables = _find(stack, torch_facts.RUN_NODE)[0]
    node = next(value for value in variables.values() if type(value) is Node)
    return _Caller(stack, module_name).answer(describe_node(node))


@_or_unknown
def line_of_traced_save(node: torch.autograd.graph.Node) -> Answer | None:
    """AOTAutograd traces in anomaly mode, in which each backward node keeps the trace of its forward."""
    trace = "".join(node.metadata[torch_facts.ANOMALY_TRACE_KEY.text])  # type: ignore[index]
    lines = parse_trace(trace)
    # Outside AOTAutograd's interpreter, that is the real stack, which the site has already.
    interpreted = not any(torch_facts.RUN_NODE.holds(line.file, line.function) for line in lines)
    return _Caller((), None).answer(Origin(lines) if interpreted else None)


@_or_unknown
def dynamo_may_recover(stack: Stack, context: Context) -> bool | None:
    """Tell whether Dynamo may catch an error that is raised on fake tensors now, and run the code as it is.

    `context` is that of the program's thread, in which torch keeps its settings.
    """
    if not _find(stack, torch_facts.DYNAMO_CONVERSION):
        return False
    if not _find(stack, torch_facts.BACKEND_CALL):
        return True
    return bool(
        context.run(getattr, sys.modules[torch_facts.DYNAMO_CONFIG_MODULE], torch_facts.SUPPRESS_ERRORS.text)
    )
