"""Edits that give backward a copy, and leave the write as it is."""

import ast
from collections.abc import Iterator

from torch_vprof import torch_facts
from torch_vprof.analysis.findings.syntax import as_write, keyword_value
from torch_vprof.analysis.fixes.edits import Edit, Edits, Source

# Any other expression makes a new tensor that nobody else could write to, or no tensor at all.
_MAY_BE_SHARED = ast.Name | ast.Attribute | ast.Subscript | ast.Call | ast.IfExp | ast.BoolOp | ast.NamedExpr
_USUAL_MODULES = ("torch", "nn", "F", "self")
_NO_TENSORS = ("dim", "keepdim", "dtype", "device", "eps", "p", "reduction", "training", "use_reentrant")


def written_parts(source: Source, node: ast.AST) -> set[ast.AST]:
    """All that lies inside the target of a write. A clone there would take the write, and lose it."""
    targets: list[ast.AST | None] = []
    for each in ast.walk(node):
        if isinstance(getattr(each, "ctx", None), ast.Store):
            targets.append(each)
        elif isinstance(each, ast.Call) and _asks_for_inplace(each):
            targets += each.args[:1]
        elif isinstance(each, ast.Call) and (write := as_write(each)):
            owner = each.func.value if isinstance(each.func, ast.Attribute) else None
            if write.form == "out":
                targets.append(keyword_value(each, "out"))
            elif owner and not _is_module(source, owner):
                targets.append(owner)
            else:
                targets += each.args[:1] or [keyword_value(each, "input")]
    return {part for target in targets if target for part in ast.walk(target)}


def _asks_for_inplace(call: ast.Call) -> bool:
    flag = keyword_value(call, torch_facts.INPLACE_ARGUMENT.text)
    return flag is not None and ast.unparse(flag) != "False"


def shared_operands(source: Source, node: ast.AST, may_be_method: bool) -> list[list[ast.expr]]:
    """The operands that may be a saved tensor, with those together that are spelled alike."""
    operands: dict[str, list[ast.expr]] = {}
    for operand in _operands(source, node, may_be_method):
        if isinstance(operand, _MAY_BE_SHARED):
            operands.setdefault(ast.unparse(operand), []).append(operand)
    return list(operands.values())


def cloned(source: Source, node: ast.expr) -> Edits:
    if not isinstance(node, ast.Name | ast.Attribute | ast.Subscript | ast.Call):
        return source.insert(source.start(node), "("), source.insert(source.end(node), ").clone()")
    return (source.insert(source.end(node), ".clone()"),)


def in_block(source: Source, node: ast.AST, manager: str) -> Iterator[Edits]:
    """Put the node's statement under `with`. Only a whole file tells what it calls `torch`."""
    statements = (each for each in source.outwards(node) if isinstance(each, ast.stmt))
    statement = next((each for each in statements if source.indentation(each) is not None), None)
    # The manager would stay on in whatever runs while the statement is suspended.
    pauses = ast.Yield | ast.YieldFrom | ast.Await
    if not source.is_whole or not statement or any(isinstance(each, pauses) for each in ast.walk(statement)):
        return
    torch, imports = _torch_name(source)
    header = f"with {manager.replace('torch', torch)}:"
    indentation = source.indentation(statement) or ""
    in_strings = {
        line
        for each in ast.walk(statement)
        if isinstance(each, ast.Constant | ast.JoinedStr)
        for line in range(each.lineno + 1, (each.end_lineno or 0) + 1)
    }
    indents = [
        source.insert((line, 0), "\t" if "\t" in indentation else "    ")
        for line in range(statement.lineno, (statement.end_lineno or 0) + 1)
        if line not in in_strings and source.lines[line - 1].strip()
    ]
    yield *imports, source.line_before(statement, header), *indents


def _torch_name(source: Source) -> tuple[str, list[Edit]]:
    """What the file calls torch, and the edit that imports it if it does not."""
    for statement in source.tree.body:
        for alias in statement.names if isinstance(statement, ast.Import) else ():
            if alias.name == "torch" or (alias.name.startswith("torch.") and not alias.asname):
                return alias.asname or "torch", []
    code = [
        statement
        for statement in source.tree.body
        if not (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant))
        and getattr(statement, "module", None) != "__future__"
    ]
    first = next((each for each in code if str(getattr(each, "module", "")).startswith("torch")), code[0])
    line = min(each.lineno for each in [first, *getattr(first, "decorator_list", ())])
    return "torch", [source.line_before(first, "import torch")._replace(start=(line, 0), end=(line, 0))]


def _operands(source: Source, node: ast.AST, may_be_method: bool) -> Iterator[ast.expr]:
    if isinstance(node, ast.BinOp):
        yield from (node.left, node.right)
    elif isinstance(node, ast.AugAssign):
        yield node.value
    elif isinstance(node, ast.Subscript):
        yield from _items(node.slice)
    elif isinstance(node, ast.Call):
        if may_be_method and isinstance(node.func, ast.Attribute) and not _is_module(source, node.func.value):
            yield node.func.value
        for argument in (*node.args, *(each.value for each in node.keywords if each.arg not in _NO_TENSORS)):
            yield from _items(argument)


def _items(node: ast.expr) -> list[ast.expr]:
    return node.elts if isinstance(node, ast.Tuple | ast.List) else [node]


def _is_module(source: Source, node: ast.expr) -> bool:
    path = ast.unparse(node).split(".")
    imported = {(n.asname or n.name).split(".")[0] for n in ast.walk(source.tree) if isinstance(n, ast.alias)}
    is_attribute = path[0] == "self" and len(path) > 1
    return all(map(str.isidentifier, path)) and path[0] in {*_USUAL_MODULES, *imported} and not is_attribute
