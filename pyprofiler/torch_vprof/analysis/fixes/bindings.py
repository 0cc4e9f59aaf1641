"""Where one file assigns and reads each name, and which assignments may reach a use."""

import ast
from collections import defaultdict
from functools import cache

from torch_vprof.analysis.fixes.edits import Source

_FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_REGISTERING = ("register_buffer", "register_parameter")


class Bindings:
    """A name is a variable, or an attribute such as `self.norm`."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._variables = cache(_variables)
        self._mentions: dict[tuple[ast.AST, str], list[ast.Name | ast.Attribute]] = defaultdict(list)
        self._from_torch = set()
        self.registered: dict[object, list[ast.expr]] = defaultdict(list)  # buffers and parameters, by name
        for node in ast.walk(source.tree):
            if isinstance(node, ast.Name | ast.Attribute):
                self._mentions[self._key(node)].append(node)
            elif isinstance(node, ast.Call) and getattr(node.func, "attr", "") in _REGISTERING:
                arguments = [*node.args, *(each.value for each in node.keywords)]
                self.registered[getattr(arguments[0], "value", "") if arguments else ""] += arguments[1:2]
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                if (getattr(node, "module", None) or alias.name).partition(".")[0] == "torch":
                    self._from_torch.add(alias.asname or alias.name.partition(".")[0])

    def is_of_torch(self, node: ast.expr) -> bool:
        path = ast.unparse(node).split(".")
        return path[0] in self._from_torch and all(map(str.isidentifier, path))

    def loads(self, name: ast.expr) -> list[ast.expr]:
        return [each for each in self._mentions[self._key(name)] if isinstance(each.ctx, ast.Load)]

    def stores(self, name: ast.expr) -> list[ast.expr]:
        """`x += 1` is none, since it keeps a tensor."""
        stores = (each for each in self._mentions[self._key(name)] if isinstance(each.ctx, ast.Store))
        return [each for each in stores if not isinstance(self._source.parent(each), ast.AugAssign)]

    def values(self, name: ast.expr) -> list[ast.expr | None]:
        """What may have been assigned to it by now. None stands for an argument, and all else unknown."""
        if not isinstance(name, ast.Name):
            stores = self.stores(name)
            is_own = ast.unparse(name) in map(ast.unparse, stores)
            elsewhere = self._source.project.sets(getattr(name, "attr", ""), apart_from=self._source.file)
            return [self._assigned(each) if is_own else None for each in stores] + [None] * elsewhere
        last = self._last_store(name)
        values = [self._assigned(s) for s in self.stores(name) if s is last or self.may_precede(s, name)]
        is_global = self._key(name)[0] is self._source.tree
        return values if last or (is_global and values) else [*values, None]

    def may_precede(self, node: ast.expr, name: ast.expr) -> bool:
        """Tell whether `node` may run before this use of a name, and after its last certain assignment."""
        source, last = self._source, self._last_store(name)
        loops = {each for each in source.outwards(name) if isinstance(each, ast.For | ast.While)}
        if self._function(node) is not self._function(name):
            return True
        if loops.difference(source.outwards(last)).intersection(source.outwards(node)):
            return True
        if source.statement(node) is source.statement(name):
            return node not in self.stores(name)
        return (
            (source.end(source.statement(last)) if last else (0, 0)) < source.start(node) < source.start(name)
        )

    def block(self, statement: ast.stmt) -> list[ast.stmt]:
        parent = self._source.parent(statement)
        blocks = (getattr(parent, field, []) for field in ("body", "orelse", "finalbody"))
        return next((block for block in blocks if statement in block), [statement])

    def _last_store(self, name: ast.expr) -> ast.expr | None:
        source = self._source
        around = (each for each in source.outwards(name) if isinstance(each, ast.stmt))
        before = {
            each for outer in around for each in self.block(outer) if source.end(each) <= source.start(outer)
        }
        stores = (each for each in self.stores(name) if self._function(each) is self._function(name))
        certain = (each for each in stores if source.statement(each) in before and self._assigned(each))
        return max(certain, key=source.start, default=None)

    def _assigned(self, store: ast.expr) -> ast.expr | None:
        parent = self._source.parent(store)
        if isinstance(parent, ast.Tuple) and isinstance(whole := self._assigned(parent), ast.Tuple):
            return whole.elts[parent.elts.index(store)] if len(whole.elts) == len(parent.elts) else None
        return parent.value if isinstance(parent, ast.Assign) and len(parent.targets) == 1 else None

    def _key(self, name: ast.expr) -> tuple[ast.AST, str]:
        """A variable belongs to its function. An attribute may be set through any name of its owner."""
        if not isinstance(name, ast.Name):
            return self._source.tree, f".{getattr(name, 'attr', '')}"
        functions = (each for each in self._source.outwards(name) if isinstance(each, _FUNCTIONS))
        return next((f for f in functions if name.id in self._variables(f)), self._source.tree), name.id

    def _function(self, node: ast.AST) -> ast.AST | None:
        return next((each for each in self._source.outwards(node) if isinstance(each, _FUNCTIONS)), None)


def _variables(function: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) -> set[str]:
    parts = list(ast.walk(function))
    stored = {each.id for each in parts if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)}
    outer = {name for each in parts if isinstance(each, ast.Global) for name in each.names}
    outer |= {
        name
        for each in ast.iter_child_nodes(function)
        if isinstance(each, ast.Nonlocal)
        for name in each.names
    }
    return {each.arg for each in ast.walk(function.args) if isinstance(each, ast.arg)} | stored - outer
