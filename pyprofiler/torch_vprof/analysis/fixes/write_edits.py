"""Edits after which a write no longer lands in the saved tensor. They may change what other code sees."""

import ast
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

from torch_vprof import torch_facts
from torch_vprof.analysis.findings.example import Example
from torch_vprof.analysis.findings.syntax import Write, as_write
from torch_vprof.analysis.fixes.edits import Edit, Fix, Source
from torch_vprof.analysis.fixes.rewrites import NEW_TENSOR, ON_COPY, Rewrite

_INPLACE = torch_facts.INPLACE_ARGUMENT.text
_MOST_CONSTRUCTORS_TRIED_ALONE = 3
_UNUSED = (
    "Nothing after that line uses `{}`, so the write now has no effect. If its result was meant to be used, "
    "return it or store it."
)


def spell_out(source: Source, node: ast.AST, write: Write, rewrite: Rewrite) -> Fix | None:
    """The edits that `rewrite` puts in words."""
    statement = next(each for each in source.outwards(node) if isinstance(each, ast.stmt))
    target = rewrite.rebinds
    if target is None:
        return None
    parts = (each for each in ast.walk(statement) if isinstance(each, ast.Subscript))
    as_written = next((source.text(each) for each in parts if ast.unparse(each) == target), target)
    target = as_written if as_written.isprintable() else target
    if rewrite.reason == ON_COPY:
        if source.indentation(statement) is None:
            return None
        edits = [source.line_before(statement, f"{target} = {target}.clone()")]
        return Fix(tuple(edits), f"Clone `{target}` before the write. {ON_COPY}")
    if isinstance(statement, ast.AugAssign) and write.form == "augmented":
        edits = [_binary(source, statement, write.symbol)]
    elif edit := _without_write(source, node, write):
        is_alone = isinstance(statement, ast.Expr) and as_write(statement.value) == write
        edits = [source.insert(source.start(statement), f"{target} = "), edit] if is_alone else [edit]
    else:
        return None
    return Fix(tuple(edits), f"Compute `{target}` out of place. {NEW_TENSOR}")


def warn_if_unused(fix: Fix, source: Source, node: ast.AST, name: str) -> Fix:
    """`source` must be the whole file."""
    statement = next(each for each in source.outwards(node) if isinstance(each, ast.stmt))
    if not name.isidentifier() or not isinstance(statement, ast.Expr | ast.AugAssign | ast.Assign):
        return fix
    if isinstance(statement, ast.Assign) and not isinstance(statement.targets[0], ast.Subscript):
        return fix
    around = list(source.outwards(statement))
    scope = next(each for each in around if isinstance(each, ast.FunctionDef | ast.Module))
    loops = [each for each in around[: around.index(scope)] if isinstance(each, ast.For | ast.While)]
    since = loops[-1].lineno if loops else (statement.end_lineno or 0) + 1
    used = any(isinstance(n, ast.Name) and n.id == name and n.lineno >= since for n in ast.walk(scope))
    return fix if used else fix._replace(caveat=_UNUSED.format(name))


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


def switch_off_in_call(source: Source, node: ast.AST) -> Iterator[Fix]:
    calls = [each for each in ast.walk(node) if isinstance(each, ast.Call) and _inplace_flag(each)]
    yield from _switched_off([(source, call) for call in calls[:1]], "to the call")


def switch_off_in_constructor(sources: Sequence[Source], kind: str, names: Sequence[str]) -> Iterator[Fix]:
    """`names` are the modules that wrote. No trace says where a module was built, so several are offered."""
    calls = [(source, call) for source in sources for call in _calls(source, kind) if _inplace_flag(call)]
    attributes = {name.rpartition(".")[2] for name in names}
    named = [(source, call) for source, call in calls if _assigned_to(source, call) in attributes]
    alone = [[call] for call in calls] if len(calls) <= _MOST_CONSTRUCTORS_TRIED_ALONE else []
    for group in (named, *alone, calls):
        yield from _switched_off(group, f"where the `{kind}` is built")


