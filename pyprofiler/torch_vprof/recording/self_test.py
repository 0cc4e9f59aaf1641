"""Check that the hooks work. PyTorch promises none of them.

`check_hooks` runs at every load. The whole test runs once, after a build, as a program of its own: a backward
pass starts autograd's threads and initialises CUDA's driver, which would change the user's process.
"""

import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import torch

from torch_vprof.recording import native
from torch_vprof.recording.callbacks import Callbacks
from torch_vprof.recording.output import Output
from torch_vprof.recording.settings import Settings
from torch_vprof.recording.toolchain import BuildError
from torch_vprof.sizes import DEFAULT_MAX_BYTES
from torch_vprof.trace.reader import read_trace

_EVENT_KINDS = {1: "save", 2: "write", 3: "read", 4: "overwrite"}


def _saved_result() -> torch.Tensor:
    return torch.ones(2, dtype=torch.float32, device="cpu", requires_grad=True).exp()


def _save_write_and_read() -> None:
    result = _saved_result()
    node = result.grad_fn
    result.detach().add_(1)
    with suppress(RuntimeError):
        getattr(node, "_saved_result")  # noqa: B009


def check_hooks(loaded: native.Native) -> None:
    trace = loaded.Trace(DEFAULT_MAX_BYTES)
    loaded.record_to([trace], native.Options())
    try:
        # On a new thread, which has none of the program's modes, such as no_grad or a dispatch mode.
        thread = threading.Thread(target=_save_write_and_read)
        thread.start()
        thread.join()
    finally:
        loaded.record_to([], native.Options())
    if missed := [name for kind, name in _EVENT_KINDS.items() if kind not in trace.buffered_kinds()]:
        raise BuildError(
            f"the recorder's self-test saw no {' or '.join(missed)}. Another library may have hooked torch "
            "first; otherwise use a build of torch from PyPI or conda-forge."
        )


def _backward(result: torch.Tensor) -> None:
    with suppress(RuntimeError):
        torch.autograd.backward(result.sum())


def _make_one_fault_of_each_kind() -> None:
    bumped, hidden, freed, refilled = (_saved_result() for _ in range(4))
    bumped.detach().add_(1)
    hidden.data.add_(1)
    refilled.untyped_storage().resize_(0)
    refilled.untyped_storage().resize_(refilled.nbytes)
    refilled.data.fill_(7)
    for result in (bumped, hidden, freed, freed, refilled):
        _backward(result)


def _main(library: str) -> None:
    loaded = native.install(Path(library), Callbacks())
    with tempfile.TemporaryDirectory() as folder:
        settings = Settings(str(Path(folder, "trace.bin")))
        output = Output(loaded.Trace(settings.max_bytes), settings)
        output.open()
        loaded.record_to([output.trace], native.Options())
        _make_one_fault_of_each_kind()
        loaded.record_to([], native.Options())
        output.finish(seconds=60)
        seen = [
            (item.kind, item.first_step, item.refilled)
            for item in read_trace(settings.path).evidence
            if item.write.time is not None
        ]
    expected = [("conflict", 0, False), ("silent", 1, False), ("freed_graph", 3, False), ("silent", 4, True)]
    if seen != expected:
        sys.exit(f"expected {expected}, saw {seen}")


if __name__ == "__main__":
    _main(sys.argv[1])
