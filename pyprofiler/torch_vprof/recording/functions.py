"""Read from a custom Function's source what its `backward` does with the attributes of `ctx`.

No hook sees a tensor being read, so only the source can tell a tensor whose values make the gradient from
one that is kept for its shape or as an accumulator. Whatever is not plain counts as unknown.
"""

import ast
import inspect
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from types import CodeType
from typing import Literal, NamedTuple

from torch_vprof import torch_facts
from torch_vprof.recording import stored
from torch_vprof.recording.source import compile_quietly, source_lines

_MOST_BYTECODE = 1 << 15
_METADATA = frozenset(
    (
        *("shape", "size", "dim", "ndim", "numel", "nelement", "stride", "dtype", "device", "layout"),
        *("element_size", "requires_grad", "is_cuda", "is_leaf", "is_contiguous", "grad_fn", "grad"),
        *("main_grad", "new", "new_empty", "new_zeros", "new_ones", "new_full", "new_tensor"),
    )
)
_TAKE_ONLY_METADATA = (
    "_like",
    "_as",
    ".to",
    "len",
    "isinstance",
    "hasattr",
    "getattr",
    "is_tensor",
    "print",
    "id",
)
# These give the same memory, so what matters is what is done with their result.
_ALIASES = frozenset(
    ("data", "T", "mT", "t", "detach", "view", "reshape", "contiguous", "flatten", "transpose", "numpy")
)
_PARTS = frozenset(("narrow", "select", "index_select", "gather", "split", "chunk", "unbind"))


class Facts(NamedTuple):
    """csrc/origins/functions.h says what each means."""

    repeats_forward: bool = False
    values_read: tuple[tuple[str, tuple[int, ...]], ...] = ()
    maybe_read: tuple[str, ...] = ()


class _Use(NamedTuple):
    kind: Literal["read", "unknown", "write"]
    needed_inputs: tuple[int, ...] = ()  # a read runs only if `ctx.needs_input_grad` is true for these


_UNKNOWN, _WRITE = _Use("unknown"), _Use("write")


def describe(context_class: type) -> Facts:
    function = stored.attribute(context_class, torch_facts.FORWARD_CLASS.text)
    if not isinstance(function, type) or stored.class_name(function) == torch_facts.COMPILED_FUNCTION.text:
        return Facts()
    return _describe(
        _code(function, "forward"), _code(function, "backward"), _code(function, "setup_context")
    )


def _code(function: type, name: str) -> CodeType | None:
    method = stored.function(stored.attribute(function, name))
    return method.__code__ if method else None


@lru_cache(maxsize=1024)
def _describe(
    forward_code: CodeType | None, backward_code: CodeType | None, setup_code: CodeType | None
) -> Facts:
    kept = {name for code in (forward_code, setup_code) if code for name in code.co_names}
    with suppress(RecursionError):
        if backward := _definition(backward_code):
            return _read(_definition(forward_code), backward, kept)
    return Facts(maybe_read=tuple(sorted(kept.union(backward_code.co_names if backward_code else ()))))


def _read(forward: ast.FunctionDef | None, backward: ast.FunctionDef, kept: set[str]) -> Facts:
    uses = _Uses(backward)
    found = {attribute: uses.of_attribute(attribute) for attribute in uses.attributes()}
    unwritten = {name: each for name, each in found.items() if _WRITE not in each}
    unknown = {name for name, each in unwritten.items() if _UNKNOWN in each}
    return Facts(
        forward is not None and _repeats(forward, backward),
        tuple((name, use.needed_inputs) for name, each in unwritten.items() for use in each - {_UNKNOWN}),
        tuple(sorted(unknown | kept if uses.passes_context_on() else unknown)),
    )


def _definition(code: CodeType | None) -> ast.FunctionDef | None:
    lines = list((source_lines(code) or ())[code.co_firstlineno - 1 :]) if code else []
    if code is None or not lines or len(code.co_code) > _MOST_BYTECODE:
        return None
    try:
        text = "".join(inspect.getblock(lines))
        tree = compile_quietly(f"if 1:\n{text}" if text[0].isspace() else text, ast.PyCF_ONLY_AST)
    except Exception:  # tokenize has errors of its own
        return None
    found = next((node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)), None)
    return found if found and found.name == code.co_name and _parameters(found) else None


