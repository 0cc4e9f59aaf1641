"""Edits after which a write no longer lands in the saved tensor. They may change what other code sees."""

import ast
from collections.abc import Iterator, Sequence
from itertools import pairwise

from torch_vprof import torch_facts
from torch_vprof.analysis.findings.syntax import Write, as_write, callee_name, keyword_value
from torch_vprof.analysis.fixes.edits import Edit, Edits, Source

_INPLACE = torch_facts.INPLACE_ARGUMENT.text
_MOST_CONSTRUCTORS_TRIED_ALONE = 3


def clone_before(source: Source, statement: ast.stmt, target: str) -> Edits:
    if source.indentation(statement) is None:
        return ()
    return (source.line_before(statement, f"{target} = {target}.clone()"),)


def spell_out(source: Source, node: ast.AST, write: Write, target: str) -> Edits:
    """Where the write is a statement of its own, its result is bound to `target`."""
    statement = source.statement(node)
    if isinstance(statement, ast.AugAssign) and write.form == "augmented":
        return (_binary(source, statement, write.symbol),)
    if (edit := _without_write(source, node, write)) is None:
        return ()
    binding = source.insert(source.start(statement), f"{target} = ")
    return (binding, edit) if is_alone(statement, write) else (edit,)


def is_alone(statement: ast.stmt, write: Write) -> bool:
    return as_write(statement.value if isinstance(statement, ast.Expr) else statement) == write


def _binary(source: Source, statement: ast.AugAssign, symbol: str) -> Edit:
    target = source.text(statement.target)
    rest = source.between(source.end(statement.target), source.end(statement)).partition("=")[2].lstrip(" \t")
    plain = ast.parse(f"(_ {symbol} {rest})", mode="eval").body
    if not isinstance(plain, ast.BinOp) or ast.dump(plain.right) != ast.dump(statement.value):
        rest = f"({rest})"
    return source.replace(statement, f"{target} = {target} {symbol} {rest}")


def _without_write(source: Source, node: ast.AST, write: Write) -> Edit | None:
    """Drop the call's `out=`, or the underscore from its name."""
    for call in (each for each in ast.walk(node) if isinstance(each, ast.Call) and as_write(each) == write):
        for before, argument in pairwise(_arguments(call)):
            if write.form == "out" and isinstance(argument, ast.keyword) and argument.arg == "out":
                gap = source.between(source.end(before), source.start(argument))
                return Edit(source.file, source.end(before), source.end(argument), gap.partition(",")[0])
        if write.form != "out":
            line, column = source.end(call.func)
            return Edit(source.file, (line, column - 1), (line, column), "")
    return None


def inplace_calls(node: ast.AST) -> list[ast.Call]:
    return [each for each in ast.walk(node) if isinstance(each, ast.Call) and _inplace_flag(each)]


def inplace_constructors(
    sources: Sequence[Source], kind: str, names: Sequence[str]
) -> Iterator[list[tuple[Source, ast.Call]]]:
    """`names` are the modules that wrote. No trace says where a module was built, so several are offered."""
    calls = [(source, call) for source in sources for call in calls_of(source, kind) if _inplace_flag(call)]
    attributes = {name.rpartition(".")[2] for name in names}
    named = [(source, call) for source, call in calls if _assigned_to(source, call) in attributes]
    alone = [[call] for call in calls] if len(calls) <= _MOST_CONSTRUCTORS_TRIED_ALONE else []
    return filter(None, (named, *alone, calls))


def switch_off(calls: Sequence[tuple[Source, ast.Call]]) -> Edits:
    return tuple(source.replace(flag, "False") for source, call in calls if (flag := _inplace_flag(call)))


def _inplace_flag(call: ast.Call) -> ast.expr | None:
    given = [keyword.value for keyword in call.keywords if keyword.arg == _INPLACE]
    given += [last for last in call.args[-1:] if ast.unparse(last) in ("True", _INPLACE)]
    return next((flag for flag in given if ast.unparse(flag) != "False"), None)


def _assigned_to(source: Source, call: ast.Call) -> str | None:
    parent = source.parent(call)
    return ast.unparse(parent.targets[0]).rpartition(".")[2] if isinstance(parent, ast.Assign) else None


def stop_reentering(source: Source, node: ast.AST) -> Iterator[Edit]:
    call = _reentrant_call(source, node) if isinstance(node, ast.stmt) else node
    if isinstance(call, ast.Call) and _arguments(call):
        yield pass_false(source, call, "use_reentrant")


def _reentrant_call(source: Source, statement: ast.stmt) -> ast.Call | None:
    """Python 3.10 gives only the statement, in which any other call may enclose the checkpoint's."""
    flags = {n: keyword_value(n, "use_reentrant") for n in ast.walk(statement) if isinstance(n, ast.Call)}
    calls = [call for call, flag in flags.items() if flag is None or ast.unparse(flag) != "False"]
    named = calls_of(source, "checkpoint")
    found = [call for call in calls if flags[call]] or [call for call in calls if call in named] or calls
    return found[0] if len(found) == 1 else None


def pass_false(source: Source, call: ast.Call, option: str) -> Edit:
    if given := keyword_value(call, option):
        return source.replace(given, "False")
    last = source.end(_arguments(call)[-1])
    line, column = source.end(call)
    # The span of an argument leaves out the brackets around it.
    in_brackets = ")" in source.between(last, (line, column - 1)).partition(",")[0]
    return source.insert((line, column - 1) if in_brackets else last, f", {option}=False")


def calls_of(source: Source, name: str) -> list[ast.Call]:
    nodes = list(ast.walk(source.tree))
    names = {name} | {n.asname for n in nodes if isinstance(n, ast.alias) and n.name == name and n.asname}
    return [
        node
        for node in nodes
        if isinstance(node, ast.Call) and callee_name(node) in names and _arguments(node)
    ]


def _arguments(call: ast.Call) -> list[ast.expr | ast.keyword]:
    arguments: list[ast.expr | ast.keyword] = [*call.args, *call.keywords]
    return sorted(arguments, key=lambda argument: (argument.lineno, argument.col_offset))
