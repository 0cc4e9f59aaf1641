"""The work of an audit is linear in the number of a checkpoint's saves.

The recorder copies a checkpoint's list of saves in order to go through it. So the bytes that its own code
allocates count those passes, which launch no kernel.
"""

import json
import sys
from pathlib import Path

import pytest

import torch_vprof
from support.processes import run, script
from torch_vprof.recording.toolchain import find_compiler

FEW, MANY = 32, 256
PROGRAM = """
    import ctypes, itertools, json, os, sys

    import torch, torch_vprof
    from simulator import control
    from torch.utils.checkpoint import checkpoint

    counter = ctypes.CDLL(os.environ["LD_PRELOAD"])
    counter.take_count.restype = ctypes.c_size_t

    def work(saves, rounding):
        runs = itertools.count()

        def function(x):
            x = x * (1 + rounding * next(runs))
            for _ in range(saves):
                x = x.sin()
            return x

        with torch_vprof.record(f"{saves}.bin", audit=True):
            mapped = [line for line in open("/proc/self/maps") if "_vprof.so" in line]
            addresses = [int(each, 16) for line in mapped for each in line.split()[0].split("-")]
            counter.count_between(ctypes.c_size_t(min(addresses)), ctypes.c_size_t(max(addresses)))
            counter.take_count()
            with control.counted() as counts:
                x = torch.linspace(0.1, 0.2, 8, device="cuda", requires_grad=True)
                checkpoint(function, x, use_reentrant=False).sum().backward()
                control.finish()
        return {"allocated": counter.take_count(), "kernels": counts["kernels"]}

    rounding, *sizes = map(json.loads, sys.argv[1:])
    print(json.dumps([work(saves, rounding) for saves in sizes]))
"""


@pytest.mark.runs_on("sim_cuda")
@pytest.mark.parametrize("rounding", [0, 1e-4], ids=["exact", "rounded"])
def test_a_save_costs_the_same_in_a_larger_checkpoint(rounding, tmp_path):
    source, library = Path(__file__).with_name("allocations.cpp"), tmp_path / "allocations.so"
    built = run([*find_compiler(), "-shared", "-fPIC", source, "-o", library], tmp_path)
    assert built.returncode == 0, built.stderr
    # The first recording also describes the program's frames, so it is left out.
    command = [sys.executable, script(tmp_path, PROGRAM), rounding, 1, FEW, MANY]
    job = run(command, tmp_path, {"LD_PRELOAD": str(library)})
    assert job.returncode == 0, job.stderr

    report = torch_vprof.analyze(tmp_path / f"{MANY}.bin").to_dict()
    assert (report["findings"], report["ranks"][0]["audited_steps"]) == ([], 1)
    assert {spot["reason"] for spot in report["blind_spots"]} == ({"recomputation"} if rounding else set())
    _, few, many = json.loads(job.stdout)
    for counter in few:
        assert 0 < many[counter] / MANY <= 1.25 * few[counter] / FEW, (counter, few, many)
