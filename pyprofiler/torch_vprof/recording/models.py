"""Name modules, parameters and buffers as `named_parameters()` of the user's own model does.

Naming reads modules' dictionaries and runs none of their code; see stored.py.
"""

import dis
from collections.abc import Iterator, Sequence
from itertools import islice
from types import CodeType
from typing import Any

import torch

from torch_vprof import torch_facts
from torch_vprof.recording import stored

# (module, name, class), and (tensor, name, class of the model, whether it is a parameter).
Names = tuple[list[tuple[object, bytes, bytes]], list[tuple[object, bytes, bytes, bool]]]

_WRAPPER_ATTRIBUTES = {attribute.text for attribute in torch_facts.WRAPPER_ATTRIBUTES}
_WRAPPERS_OF_MODULE = {"DeepSpeedEngine", *(wrapper.text for wrapper in torch_facts.WRAPPERS_OF_MODULE)}
_LONGEST_NAME = 1024
_MOST_METHODS = 64


def name_all(modules: Sequence[object], parameters: Sequence[object]) -> Names:
    unique = {id(module): module for module in modules}
    children = {id(child) for module in unique.values() for child in submodules(module).values()}
    trees = [list(walk(module)) for key, module in unique.items() if key not in children]
    # What several models share takes its name from the largest, and never from a traced graph.
    trees.sort(key=lambda tree: (torch_facts.GRAPH_MODULE.text in _class_names(tree[0][1]), -len(tree)))
    # In a cycle of modules each is another's child, so none was taken for a root above.
    reached = {id(module) for tree in trees for _, module in tree}
    for key, module in unique.items():
        if key not in reached:
            trees.append(list(walk(module)))
            reached.update(id(member) for _, member in trees[-1])

    labels: dict[int, tuple[object, bytes, bytes]] = {}
    tensors: dict[int, tuple[object, bytes, bytes, bool]] = {}
    for tree in trees:
        model = _encoded(_class_names([module for name, module in tree if not name][-1])[0])
        for name, module in tree:
            labels.setdefault(id(module), (module, _encoded(name), _encoded(_class_names(module)[0])))
            for kind in (torch_facts.PARAMETERS.text, torch_facts.BUFFERS.text):
                for attribute, tensor in members(module, kind).items():
                    is_parameter = kind == torch_facts.PARAMETERS.text
                    named = (tensor, _encoded(_joined(name, attribute)), model, is_parameter)
                    tensors.setdefault(id(tensor), named)
    for parameter in parameters:
        tensors.setdefault(id(parameter), (parameter, b"", b"", True))
    return list(labels.values()), list(tensors.values())


def inner_tensor_names(wrapper: object) -> tuple[list[str], bool]:
    """The attributes in which a subclass such as DTensor may keep its values, and whether it has no others.

    `__tensor_flatten__` would tell, but it is the program's code. So these are all the names that it and its
    helpers spell out or can look up, and the recorder uses those that hold a tensor.
    """
    names: list[str] = []
    held = dict(stored.items(stored.namespace(wrapper)))
    methods = [torch_facts.FLATTEN_METHOD.text]
    for method in islice(methods, _MOST_METHODS):
        for function in filter(None, map(stored.function, stored.definitions(type(wrapper), method))):
            names += _listed_strings(function.__code__)
            for name in function.__code__.co_names:
                names += list(held) if name in ("__dict__", "vars") else []
                names += _strings((stored.attribute(wrapper, name), dict.get(function.__globals__, name)))
                methods += [] if name in methods or hasattr(torch.Tensor, name) else [name]
    # Trainers keep gradients of their own on a parameter, such as `main_grad`.
    others = [
        name for name, value in held.items() if issubclass(type(value), torch.Tensor) and "grad" not in name
    ]
    return [name for name in dict.fromkeys(names) if name.isidentifier()], set(others) <= set(names)


def _listed_strings(code: CodeType) -> list[str]:
    """Leave out the keys of dictionaries, in which the method returns what is no inner tensor."""
    found: list[str] = []
    instructions = list(dis.get_instructions(code))
    for at, each in enumerate(instructions):
        after = instructions[at + 1 : at + 3]
        is_key = [following.opname for following in after[:1]] == ["BUILD_CONST_KEY_MAP"] or (
            len(after) == 2 and after[1].opname == "LOAD_ATTR" and after[1].argval == each.argval
        )
        found += _strings(each.argval) if each.opname == "LOAD_CONST" and not is_key else []
    return found


def _strings(value: Any, depth: int = 4) -> list[str]:
    if type(value) is str:
        return [value]
    if type(value) is CodeType:
        value = value.co_consts
    if depth == 0 or not any(type(value) is kind for kind in (tuple, list, frozenset)):
        return []
    return [text for item in value for text in _strings(item, depth - 1)]


def members(module: object, kind: str) -> dict[str, object]:
    # Another thread may be in the middle of the module's __init__.
    held: Any = dict.get(stored.namespace(module), kind)
    is_scripted = any(
        type(held) is getattr(torch.jit._script, name.text) for name in torch_facts.SCRIPTED_MEMBERS
    )
    items = list(held.items()) if is_scripted else stored.items(held)
    return {name: member for name, member in items if member is not None}


def submodules(module: object) -> dict[str, object]:
    return members(module, torch_facts.SUBMODULES.text)


def walk(root: object) -> Iterator[tuple[str, object]]:
    seen = set()
    waiting = [("", root)]
    while waiting:
        name, module = waiting.pop()
        if id(module) in seen or not stored.namespace(module):
            continue
        seen.add(id(module))
        yield name, module
        for attribute, child in reversed(submodules(module).items()):
            waiting.append((name if _wraps(module, attribute) else _joined(name, attribute), child))


def _wraps(module: object, attribute: str) -> bool:
    if attribute == "module":
        return not _WRAPPERS_OF_MODULE.isdisjoint(_class_names(module))
    return attribute in _WRAPPER_ATTRIBUTES


def _class_names(module: object) -> list[str]:
    return [stored.class_name(base) for base in stored.bases(type(module))]


def _joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _encoded(name: str) -> bytes:
    return name[-_LONGEST_NAME:].encode(errors="backslashreplace")
