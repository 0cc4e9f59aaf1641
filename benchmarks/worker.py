"""One process of overhead.py. For each number that it reads, it times that many steps."""

import contextlib
import gc
import json
import os
import resource
import sys
import threading
import time
from collections.abc import Callable

import awkward_workloads
import large_job_workloads
import torch
import workloads
from torch.utils._python_dispatch import TorchDispatchMode

Around = Callable[[], contextlib.AbstractContextManager[object]]


class WriteLog(TorchDispatchMode):
    """What one writes in an afternoon: note the operator and the calling line of each write."""

    def __init__(self) -> None:
        super().__init__()
        self.log: list[tuple[object, str, int]] = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):  # type: ignore[no-untyped-def]
        if function._schema.is_mutable:
            caller = sys._getframe(1)
            self.log.append((function, caller.f_code.co_filename, caller.f_lineno))
        return function(*args, **(kwargs or {}))


def set_up(tool: str, folder: str) -> Around:
    """Turn a tool on, and return what goes around each step."""
    if tool in ("recording", "stopped", "nan", "deep", "repair"):
        import torch_vprof

        recording = torch_vprof.record(
            folder, nan=tool == "nan", deep=tool == "deep", repair=tool == "repair"
        ).start()
        if tool == "stopped":
            recording.stop()
    elif tool in ("anomaly", "anomaly_nan"):
        torch.set_anomaly_enabled(True, tool == "anomaly_nan")
    around: dict[str, Around] = {
        "allow_mutation": torch.autograd.graph.allow_mutation_on_saved_tensors,
        "profiler": lambda: torch.profiler.profile(with_stack=True),
        "dispatch_mode": WriteLog,
    }
    return around.get(tool, contextlib.nullcontext)


def main(workload: str, tool: str, device: str, folder: str, rank: str) -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    # Real jobs have threads, and the first one makes malloc and shared_ptr use atomic instructions for good.
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    torch.manual_seed(0)
    if workload == "ddp":
        torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=int(rank), world_size=2)
    # Only these two tools get through the faulty step. The others run its corrected version.
    options = {"faulty": tool in ("repair", "allow_mutation")} if workload == "inplace_residual" else {}
    step = (vars(awkward_workloads) | vars(large_job_workloads) | vars(workloads))[workload](
        device, **options
    )
    around = set_up(tool, folder)
    # A device works while the CPU waits, so there the clock on the wall counts.
    clock, finish = (time.process_time, torch.cpu.synchronize)
    if device != "cpu":
        clock, finish = (time.perf_counter, torch.cuda.synchronize)
    for line in sys.stdin:
        began = clock()
        for _ in range(int(line)):
            with around():
                step()
        finish()
        seconds = clock() - began
        gc.freeze()  # or a rare collection of all that torch imported would swamp a turn
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        gpu_peak = None if device == "cpu" else torch.cuda.max_memory_allocated()
        print(json.dumps({"seconds": seconds, "peak": peak, "gpu_peak": gpu_peak}), file=answers)
    if workload == "ddp":
        del step
        gc.unfreeze()
        gc.collect()
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