def _parameters(function: ast.FunctionDef) -> list[str]:
    return [argument.arg for argument in (*function.args.posonlyargs, *function.args.args)]


def _assignments(function: ast.FunctionDef) -> Iterator[tuple[ast.expr, ast.expr]]:
    for node in ast.walk(function):
        if isinstance(node, ast.AugAssign):
            yield node.target, ast.BinOp(node.target, node.op, node.value)
        for target in node.targets if isinstance(node, ast.Assign) else ():
            assert isinstance(node, ast.Assign)
            if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple):
                yield from zip(target.elts, node.value.elts, strict=False)
            else:
                yield target, node.value


class _Uses:
    """Sorts each use of a `ctx` attribute as a read of all its values, a write, or unknown."""

    def __init__(self, backward: ast.FunctionDef) -> None:
        self._context = _parameters(backward)[0]
        self._nodes = list(ast.walk(backward))
        self._parents = {child: node for node in self._nodes for child in ast.iter_child_nodes(node)}
        self._assigned = {value: target for target, value in _assignments(backward)}
        self._of_variables: dict[str, set[_Use]] = {}

    def attributes(self) -> list[str]:
        return sorted({node.attr for node in self._loads()} - {"saved_tensors", "needs_input_grad"})

    def passes_context_on(self) -> bool:
        """Tell whether `ctx` itself goes to other code, which may read any attribute."""
        names = (node for node in self._nodes if isinstance(node, ast.Name) and node.id == self._context)
        parents = (self._parents[name] for name in names)
        return any(
            not isinstance(parent, ast.Attribute)
            and not (isinstance(parent, ast.Call) and ast.unparse(parent.func) == "hasattr")
            for parent in parents
        )

    def of_attribute(self, attribute: str) -> set[_Use]:
        self._of_variables.clear()  # in a cycle of assignments, only the first variable's uses are complete
        return {use for node in self._loads() if node.attr == attribute for use in self._of(node)}

    def _loads(self) -> list[ast.Attribute]:
        return [
            node
            for node in self._nodes
            if isinstance(node, ast.Attribute)
            and isinstance(node.value, ast.Name)
            and node.value.id == self._context
        ]

    def _of(self, node: ast.expr) -> Iterator[_Use]:
        parent = self._parents[node]
        if isinstance(parent, ast.AugAssign) and parent.target is node:
            yield _WRITE
        elif not isinstance(getattr(node, "ctx", ast.Load()), ast.Load):
            return
        elif node in self._assigned:
            yield from self._of_names(self._assigned[node])
        elif isinstance(parent, ast.Attribute):
            yield from self._of_member(parent)
        elif isinstance(parent, ast.Subscript) and parent.value is node:
            written = not isinstance(parent.ctx, ast.Load)
            yield from (_WRITE,) if written else _as_part(self._of(parent))
        elif isinstance(parent, ast.keyword) and parent.arg == "out":
            yield _WRITE
        elif isinstance(parent, ast.Call):
            yield from () if ast.unparse(parent.func).endswith(_TAKE_ONLY_METADATA) else (self._read(node),)
        elif isinstance(parent, ast.Compare) and isinstance(parent.ops[0], (ast.Is, ast.IsNot)):
            return
        else:
            yield self._read(node)

    def _of_names(self, target: ast.expr) -> Iterator[_Use]:
        if not isinstance(target, ast.Name):
            # `a, b = ctx.pair`: the tensors are followed together, so all must be used alike.
            items = target.elts if isinstance(target, ast.Tuple) else []
            each = [set(self._of_names(item)) for item in items]
            yield from set().union(*each) if each and all(each) else (_UNKNOWN,)
            return
        # Each variable is followed once, or a chain of aliases would take exponential time.
        if target.id not in self._of_variables:
            uses = self._of_variables[target.id] = set()
            for node in self._nodes:
                if isinstance(node, ast.Name) and node.id == target.id:
                    uses |= set(self._of(node))
        yield from tuple(self._of_variables[target.id])

    def _of_member(self, member: ast.Attribute) -> Iterator[_Use]:
        call = self._parents[member]
        result = call if isinstance(call, ast.Call) and call.func is member else member
        if member.attr in _ALIASES:
            yield from self._of(result)
        elif member.attr in _PARTS:
            yield from _as_part(self._of(result))
        elif member.attr.endswith("_") and member.attr != "requires_grad_":
            yield _WRITE
        elif member.attr not in _METADATA and result is not member:
            yield self._read(member.value)

    def _read(self, value: ast.expr) -> _Use:
        """A read counts only where the conditions around it can be decided when `forward` ends."""
        needed = []
        node: ast.AST = value
        while (parent := self._parents.get(node)) is not None:
            for test, holds in _conditions(parent, node):
                absence = re.fullmatch(r"(.+) is (not )?None", test)
                need = re.fullmatch(rf"{self._context}\.needs_input_grad\[(\d+)\]", test)
                if need and holds:
                    needed.append(int(need[1]))
                elif not (
                    absence and bool(absence[2]) == holds and ast.unparse(value).startswith(absence[1])
                ):
                    return _UNKNOWN
            node = parent
        return _Use("read", tuple(needed))


