"""Find the parameters that a process group replicates: those of a DDP wrapper, and those of DTensors.

csrc/values/replicas.h says what becomes of them. Nothing here keeps a model, a tensor or a group alive.
"""

import hashlib
import json
import sys
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from torch_vprof import torch_facts
from torch_vprof.recording import stored
from torch_vprof.recording.models import members, submodules, walk

# A parameter, and the plain tensors that hold its values and its gradient.
Tensors = tuple[object, object, object]

_BASE = vars(torch._C.TensorBase)  # its properties, which a subclass cannot override


@dataclass
class _Set:
    model: "weakref.ref[Any]"
    mesh_group: str | None  # the name of the group along which DTensors are replicated; None under DDP
    ranks: list[int]
    names: list[str]  # only ever appended to, since the recorder counts writes by position
    id: str | None = None  # equal on the ranks; None where it cannot be told from another model's


class Replicas:
    def __init__(self) -> None:
        self._sets: dict[int, _Set] = {}
        self._handles = count()
        self._claimed: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._roots: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._made: Counter[str] = Counter()

    def note_roots(self, roots: Iterable[object]) -> bool:
        """Return whether `find` has work to do. It waits for a pass to end, when FSDP has resharded."""
        if dist.is_available() and dist.is_initialized():
            self._roots.update((id(root), root) for root in roots)
        return bool(self._roots)

    def find(self, wrapper: object) -> list[tuple[int, object, object]]:
        """Adopt a DDP wrapper that is being built, or else the noted models. Give handle, model and group."""
        self._sets = {handle: each for handle, each in self._sets.items() if each.model() is not None}
        found = []
        for model, group in self._unclaimed(wrapper):
            # A group may have been destroyed, and a backend need not count its collectives.
            with suppress(KeyError, RuntimeError, ValueError):
                is_mesh = not _is_ddp(model)
                ranks = dist.get_process_group_ranks(group)
                new = _Set(weakref.ref(model), group.group_name if is_mesh else None, ranks, [])
                # The recorder counts collectives from here on, so that must be the same point on each rank.
                since = group._get_sequence_number_for_group() if wrapper is None else None
                tensors = _tensors(new)
                is_trained = wrapper is None and any(gradient is not None for *_, gradient in tensors)
                if len(ranks) > 1:
                    found.append((repr((ranks, new.names, since, is_trained)), new, model, group))
        alike = Counter(key for key, *_ in found)
        adopted: list[tuple[int, object, object]] = []
        for key, new, model, group in found:
            if alike[key] == 1:
                digest = hashlib.sha256(key.encode()).hexdigest()[:16]
                self._made[digest] += 1
                new.id = f"{digest}-{self._made[digest]}"
            self._sets[handle := next(self._handles)] = new
            adopted.append((handle, model, group))
        return adopted

    def tensors(self, handle: int) -> tuple[str, list[bytes], list[Tensors]]:
        """The set's record, the names of its modules, and its tensors as they are now."""
        known = self._sets[handle]
        tensors = _tensors(known) if known.id else []
        record = {"id": known.id, "ranks": known.ranks, "ddp": not known.mesh_group, "names": known.names}
        modules = {name.rpartition(".")[0] for name in known.names}
        modules |= {stored.class_name(type(module)) for name, module in walk(known.model()) if not name}
        return json.dumps(record), [name.encode(errors="backslashreplace") for name in modules], tensors

    def _unclaimed(self, wrapper: object) -> Iterator[tuple[object, Any]]:
        roots = list(self._roots.values()) if wrapper is None else [wrapper]
        if wrapper is None:
            self._roots.clear()
        elif id(wrapper) in self._claimed:
            return
        for tree in sorted(([module for _, module in walk(root)] for root in roots), key=len, reverse=True):
            for ddp in (module for module in tree if _is_ddp(module) and id(module) not in self._claimed):
                if group := stored.namespace(ddp).get(torch_facts.DDP_GROUP.text):
                    self._claimed.update((id(module), module) for _, module in walk(ddp))
                    yield ddp, group
            if not any(id(module) in self._claimed for module in tree):
                parameters = (parameter for _, parameter in _parameters(tree[0]))
                groups = {group.group_name: group for each in parameters for group in _mesh_groups(each)}
                self._claimed.update((id(module), module) for module in tree if groups)
                yield from ((tree[0], group) for group in groups.values())


def _tensors(known: _Set) -> list[Tensors]:
    model = known.model()
    if known.mesh_group is None:
        ignored = _ignored(model)
        current = {name: each for name, each in _parameters(model) if id(each) not in ignored}
    else:
        current = {name: each for name, each in _parameters(model) if _is_along(each, known.mesh_group)}
    tensors: list[Tensors] = []
    with torch._C.DisableTorchFunction():
        filled = (name for name, each in current.items() if _BASE["numel"](_local(each)))
        known.names[:] = dict.fromkeys([*known.names, *filled])
        for parameter in map(current.get, known.names):
            is_leaf = parameter is not None and _BASE["is_leaf"].__get__(parameter)
            gradient = _BASE["grad"].__get__(parameter) if is_leaf else None
            # A partial gradient differs between the ranks until it is used.
            is_whole = known.mesh_group is None or _is_along(gradient, known.mesh_group)
            tensors.append((parameter, _local(parameter), _local(gradient) if is_whole else None))
    return tensors


def _parameters(model: object) -> Iterator[tuple[str, object]]:
    seen = set()
    for prefix, module in walk(model):
        for name, parameter in members(module, torch_facts.PARAMETERS.text).items():
            if id(parameter) not in seen:
                seen.add(id(parameter))
                yield f"{prefix}.{name}" if prefix else name, parameter


def _ignored(ddp: object) -> set[int]:
    names: Any = stored.namespace(ddp).get(torch_facts.DDP_IGNORED.text, ())
    ignored = set()
    for name in names:
        *path, last = ["module", *filter(None, name.split("."))]
        module = ddp
        for part in path:
            module = submodules(module).get(part)
        ignored.add(id(members(module, torch_facts.PARAMETERS.text).get(last)))
    return ignored


def _is_ddp(module: object) -> bool:
    return issubclass(type(module), DistributedDataParallel)


def _is_dtensor(tensor: object) -> bool:
    # A program that has not imported it has none.
    kind = getattr(sys.modules.get(torch_facts.DTENSOR_MODULE), "DTensor", None)
    return kind is not None and issubclass(type(tensor), kind)


def _local(tensor: object) -> object:
    return stored.attribute(tensor, torch_facts.DTENSOR_LOCAL.text) if _is_dtensor(tensor) else tensor


def _mesh_groups(tensor: object) -> Iterator[Any]:
    """The groups along which a DTensor is replicated."""
    spec: Any = stored.attribute(tensor, torch_facts.DTENSOR_SPEC.text) if _is_dtensor(tensor) else None
    for dimension, placement in enumerate(spec.placements if spec else ()):
        if placement.is_replicate():
            with suppress(AssertionError, IndexError, KeyError, RuntimeError, ValueError):
                yield spec.mesh.get_group(dimension)  # which fails on a rank outside the mesh


def _is_along(tensor: object, group_name: str) -> bool:
    return any(group.group_name == group_name for group in _mesh_groups(tensor))
