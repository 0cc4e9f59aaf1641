"""What the C++ recorder asks of Python.

A thread of the program waits for each call, possibly in the middle of an import, and the call may run on
another thread. So nothing here may import, or take a lock that the program could hold.
"""

from collections.abc import Callable, Sequence
from types import CodeType

from torch_vprof.recording import cached_results, frames, models
from torch_vprof.recording.graphs import calls
from torch_vprof.recording.replicas import Replicas

_REPLICAS = Replicas()


class Callbacks:
    """Describes frames and models. `Recorder` adds the files."""

    find_graph_call = staticmethod(calls.find_call)
    line_of_traced_save = staticmethod(calls.line_of_traced_save)
    line_of_traced_write = staticmethod(calls.line_of_traced_write)
    dynamo_may_recover = staticmethod(calls.dynamo_may_recover)
    find_cached_result = staticmethod(cached_results.find)
    name_inner_tensors = staticmethod(models.inner_tensor_names)
    find_replicas = _REPLICAS.find
    list_replicas = _REPLICAS.tensors

    def describe_frames(self, instructions: Sequence[tuple[CodeType, int]]) -> list[tuple[str, int]]:
        self.check_rank()
        return [frames.describe(code, offset) for code, offset in instructions]

    def name_models(
        self, modules: Sequence[object], parameters: Sequence[object]
    ) -> tuple[object, object, bool]:
        self.check_rank()
        labels, tensors = models.name_all(modules, parameters)
        return labels, tensors, _REPLICAS.note_roots(module for module, name, _ in labels if not name)

    def check_rank(self) -> None:
        """A process that has joined a job goes on to run new lines, so this is called soon after."""

    def open_files(self, has_saved: bool) -> None:
        """Called while a trace has no file, at a save or when the buffer of events is full."""

    def resume_in_rank(self) -> None:
        """Called in a forked child at its first collective."""

    def judge_unreported(
        self, unreported: Sequence[tuple[object, int]], may_raise: bool
    ) -> Callable[[], None] | None:
        """Given traces and the ids of their records, return what the program's own thread is to run."""
        return None
