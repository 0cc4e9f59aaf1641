"""Reads what a frame was doing from its recorded source."""

import ast
from functools import lru_cache
from typing import NamedTuple

from torch_vprof import torch_facts
from torch_vprof.trace.model import Frame

_OPERATORS: dict[type[ast.operator], tuple[str, str]] = {
    ast.Add: ("+", "add_"),
    ast.Sub: ("-", "sub_"),
    ast.Mult: ("*", "mul_"),
    ast.Div: ("/", "div_"),
    ast.FloorDiv: ("//", "floor_divide_"),
    ast.Mod: ("%", "remainder_"),
    ast.Pow: ("**", "pow_"),
    ast.MatMult: ("@", "matmul_"),
    ast.BitAnd: ("&", "bitwise_and_"),
    ast.BitOr: ("|", "bitwise_or_"),
    ast.BitXor: ("^", "bitwise_xor_"),
    ast.LShift: ("<<", "bitwise_left_shift_"),
    ast.RShift: (">>", "bitwise_right_shift_"),
}
_LONGEST_QUOTE = 40


class Write(NamedTuple):
    # "augmented" (x += y), "method" (x.add_(y)), "function" (relu_(x)), "out", "assignment" (x[i] = y), or
    # "call" for `a.clamp_(b)`, which writes to `a` if that is a tensor and to `b` if it is a module.
    form: str
    target: str  # the expression that is written to; for "call", both candidates
    method: str = ""  # "add_", also for `+=`
    symbol: str = ""  # "+"
    indexed: str | None = None  # `x`, where the target is `x[...]`
    sliced: bool = False  # the key has a slice or an ellipsis, so `x` is a tensor
    compound: bool = False  # the right-hand side needs brackets after a binary operator


def parse_write(frame: Frame | None, op: str | None = None) -> Write | None:
    """The write that the frame was running, or None where the source does not show it."""
    tree = _parse(frame) if frame else None
    if tree is None:
        return None
    writes = [write for node in ast.walk(tree) if (write := as_write(node))]
    # Without columns (Python 3.10) the whole line is parsed, and it may hold several writes.
    named = [write for write in writes if write.method == method_of(op or "") and not write.symbol]
    if frame and frame.column is not None:
        named = [write for write in [as_write(_outermost(tree))] if write]
    elif not named and len(writes) == 1 and (not op or writes[0].form in ("augmented", "assignment", "out")):
        named = writes
    return named[0] if len(named) == 1 and len(named[0].target) <= _LONGEST_QUOTE else None


def method_of(operator: str) -> str:
    """`add_`, for `aten::add_.Tensor`."""
    return operator.rpartition("::")[2].partition(".")[0]


@lru_cache(maxsize=8192)
def forwards_arguments(frame: Frame, any_callee: bool) -> bool:
    """Tell whether the frame is running just `function(*args, **kwargs)`."""
    call = _running_call(frame) if any("**" in line for line in frame.source) else None
    return (
        call is not None
        and (any_callee or isinstance(call.func, ast.Name))
        and [type(argument) for argument in call.args] in ([ast.Starred], [ast.Name, ast.Starred])
        and [keyword.arg for keyword in call.keywords] == [None]
    )


def passes_operator_on(frame: Frame) -> bool:
    """Tell whether a handler's line calls the operator that it was given, and names none of its own."""
    call = _running_call(frame)
    if call is None:
        return not frame.source
    if as_write(call):
        return False
    if isinstance(call.func, ast.Attribute) and any(
        protocol.text == call.func.attr for protocol in torch_facts.TENSOR_PROTOCOLS
    ):
        return True
    return isinstance(call.func, ast.Name) or any(isinstance(argument, ast.Starred) for argument in call.args)


def _running_call(frame: Frame) -> ast.Call | None:
    tree = _parse(frame)
    node = _outermost(tree) if tree else None
    # Without columns (Python 3.10) the whole statement is parsed.
    if frame.column is None and isinstance(node, ast.Return | ast.Assign):
        node = node.value
    return node if isinstance(node, ast.Call) else None


def _parse(frame: Frame) -> ast.Module | None:
    lines = [line.encode(errors="replace") for line in frame.source]
    if lines and frame.column is not None and frame.end_column is not None:
        lines[-1] = lines[-1][: frame.end_column]
        # In a chain of calls over several lines, a frame starts at its method's name and has no owner. One
        # that cannot be assigned to stands in, or the method would read as a function.
        owner = b"_()." if lines[0][: frame.column].rstrip().endswith(b".") else b""
        lines[0] = owner + lines[0][frame.column :]
    text = b"\n".join(lines).decode(errors="replace").strip()
    # The brackets let a chain of calls span lines, and the braces take a whole line that is a dict's item.
    # A store to `x[...]` spans only its target.
    for candidate in (f"{text} = _" if frame.subscript else text, text, f"({text}\n)", f"{{{text}\n}}"):
        try:
            return ast.parse(candidate)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            continue
    return None


def _outermost(tree: ast.Module) -> ast.AST:
    statement = tree.body[0] if tree.body else tree
    return statement.value if isinstance(statement, ast.Expr) else statement


def as_write(node: ast.AST) -> Write | None:
    if isinstance(node, ast.AugAssign):
        symbol, method = _OPERATORS[type(node.op)]
        compound = isinstance(node.value, ast.BinOp | ast.BoolOp | ast.Compare | ast.IfExp)
        return _write("augmented", node.target, method)._replace(symbol=symbol, compound=compound)
    if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Subscript):
        return _write("assignment", node.targets[0])
    if not isinstance(node, ast.Call):
        return None
    if out := keyword_value(node, "out"):
        return _write("out", out)
    name = callee_name(node)
    if not name.endswith("_") or name.endswith("__"):
        return None
    first = node.args[0] if node.args else keyword_value(node, "input")
    if not isinstance(node.func, ast.Attribute):
        return _write("function", first, name) if first else None
    owner = ast.unparse(node.func.value)
    # A module can be imported under any name, so only the shape of the call can rule one out.
    may_be_module = all(part.isidentifier() for part in owner.split(".")) and not owner.endswith(".data")
    if not first or _is_literal(first) or not may_be_module or name in torch_facts.ONLY_METHODS:
        return _write("method", node.func.value, name)
    if owner.partition(".")[0] == "torch":
        return _write("function", first, name)
    return Write("call", f"{owner}, {ast.unparse(first)}", name)


def callee_name(call: ast.Call) -> str:
    """`relu`, for `relu(x)` and `F.relu(x)` alike."""
    return str(getattr(call.func, "attr", None) or getattr(call.func, "id", ""))


def keyword_value(call: ast.Call, name: str) -> ast.expr | None:
    return next((keyword.value for keyword in call.keywords if keyword.arg == name), None)


def _is_literal(node: ast.expr) -> bool:
    return isinstance(node.operand if isinstance(node, ast.UnaryOp) else node, ast.Constant)


def _write(form: str, target: ast.expr, method: str = "") -> Write:
    write = Write(form, ast.unparse(target), method)
    if not isinstance(target, ast.Subscript):
        return write
    keys = target.slice.elts if isinstance(target.slice, ast.Tuple) else [target.slice]
    constants = [key.value for key in keys if isinstance(key, ast.Constant)]
    if any(isinstance(constant, str) for constant in constants):
        return write  # a string selects from a dict, which holds whole tensors
    sliced = ... in constants or any(isinstance(key, ast.Slice) for key in keys)
    return write._replace(indexed=ast.unparse(target.value), sliced=sliced)