def _switched_off(calls: Sequence[tuple[Source, ast.Call]], where: str) -> Iterator[Fix]:
    edits = tuple(source.replace(flag, "False") for source, call in calls if (flag := _inplace_flag(call)))
    if edits:
        yield Fix(edits, f"Pass `{_INPLACE}=False` {where}. {NEW_TENSOR}")


def _inplace_flag(call: ast.Call) -> ast.expr | None:
    given = [keyword.value for keyword in call.keywords if keyword.arg == _INPLACE]
    given += [last for last in call.args[-1:] if ast.unparse(last) in ("True", _INPLACE)]
    return next((flag for flag in given if ast.unparse(flag) != "False"), None)


def _assigned_to(source: Source, call: ast.Call) -> str | None:
    parent = source.parent(call)
    return ast.unparse(parent.targets[0]).rpartition(".")[2] if isinstance(parent, ast.Assign) else None


def buffer_sync_option(example: Example) -> str:
    version = tuple(int(part) for part in re.findall(r"[0-9]{1,4}", example.torch or "")[:2])
    newer = torch_facts.DDP_FORWARD_SYNC_BUFFERS
    return (newer if version >= newer.since else torch_facts.DDP_BROADCAST_BUFFERS).text


def stop_buffer_sync(sources: Sequence[Source], example: Example) -> Iterator[Fix]:
    option, ddp = buffer_sync_option(example), torch_facts.WRAPPERS_OF_MODULE[0].text
    edits = tuple(_pass_false(source, call, option) for source in sources for call in _calls(source, ddp))
    if edits:
        yield Fix(
            edits,
            f"Pass `{option}=False` to `{ddp}`. A forward then leaves the saved buffers alone.",
            "Each rank now keeps its own buffers, so running statistics can drift apart. `SyncBatchNorm` "
            "keeps those in step.",
        )


def stop_reentering(source: Source, node: ast.AST) -> Iterator[Fix]:
    call = _reentrant_call(source, node) if isinstance(node, ast.stmt) else node
    if isinstance(call, ast.Call) and _arguments(call):
        yield Fix(
            (_pass_false(source, call, "use_reentrant"),),
            "Pass `use_reentrant=False`. The checkpoint then recomputes inside the same graph.",
        )


def _reentrant_call(source: Source, statement: ast.stmt) -> ast.Call | None:
    """Python 3.10 gives only the statement, in which any other call may enclose the checkpoint's."""
    flags = {
        each: [ast.unparse(keyword.value) for keyword in each.keywords if keyword.arg == "use_reentrant"]
        for each in ast.walk(statement)
        if isinstance(each, ast.Call)
    }
    calls = [call for call, flag in flags.items() if flag != ["False"]]
    named = _calls(source, "checkpoint")
    found = [call for call in calls if flags[call]] or [call for call in calls if call in named] or calls
    return found[0] if len(found) == 1 else None


def _pass_false(source: Source, call: ast.Call, option: str) -> Edit:
    for keyword in call.keywords:
        if keyword.arg == option:
            return source.replace(keyword.value, "False")
    last = source.end(_arguments(call)[-1])
    line, column = source.end(call)
    # The span of an argument leaves out the brackets around it.
    in_brackets = ")" in source.between(last, (line, column - 1)).partition(",")[0]
    return source.insert((line, column - 1) if in_brackets else last, f", {option}=False")


def _calls(source: Source, name: str) -> list[ast.Call]:
    nodes = list(ast.walk(source.tree))
    names = {name} | {n.asname for n in nodes if isinstance(n, ast.alias) and n.name == name and n.asname}
    return [
        node for node in nodes if isinstance(node, ast.Call) and _callee(node) in names and _arguments(node)
    ]


def _callee(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", None) or getattr(call.func, "id", ""))


def _arguments(call: ast.Call) -> list[ast.expr | ast.keyword]:
    arguments: list[ast.expr | ast.keyword] = [*call.args, *call.keywords]
    return sorted(arguments, key=lambda argument: (argument.lineno, argument.col_offset))
