"""Finds the writes that a graph makes through `.data` to tensors that its own operations have saved.

Any other write to such a tensor raises while the graph is traced. Dynamo runs each operation on fake tensors
with autograd on, so the backward nodes of those tell what was saved.
"""

from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import Node as BackwardNode
from torch.fx import GraphModule, Node

from torch_vprof import torch_facts
from torch_vprof.recording.graphs.forward import calls_in, name_of, shares_memory, tensors_of, written_by


class HiddenWrite(NamedTuple):
    saver: Node
    writer: Node
    # The position of the input, if the saver surely saved all of it, as it came in, for an output's gradient.
    input: int | None


def find_hidden_writes(graph: GraphModule) -> Iterator[HiddenWrite]:
    calls = list(calls_in(graph))
    through_data: set[Node] = set()
    for node in calls:
        if name_of(node) == torch_facts.DATA_GETTER.text or (
            through_data and _is_view_of(node, through_data)
        ):
            through_data.add(node)
    if not any(_targets_among(node, through_data) for node in calls if through_data):
        return
    writes = [(at, target) for at, node in enumerate(calls) for target in tensors_of(written_by(node))]
    saves = _Saves(graph, [target for _, target in writes])
    hidden = [(at, each) for at, node in enumerate(calls) for each in _targets_among(node, through_data)]
    for at, node in enumerate(calls):
        operands = list(tensors_of([node, *node.all_input_nodes]))
        hits = [(when, each) for when, each in hidden if when > at and _any_shares(operands, each)]
        saved = saves.of(node) if hits else []
        for index, (when, target) in enumerate(hits):
            is_first = not _any_shares((earlier for _, earlier in hits[:index]), target)
            if is_first and (saved is None or _any_shares(saved, target)):
                fresh = not any(shares_memory(other, target) for before, other in writes if before <= at)
                whole = _whole_input(graph, saved, target) if saved and fresh else None
                yield HiddenWrite(node, calls[when], whole)


class _Saves:
    def __init__(self, graph: GraphModule, written: list[torch.Tensor]) -> None:
        self._graph = graph.graph
        self._written = written
        self._needed = set(reachable(tensors_of(graph.graph.output_node().all_input_nodes)))

    def of(self, node: Node) -> list[torch.Tensor] | None:
        """What the operation saved for the gradient of an output. None where that is unknown."""
        arguments, results = list(tensors_of(node.all_input_nodes)), list(tensors_of(node))
        if not any(tensor.requires_grad for tensor in (*arguments, *results)):
            return []
        if not written_by(node) and all(_any_shares(arguments, result) for result in results):
            return []
        # A fake tensor has only its last backward node, and the inner graph of a Function has none.
        if node.graph is not self._graph or any(
            tensor.requires_grad and tensor.grad_fn and _any_shares(self._written, tensor)
            for tensor in (*arguments, *results)
        ):
            return None
        own = self._needed.intersection(reachable(results, {tensor.grad_fn for tensor in arguments}))
        prefix = torch_facts.RAW_SAVE_PREFIX.text
        saves = [_saved(each, name) for each in own for name in dir(each) if name.startswith(prefix)]
        return list(tensors_of([tensor for each in saves for tensor in each]))


def _saved(node: BackwardNode, raw_name: str) -> list[object]:
    """To unpack a save can raise or run a hook, so that is left to older torch, which has no other way."""
    raw = getattr(node, raw_name)
    saves = raw if isinstance(raw, tuple) else (raw,)
    if all(hasattr(save, "data") for save in saves):
        return [save.data for save in saves]
    return [getattr(node, raw_name.removeprefix("_raw"))]


def reachable(roots: Iterable[Any], ends: Collection[object] = ()) -> list[Any]:
    """The backward nodes behind tensors or edges, in an order that a `.clone()` does not change."""
    waiting = [root.grad_fn if isinstance(root, torch.Tensor) else root.node for root in roots]
    found: dict[Any, None] = {}
    while waiting:
        node: Any = waiting.pop()
        if node is not None and node not in ends and node not in found:
            found[node] = None
            waiting += [following for following, _ in node.next_functions]
    return list(found)


def _whole_input(graph: GraphModule, saved: list[torch.Tensor], target: torch.Tensor) -> int | None:
    inputs = [node for node in graph.graph.nodes if node.op == "placeholder"]
    found = [
        (at, each)
        for at, node in enumerate(inputs)
        for each in tensors_of(node)
        if shares_memory(each, target)
    ]
    if len(found) != 1:
        return None
    position, tensor = found[0]
    whole = any(shares_memory(save, tensor) and _extent(save) == _extent(tensor) for save in saved)
    return position if whole else None


def _extent(tensor: torch.Tensor) -> set[tuple[str, str]]:
    """As text, because comparing symbolic sizes would add guards to the graph."""
    dimensions = (
        (str(size), str(stride)) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return {(size, stride) for size, stride in dimensions if size != "1" and stride != "0"}


def _any_shares(tensors: Iterable[torch.Tensor], other: torch.Tensor) -> bool:
    return any(shares_memory(tensor, other) for tensor in tensors)


def _is_view_of(node: Node, nodes: set[Node]) -> bool:
    sources = list(tensors_of([argument for argument in node.all_input_nodes if argument in nodes]))
    return any(_any_shares(sources, result) for result in tensors_of(node))


def _targets_among(node: Node, nodes: set[Node]) -> list[torch.Tensor]:
    targets = [
        each
        for target in written_by(node)
        for each in (target if isinstance(target, list | tuple) else [target])
    ]
    return list(tensors_of([target for target in targets if isinstance(target, Node) and target in nodes]))
