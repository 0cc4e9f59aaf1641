"""Note what each backward pass of a run gives, and stop when told to."""

import gc
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from multiprocessing.connection import Client, Connection
from typing import Any, cast

import torch
import torch.utils.checkpoint
from torch._subclasses.fake_tensor import is_fake
from torch.utils.weak import WeakIdKeyDictionary

from torch_vprof import torch_facts
from torch_vprof.recording.graphs.hidden_writes import reachable
from torch_vprof.recording.identity import current_identity
from torch_vprof.recording.models import name_all
from torch_vprof.recording.recorder import RECORDER
from torch_vprof.recording.settings import Settings
from torch_vprof.recording.trial.digests import digest
from torch_vprof.recording.trial.protocol import Digest, Pass, Plan
from torch_vprof.recording.trial.refused_writes import AllowRefusedWrites
from torch_vprof.recording.trial.repeatable import make_repeatable
from torch_vprof.recording.trial.state import digest_state

_STOPPED = 75  # not 0, so that a launcher or a shell script stops too
_ENGINE_ARGUMENTS = (
    *("tensors", "grad_tensors", "keep_graph", "create_graph"),
    *("inputs", "allow_unreachable", "accumulate_grad"),
)


def install(plan: Plan, settings: Settings) -> None:
    make_repeatable(current_identity().rank)
    if plan.mode.plain:
        setattr(torch.utils.checkpoint, "checkpoint", _call_directly)  # noqa: B010
        torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved).__enter__()
    refused = AllowRefusedWrites()
    if plan.mode.lenient:
        cast(Any, refused).__enter__()
    probe = _Probe(plan, settings, refused)

    # Megatron calls the engine itself, past `backward` and `grad`.
    class Engine(torch._C._ImperativeEngine):
        def run_backward(self, *args: Any, **options: Any) -> Any:
            # A compiled function may call backward, and Dynamo would then try to compile the probe.
            compiler = torch._C._dynamo.eval_frame.set_eval_frame(None)
            try:
                options = dict(zip(_ENGINE_ARGUMENTS, args, strict=False), **options)
                options["keep_graph"] |= plan.mode.retains
                return probe.observe(partial(super().run_backward, **options), options)
            finally:
                torch._C._dynamo.eval_frame.set_eval_frame(compiler)

    torch.autograd.Variable._execution_engine = Engine()


