"""The tensors that a running program holds, under every name by which it can reach them.

An edit can leave each loss and gradient as it was and still lose a write, which then shows in a parameter, a
buffer, or another name or view of the written tensor. The search reads dictionaries, and so runs none of the
program's code.
"""

import ctypes
import mmap
import sys
import sysconfig
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from types import FrameType, ModuleType
from typing import Any

import torch

from torch_vprof import torch_facts
from torch_vprof.recording.trial.digests import digest
from torch_vprof.recording.trial.protocol import Digest

_MOST_OBJECTS, _MOST_ITEMS, _MOST_ELEMENTS = 20_000, 1_000, 1 << 24
_SUMS = 13
_PLAIN_DATA = {str, bytes, int, float, bool, type(None)}
_MEMBERS = (torch_facts.SUBMODULES.text, torch_facts.PARAMETERS.text, torch_facts.BUFFERS.text)
_STDLIB = sysconfig.get_path("stdlib")
_libc = ctypes.CDLL(None)


def digest_state(frame: FrameType | None) -> tuple[Digest, ...]:
    """Start at the variables of `frame` and its callers. Modules go first, in case a limit is reached."""
    waiting = deque(_variables(frame))
    seen: dict[int, Any] = {}  # holds each object, so that no id is used twice
    by_tensor: dict[int, Digest] = {}
    digests = []
    while waiting and len(seen) < _MOST_OBJECTS:
        name, value = waiting.popleft()
        if issubclass(type(value), torch.Tensor):
            with suppress(Exception):  # a subclass, a layout or a dtype that does not give its elements
                if id(value) not in seen and _is_readable(value):
                    by_tensor[id(value)] = digest(name, value, _SUMS, _MOST_ELEMENTS)
            digests += [by_tensor[id(value)]._replace(name=name)] if id(value) in by_tensor else []
        elif id(value) not in seen and issubclass(type(value), torch.nn.Module):
            waiting.extendleft(_parts(name, value))
        elif id(value) not in seen:
            waiting.extend(_parts(name, value))
        seen[id(value)] = value
    return tuple(digests)


def _variables(frame: FrameType | None) -> Iterator[tuple[str, Any]]:
    modules = {}
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        is_ours = "/torch_vprof/recording/" in frame.f_code.co_filename
        if not is_ours and module.partition(".")[0] not in ("torch", *sys.stdlib_module_names):
            if (variables := frame.f_locals) is not frame.f_globals:
                yield from ((f"{frame.f_code.co_name}().{name}", each) for name, each in variables.items())
            if _is_programs(frame.f_globals):
                modules[module] = frame.f_globals
        frame = frame.f_back
    for variables in modules.values():
        yield from ((name, each) for name, each in [*variables.items()] if not name.startswith("__"))


def _is_programs(variables: dict[str, Any]) -> bool:
    file = str(variables.get("__file__", _STDLIB))
    return variables.get("__name__") == "__main__" or not (file.startswith(_STDLIB) or "-packages/" in file)


def _parts(name: str, value: Any) -> list[tuple[str, Any]]:
    parts: list[tuple[str, Any]] = []
    with suppress(AttributeError, KeyError, TypeError, RuntimeError):  # the last if another thread adds to it
        for kind in (list, tuple, deque):
            if issubclass(type(value), kind):
                items = enumerate(islice(kind.__iter__(value), _MOST_ITEMS))
                parts += [(f"{name}[{index}]", each) for index, each in items]
        if issubclass(type(value), dict):
            for index, (key, each) in enumerate(islice(dict.items(value), _MOST_ITEMS)):
                parts.append((f"{name}[{key!r}]" if type(key) is str else f"{name}[#{index}]", each))
        attributes = object.__getattribute__(value, "__dict__")
        if issubclass(type(value), torch.nn.Module):
            members = [attributes[kind] for kind in _MEMBERS]
            attributes = {key: each for key, each in attributes.items() if key not in _MEMBERS}
            attributes |= {key: each for kind in members for key, each in kind.items()}
        home = sys.modules[attributes["__module__"]] if issubclass(type(value), type) else value
        if not issubclass(type(home), ModuleType) or _is_programs(object.__getattribute__(home, "__dict__")):
            parts += [(f"{name}.{key}", each) for key, each in attributes.items() if key[:2] != "__"]
    return [(name, each) for name, each in parts if type(each) not in _PLAIN_DATA]


def _is_readable(tensor: Any) -> bool:
    """FSDP frees a tensor's memory, and a program may close the mapping that it has made a tensor from."""
    tensor = tensor._local_tensor if type(tensor).__name__ == "DTensor" else tensor
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or tensor.is_meta:
        return False
    if tensor.layout != torch.strided:  # its digest makes it dense
        return bool(tensor.numel() <= _MOST_ELEMENTS)
    storage = tensor.untyped_storage()
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    if (tensor.storage_offset() + last + 1) * tensor.element_size() > storage.nbytes():
        return False
    start = storage.data_ptr() - storage.data_ptr() % mmap.PAGESIZE
    length = ctypes.c_size_t(storage.data_ptr() + storage.nbytes() - start)
    return not tensor.is_cpu or not _libc.msync(ctypes.c_void_p(start), length, 1)  # MS_ASYNC does nothing
