"""What torch_facts.py says of torch is true of the installed torch."""

import mmap
import re
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from torch_vprof import torch_facts
from torch_vprof.recording.toolchain import include_folders
from torch_vprof.torch_facts import Code, Text

TORCH = Path(torch.__file__).parent
VERSION = tuple(int(part) for part in torch.__version__.split(".")[:2])
FACTS = {name: fact for name, fact in vars(torch_facts).items() if re.fullmatch("[A-Z][A-Z_]+", name)}
NODES = [node for node in vars(torch._C._functions).values() if isinstance(node, type)]


def check_code(code):
    path = TORCH / code.path
    files = list(path.rglob("*.py")) if code.path.endswith("/") else [path]
    assert files and all(file.is_file() for file in files), code
    for function in code.functions:
        assert any(f"def {function}(" in file.read_text() for file in files), (code, function)


def holds_text(path, text):
    if path.suffix == ".so":
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
            return content.find(text.encode()) >= 0
    pattern = rf"(?<!\w){text}(?!\w)" if text.isidentifier() else re.escape(text)
    return re.search(pattern, path.read_text("utf-8")) is not None


def check_text(fact):
    # conda-forge keeps the headers outside the package.
    roots = [TORCH, *(Path(folder).parent for folder in include_folders())]
    paths = [path for root in roots for path in root.glob(fact.path)]
    assert paths, fact
    found = any(holds_text(path, fact.text) for path in paths)
    assert found == (fact.since <= VERSION), fact


def check_module(name):
    assert find_spec(name) is not None, name


def check_node(prefix):
    assert any(node.__name__.startswith(prefix) for node in NODES), prefix


def check_role(role):
    assert any(hasattr(node, f"_saved_{role}") for node in NODES), role


def check_only_method(name):
    assert hasattr(torch.Tensor, name)
    assert not any(hasattr(module, name) for module in (torch, torch.nn.functional, torch.nn.init)), name


def modify_a_save(x):
    x.exp().add_(1).sum().backward()


def modify_the_base_of_a_chunk(x):
    base = x.clone()
    first, _ = base.chunk(2)
    base.add_(1)
    first.sum().backward()


def run_backward_twice(x):
    loss = x.exp().sum()
    loss.backward()
    loss.backward()


def take_grad_through_a_reentrant_checkpoint(x):
    torch.autograd.grad(checkpoint(torch.exp, x, use_reentrant=True).sum(), x)


PROGRAMS_BY_ERROR = {
    torch_facts.LEAF_WRITE_ERROR: lambda x: x.add_(1),
    torch_facts.LEAF_VIEW_WRITE_ERROR: lambda x: x[0].add_(1),
    torch_facts.VIEW_WRITE_ERROR: lambda x: x.clone().unbind()[0].add_(1),
    torch_facts.SAVE_MODIFIED_ERROR: modify_a_save,
    torch_facts.VIEW_MODIFIED_ERROR: modify_the_base_of_a_chunk,
    torch_facts.FREED_GRAPH_ERROR: run_backward_twice,
    torch_facts.REENTRANT_GRAD_ERROR: take_grad_through_a_reentrant_checkpoint,
}


def check_error(phrase):
    with pytest.raises(RuntimeError, match=re.escape(phrase)):
        PROGRAMS_BY_ERROR[phrase](torch.ones(2, requires_grad=True))


CHECKS_BY_TYPE = {Code: check_code, Text: check_text}
CHECKS_BY_NAME = {
    "ERROR": check_error,
    "MODULE": check_module,
    "NODES": check_node,
    "ROLES": check_role,
    "METHODS": check_only_method,
}


@pytest.mark.parametrize("name", FACTS)
def test_the_fact_holds(name):
    fact = FACTS[name]
    for part in fact if type(fact) in (tuple, dict) else [fact]:
        check = CHECKS_BY_TYPE.get(type(part)) or CHECKS_BY_NAME[name.rpartition("_")[2]]
        check(part)