def _conditions(parent: ast.AST, child: ast.AST) -> Iterator[tuple[str, bool]]:
    """The tests that `parent` makes before it runs `child`, each with the result that it needs."""
    if isinstance(parent, (ast.If, ast.IfExp)) and child is not parent.test:
        holds = child in parent.body if isinstance(parent, ast.If) else child is parent.body
        is_and = holds and isinstance(parent.test, ast.BoolOp) and isinstance(parent.test.op, ast.And)
        for test in ast.iter_child_nodes(parent.test) if is_and else [parent.test]:
            if isinstance(test, ast.expr):
                yield ast.unparse(test), holds


def _as_part(uses: Iterator[_Use]) -> Iterator[_Use]:
    return (_UNKNOWN if use.kind == "read" else use for use in uses)


def _repeats(forward: ast.FunctionDef, backward: ast.FunctionDef) -> bool:
    """Tell whether `forward` returns the result of a call that `backward` makes again.

    A reversible layer, an adjoint solver and a surrogate gradient also run a pass inside `backward`, but on
    something other than their output.
    """
    context = _parameters(forward)[0]
    assigned = list(_assignments(forward))
    kept = {
        value.id: ast.unparse(target)
        for target, value in assigned
        if isinstance(value, ast.Name) and ast.unparse(target).startswith(f"{context}.")
    }
    results = [node.value for node in ast.walk(forward) if isinstance(node, ast.Return) and node.value]
    for name in [result.id for result in results if isinstance(result, ast.Name)]:
        values = [value for target, value in assigned if ast.unparse(target) == name]
        results += values if len(values) == 1 else []
    fetched = {
        target.id: ast.unparse(value)
        for target, value in _assignments(backward)
        if isinstance(target, ast.Name) and isinstance(value, ast.Attribute)
    }
    again = {_signature(node, fetched, _parameters(backward)[0]) for node in ast.walk(backward)}
    return not ({_signature(result, kept, context) for result in results} - {None}).isdisjoint(again)


def _signature(call: ast.AST, aliases: dict[str, str], context: str) -> tuple[str, ...] | None:
    """What a call calls, and its constant arguments, which may choose another behaviour."""
    if not isinstance(call, ast.Call):
        return None
    first, *rest = ast.unparse(call.func).split(".")
    first, *rest = (*aliases.get(first, first).split("."), *rest)
    if first in ("torch", "F", "tuple", "list"):
        return None
    arguments = (*call.args, *(keyword.value for keyword in call.keywords))
    constants = (repr(argument.value) for argument in arguments if isinstance(argument, ast.Constant))
    return ("ctx" if first == context else first, *rest, *constants)