def _call_directly(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    own = [option.text for option in torch_facts.CHECKPOINT_OPTIONS]
    return function(*args, **{name: value for name, value in options.items() if name not in own})


class _Probe:
    def __init__(self, plan: Plan, settings: Settings, refused: AllowRefusedWrites) -> None:
        self._plan = plan
        self._settings = settings
        self._refused = refused
        self._names: Any = WeakIdKeyDictionary()
        # Those that reentrant checkpoints reach. The leaves that a checkpoint makes of its inputs are dead
        # by the end of the pass, and a run without checkpoints has none.
        self._nested_leaves: list[weakref.ref[torch.Tensor]] = []
        self._forget_connection()
        os.register_at_fork(after_in_child=self._forget_connection)

    def _forget_connection(self) -> None:
        self._connection: Connection | None = None
        self._lock = threading.Lock()

    def observe(self, run: Callable[[], Any], options: dict[str, Any]) -> Any:
        roots, inputs = options["tensors"], options.get("inputs") or ()
        losses = [root for root in roots if isinstance(root, torch.Tensor)]
        if any(map(is_fake, losses)):  # the compiler is tracing, which it skips once its cache is warm
            return run()
        accumulates = options.get("accumulate_grad")
        nodes = reachable(roots) if accumulates else []
        leaves = _leaves(roots, nodes) if accumulates else []
        if torch._C._current_graph_task_id() != -1:
            self._nested_leaves += map(weakref.ref, leaves)
            return run()
        noted = _digests([("", loss) for loss in losses])
        # Before the pass, since after a refused write all that it computes is wrong.
        with _unseen(), torch._C.DisableTorchFunction():
            state = digest_state(sys._getframe())
        try:
            result = run()
        except Exception:
            self._send(noted, ())
            raise
        finally:
            nested, self._nested_leaves = self._nested_leaves, []
        leaves += [leaf for reference in nested if (leaf := reference()) is not None]
        gradients = self._accumulated(leaves, bool(inputs)) if accumulates else self._named(inputs, result)
        reached = self._reached(leaves) if accumulates else ()
        self._send(noted, _digests(gradients), reached=reached, reuses_graph=_mark_as_run(nodes), state=state)
        return result

    def _reached(self, leaves: list[torch.Tensor]) -> tuple[tuple[str, tuple[int, ...]], ...]:
        operands, self._refused.operands = self._refused.operands, []
        unique = list(
            {id(leaf): leaf for leaf in (*leaves, *_leaves(operands, reachable(operands)))}.values()
        )
        self._learn_names(unique)
        return tuple(
            (self._names.get(leaf, ""), () if leaf.is_nested else tuple(leaf.shape)) for leaf in unique
        )

    def _accumulated(self, leaves: list[torch.Tensor], only_some: bool) -> list[tuple[str, torch.Tensor]]:
        self._learn_names(leaves)
        # FSDP moves a gradient from the gathered parameter, which is the leaf, to its shard.
        if not only_some and any(_gradient(leaf) is None and leaf.requires_grad for leaf in leaves):
            leaves = [*leaves, *(tensor for tensor in self._names if tensor.is_leaf)]
        unique = list({id(leaf): leaf for leaf in leaves}.values())
        return self._named(unique, [_gradient(leaf) for leaf in unique])

    def _named(self, inputs: Sequence[Any], gradients: Sequence[Any]) -> list[tuple[str, torch.Tensor]]:
        self._learn_names(inputs)
        return [
            (self._names.get(each, "") if isinstance(each, torch.Tensor) else "", gradient)
            for each, gradient in zip(inputs, gradients, strict=False)
            if gradient is not None
        ]

    def _learn_names(self, tensors: Sequence[Any]) -> None:
        new = [each for each in tensors if isinstance(each, torch.nn.Parameter) and each not in self._names]
        if new:
            modules = [each for each in gc.get_objects() if issubclass(type(each), torch.nn.Module)]
            for tensor, name, model, is_parameter in name_all(modules, new)[1]:
                if is_parameter:
                    # A bare `weight` would not say whose it is.
                    whole = name if b"." in name or not name else model + b"." + name
                    self._names.setdefault(tensor, whole.decode())

    def _send(self, losses: tuple[Digest, ...], gradients: tuple[Digest, ...], **rest: Any) -> None:
        RECORDER.flush(self._settings, wait=True)
        with self._lock:
            try:
                self._connection = self._connection or Client(self._plan.socket)
                allowed = len(self._refused.lines)
                self._connection.send(Pass(current_identity().rank, losses, gradients, allowed, **rest))
                self._connection.recv_bytes()
            except (OSError, EOFError):
                if self._plan.unwinds:
                    sys.exit(_STOPPED)
                os._exit(_STOPPED)


def _gradient(leaf: torch.Tensor) -> torch.Tensor | None:
    """Megatron adds each gradient to `main_grad`, and leaves nothing or a placeholder in `grad`."""
    main = getattr(leaf, "main_grad", None)
    return main if isinstance(main, torch.Tensor) else leaf.grad


@contextmanager
def _unseen() -> Iterator[None]:
    with torch.no_grad(), torch._C._DisableFuncTorch(), torch._C._DisableAutocast():
        yield


def _digests(tensors: list[tuple[str, torch.Tensor]]) -> tuple[Digest, ...]:
    try:
        with _unseen():
            return tuple(digest(name, tensor) for name, tensor in tensors)
    except (RuntimeError, TypeError):  # a subclass or a layout that does not give its elements
        return ()


def _leaves(roots: Sequence[Any], nodes: Sequence[Any]) -> list[torch.Tensor]:
    leaves = [root for root in roots if isinstance(root, torch.Tensor) and root.is_leaf]
    return leaves + [node.variable for node in nodes if hasattr(node, "variable")]


def _mark_as_run(nodes: Sequence[Any]) -> bool:
    """Tell whether any was marked already. A leaf's node serves every pass."""
    notes = [node.metadata for node in nodes if not hasattr(node, "variable")]
    was_marked = any(__name__ in each for each in notes)
    for each in notes:
        each[__name__] = True
    return was_marked
