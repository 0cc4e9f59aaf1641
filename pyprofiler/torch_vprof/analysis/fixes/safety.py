"""What an edit could change in code that no run reaches, such as an evaluation or another caller.

Each `of_` method gives that risk in a sentence, and nothing where the edit is safe by construction. What
cannot be read off the source is a risk, so a name that is missing from `_NEW` only makes an edit unsafe.
"""

import ast
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise

from torch_vprof import torch_facts
from torch_vprof.analysis.findings.example import Example
from torch_vprof.analysis.findings.stacks import passes_through
from torch_vprof.analysis.findings.syntax import as_write
from torch_vprof.analysis.fixes.bindings import Bindings
from torch_vprof.analysis.fixes.edits import Source
from torch_vprof.trace.model import Frame

# Functions and methods whose result never shares memory with an argument, and layers of that kind.
_NEW = re.compile(
    r"(new_)?(zeros|ones|empty|full|rand|randn|randint)(_like)?|arange|tensor|clone|cat|stack|where|matmul|b?mm"
    r"|linear|conv\dd|(layer_|group_)?norm|normalize|(log_)?softmax|softplus|sigmoid|tanh|exp|log|sqrt|mul|div"
    r"|relu|gelu|silu|sin|cos|abs|square|pow|clamp|masked_fill|sum|mean|std|var|max|min"
)
_ACTIVATION = re.compile(r"Sigmoid|Tanh|Softplus|Mish|Hard\w+|\w+LU6?")
_NEW_LAYER = re.compile(r"Linear|Conv\w+|\w+Norm(\dd)?|Embedding|Sigmoid|Tanh|\w*Softmax|Softplus|\w+LU")
_ALSO_OF_ARRAYS = ("clip", "cumprod", "dot", "max", "mean", "min", "prod", "std", "sum", "take", "var")
_NO_TENSORS = ("device", "dim", "dtype", "item", "ndim", "numel", "numpy", "shape", "size", "tolist")
_TAKE_NUMBERS = re.compile(r"add|sub\w*|mul\w*|\w*div\w*|\w*pow\w*|remainder|fmod|xlog\w+|copysign")
# Nodes, and roles in any node, whose saves a call cannot give as a number or as None.
_ONLY_TENSORS = re.compile(r"(Addmm|Mm|Bmm|Baddbmm|Mv|Dot|Convolution)Backward\d|target|indices")
_REFUSE_HOOKS = re.compile(r"\b(func\.grad|func import .*\bgrad|vjp|jacrev|hessian|jit\.script|fullgraph)")
_PRECISIONS = re.compile(r"\b((half|double)(?=\()|b?float16|float64|autocast|bf16|fp16)\b")
_FORWARD_HOOK = re.compile("forward_hook")
_bindings_of = lru_cache(maxsize=16)(Bindings)


def chain_of(node: ast.expr) -> Iterator[ast.expr]:
    """`x[0].t()`, `x[0].t`, `x[0]` and `x`."""
    yield node
    if isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        yield from chain_of(node.func if isinstance(node, ast.Call) else node.value)


def _last_name(call: ast.Call) -> str:
    return ast.unparse(call.func).rpartition(".")[2]


def _may_write(call: ast.Call) -> bool:
    """For some caller. An activation's `inplace` may be given by position."""
    has_flag = _last_name(call) in ("relu", "relu6", "silu", "selu", "mish") and len(call.args) > 1
    return has_flag or bool(as_write(call) or re.search(r"inplace|, True\)$", ast.unparse(call)))


class Safety:
    def __init__(self, source: Source, example: Example) -> None:
        self._source, self._names, self._evidence = source, _bindings_of(source), example.evidence
        saved, frame = example.saved, example.saved.frame
        self._role, self._loop = self._evidence.role or "", example.read.own
        self._in_layer = passes_through(saved.below, torch_facts.LAYERS)
        self._is_one_layer = sum(each.function == "forward" for each in saved.below) == 1
        in_function = passes_through(saved.below, torch_facts.CUSTOM_FUNCTION)
        self._saver = (
            None  # the expression that saved, where it is known to be an operator or layer of torch's
        )
        if (
            frame
            and frame.column is not None
            and self._role
            and not (in_function or saved.compiled)
            and source.holds(frame)
        ):
            self._saver = source.running(frame)

    def _in_project(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        source = self._source
        return pattern.search("".join(source.lines)) or source.project.search(pattern, apart_from=source.file)

    def of_operand_copy(self, operation: ast.AST, operand: ast.expr) -> str:
        text = ast.unparse(operand)
        is_opaque = isinstance(operation, ast.Call) and not self._calls_torch(operation)
        # An earlier layer of a `Sequential` may have written to it.
        is_opaque |= self._in_layer and bool(self._evidence.saved.version) and not self._is_one_layer
        # Another instance may have been given an activation that works in place.
        is_activation = self._in_layer and _ACTIVATION.fullmatch(self._evidence.saved.module_type or "")
        is_opaque |= bool(is_activation) and self._is_one_layer and not self._is_new(operation)
        if is_opaque or self._role.startswith(("running_", "noise")):
            return f"The call may write to `{text}`, and that write would go to the clone and be lost."
        if self._needs_tensor(operation, operand) or self._is_tensor(operand):
            return ""
        return f"Another caller may pass a number, an array or None as `{text}`, which has no `clone`."

    def of_result_copy(self, operation: ast.expr) -> str:
        if not (self._is_new(operation) or self._is_saved_result(operation)):
            return "The result may be a view or have another name, which would no longer see the write."
        return "" if self._is_tensor(operation) else "For another caller the result may be no tensor."

    def of_hooks(self, frame: Frame) -> str:
        if self._evidence.unrepaired == "in_use":
            return "A `backward` may write to this tensor, and that write would go to the clone and be lost."
        # No other file scripts or transforms the function that calls backward.
        is_loop = self._loop and (self._loop.file, self._loop.function) == (frame.file, frame.function)
        refuses = (
            _REFUSE_HOOKS.search("".join(self._source.lines)) if is_loop else self._in_project(_REFUSE_HOOKS)
        )
        return f"The project uses `{refuses[0]}`, which may refuse saved-tensor hooks." if refuses else ""

    def of_hiding(self, written: ast.expr, rebinds: bool = False) -> str:
        """The write is to make a new tensor instead. With `rebinds`, that takes the old one's name."""
        statement, text = self._source.statement(written), ast.unparse(written)
        is_assigned = text in map(ast.unparse, getattr(statement, "targets", ()))
        keeps_name = rebinds or is_assigned or isinstance(statement, ast.Return)
        if self._is_new(written) or (keeps_name and self._is_unshared(written)):
            return ""
        return f"Another name or view of `{text}` would miss the write."

    def of_promotion(self, statement: ast.stmt, written: ast.expr) -> str:
        """A write keeps its tensor's dtype, but a new tensor takes the widest of its operands'."""
        mixed = self._in_project(_PRECISIONS)
        if mixed and self._inputs(getattr(statement, "value", statement)) - self._inputs(written):
            return f"The project uses `{mixed[0]}`, and another operand may then widen the result's dtype."
        return ""

    def of_call(self, call: ast.Call) -> str:
        """A call of an activation is to stop writing to its argument."""
        if not call.args or isinstance(self._source.parent(call), ast.Expr):
            return "A call whose result is not used would no longer have an effect."
        return self.of_hiding(call.args[0])

    def of_layer(self, constructor: ast.Call) -> str:
        """The same for every call of the layer that is built here."""
        parent = self._source.parent(constructor)
        risk = "A caller may count on the layer's write to its input."
        if isinstance(parent, ast.Call) and self._layer_class(parent) == "Sequential":
            is_fed = any(self._makes_new(a) and b is constructor for a, b in pairwise(parent.args))
            return "" if is_fed else risk
        uses = self._names.loads(parent.targets[0]) if isinstance(parent, ast.Assign) else []
        calls = [(use, self._source.parent(use)) for use in uses]
        risks = [self.of_call(c) if isinstance(c, ast.Call) and c.func is use else risk for use, c in calls]
        return max(risks, default=risk)

    def rebinding_loses(self, written: ast.expr) -> bool:
        """Nothing reads the name after the write, or something reads the old tensor's `.grad` by it."""
        source, loads = self._source, self._names.loads(written)
        wants_grad = any(getattr(source.parent(each), "attr", "") == "grad" for each in loads)
        later = (each for each in loads if source.statement(each) is not source.statement(written))
        is_read = any(self._names.may_precede(written, each) for each in later)
        return source.is_whole and (wants_grad or (isinstance(written, ast.Name) and not is_read))

    def _needs_tensor(self, operation: ast.AST, operand: ast.expr) -> bool:
        if isinstance(operation, ast.BinOp) and isinstance(operation.op, ast.MatMult):
            return self._is_tensor(operation)
        if not isinstance(operation, ast.Call):
            return False
        name, node = _last_name(operation), self._evidence.node or ""
        is_function = self._names.is_of_torch(operation.func)
        if name in _ALSO_OF_ARRAYS and not is_function:
            return False
        takes_sequence = re.search("Rnn|RNN|LSTM|GRU", f"{node} {self._evidence.saved.module_type}")
        is_input = operation.args[:1] == [operand] and (is_function or self._in_layer) and not takes_sequence
        return (
            operand is getattr(operation.func, "value", None)
            or (is_input and not _TAKE_NUMBERS.fullmatch(name))
            or (operation is self._saver and any(map(_ONLY_TENSORS.fullmatch, (node, self._role))))
        )

    def _calls_torch(self, call: ast.Call) -> bool:
        """A callee that is an argument may be anything for another caller."""
        if call is self._saver and isinstance(call.func, ast.Name) and not self._names.is_of_torch(call.func):
            return self._in_layer and None not in self._names.values(call.func)
        return call is self._saver or self._is_new(call)

    def _is_saved_result(self, node: ast.AST) -> bool:
        """The operator made it, since its version was 0."""
        is_result = self._role.startswith("result") and self._evidence.saved.version == 0
        is_result &= node is self._saver
        return is_result and isinstance(node, ast.Call) and self._calls_torch(node) and not _may_write(node)

    def _layer_class(self, node: ast.AST | None) -> str:
        name = _last_name(node) if isinstance(node, ast.Call) and self._names.is_of_torch(node.func) else ""
        return name if name[:1].isupper() else ""

    def _layers(self, call: ast.Call) -> list[ast.expr | None]:
        """The constructors of the callee, if it can only be one of torch's layers."""
        values = self._names.values(call.func)
        return values if all(map(self._layer_class, values)) else []

    def _makes_new(self, constructor: ast.expr | None) -> bool:
        """A forward hook may keep any layer's output."""
        name, text = self._layer_class(constructor), ast.unparse(constructor) if constructor else ""
        is_inplace = "inplace" in text or (name.endswith("LU") and not text.endswith("()"))
        return bool(_NEW_LAYER.fullmatch(name)) and not is_inplace and not self._in_project(_FORWARD_HOOK)

    def _is_new(self, node: ast.AST | None) -> bool:
        if not isinstance(node, ast.Call):
            return isinstance(node, ast.BinOp)
        if _may_write(node):
            return False
        if layers := self._layers(node):
            return all(map(self._makes_new, layers))
        # `x.softmax(-1)` is a tensor's method, but `block.softmax(x)` may be anything.
        is_method = isinstance(node.func, ast.Attribute) and (
            _last_name(node).startswith(("new_", "masked_", "clamp"))
            or all(isinstance(each, ast.Constant | ast.UnaryOp) for each in node.args)
        )
        is_known = _NEW.fullmatch(_last_name(node)) and (is_method or self._names.is_of_torch(node.func))
        return bool(is_known) or (not self._in_layer and self._is_saved_result(node))

    def _is_tensor(self, node: ast.expr | None, seen: frozenset[ast.AST] = frozenset()) -> bool:
        if node is None or node in seen:
            return node is not None
        seen |= {node}
        if isinstance(node, ast.BinOp):
            return self._is_tensor(node.left, seen) or self._is_tensor(node.right, seen)
        if isinstance(node, ast.Subscript) or getattr(node, "attr", "") in ("T", "mT", "data"):
            return self._is_tensor(getattr(node, "value", None), seen)
        if isinstance(node, ast.Call) and _last_name(node) not in _NO_TENSORS:
            is_torchs = self._calls_torch(node) and _last_name(node) not in _ALSO_OF_ARRAYS
            is_torchs = is_torchs or self._names.is_of_torch(node.func) or bool(self._layers(node))
            return is_torchs or self._is_tensor(getattr(node.func, "value", None), seen)
        if not isinstance(node, ast.Name | ast.Attribute):
            return False
        values, attribute = self._names.values(node), getattr(node, "attr", "")
        # A parameter or buffer is a tensor or None, and None would have failed in arithmetic anyway.
        if not isinstance(self._source.parent(node), ast.BinOp | ast.Attribute | ast.Subscript):
            values += self._names.registered[attribute]
        elif not values:
            return f".{self._evidence.tensor and self._evidence.tensor.name}".endswith(f".{attribute}")
        return all(self._is_tensor(each, seen) for each in values or [None]) or self._is_always_written(node)

    def _inputs(self, value: ast.AST) -> set[str]:
        """The arguments, attributes and new tensors that it is computed from. Layers keep a dtype."""
        found, nodes = set(), [value]
        for node in nodes:
            text, parts = ast.unparse(node), list(ast.iter_child_nodes(node))
            if isinstance(node, ast.Name):
                parts = [each for each in self._names.values(node) if each]
                found |= {text} if None in self._names.values(node) else set()
            elif getattr(node, "attr", "") in _NO_TENSORS:
                continue
            elif re.fullmatch(r"self\.\w+|torch\.(zeros|ones|full|eye|randn?|tensor)\(.*", text):
                found.add(text)
                continue
            elif isinstance(node, ast.Call):
                is_method = not (self._names.is_of_torch(node.func) or re.match(r"(self\.)?\w+\(", text))
                parts = parts if is_method else parts[1:]
            nodes += [each for each in parts if each not in nodes]
        return found

    def _is_always_written(self, node: ast.expr) -> bool:
        """Whenever this runs, so does a call such as `mask.zero_()` on the same argument."""
        block = self._names.block(self._source.statement(node))
        writes = filter(None, (as_write(each.value) for each in block if isinstance(each, ast.Expr)))
        is_written = any(each.form == "method" and each.target == ast.unparse(node) for each in writes)
        leaves = any(isinstance(n, ast.Return | ast.Continue) for each in block[:-1] for n in ast.walk(each))
        return is_written and not leaves and not self._names.stores(node)

    def _is_unshared(self, name: ast.expr) -> bool:
        """The name holds a new tensor, which nothing has been given to keep."""
        if not isinstance(name, ast.Name) or not all(map(self._is_new, self._names.values(name))):
            return False
        uses = (each for each in self._names.loads(name) if each is not name)
        return all(self._uses_up(each) for each in uses if self._names.may_precede(each, name))

    def _uses_up(self, node: ast.AST) -> bool:
        """No alias of the node's value outlives the expression around it."""
        parent = self._source.parent(node)
        if self._is_new(parent) or getattr(parent, "attr", "") in _NO_TENSORS:
            return True
        if isinstance(parent, ast.Attribute | ast.Subscript) or getattr(parent, "func", None) is node:
            return isinstance(getattr(parent, "ctx", None), ast.Store) or self._uses_up(parent or node)
        return isinstance(parent, ast.Compare | ast.Expr | ast.If | ast.FormattedValue)
