"""Many threads train, with every kind of fault, while others start and stop recordings or just run Python.

test_threads.py runs this briefly, and tools/stress under AddressSanitizer.
"""

import atexit
import itertools
import logging
import mmap
import random
import shutil
import sys
import tempfile
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_vprof
from torch_vprof import FindingError

TRAINERS = 8
HEALTHY = "model(x).sum().backward()"
STEPS = [
    HEALTHY,
    "model(x).add_(1).sum().backward()",
    "y = model(x); y.data.add_(1); y.sum().backward()",
    "y = model(x).sum(); y.backward(); y.backward()",
    "y = checkpoint(model, x, use_reentrant=True); model[0].weight.data.mul_(0.9); y.sum().backward()",
    "checkpoint(lambda x: model(x).add_(1).sin(), x, use_reentrant=False).sum().backward()",
    "y = model(x); model[1].weight.data = torch.ones(4); y.sum().backward()",
    "handed_over.append(model(x)); del handed_over[:-20]",
    "shared.data.add_(1); (x * shared).sum().backward()",
    "(x - x).sum().sqrt().mul(0).backward()",
    "a = batch(); y = model(torch.from_numpy(a)); a *= 2; y.sum().backward()",
    "model(torch.from_numpy(batch())).sum().item()",
    "y = model(x); y.detach().numpy()[:] += 1; y.sum().backward()",
    "t = torch.from_numpy(batch()); y = checkpoint(model, t, use_reentrant=False); "
    "t.add_(1); del t; y.sum().backward()",
    "m = mmap.mmap(-1, 48); y = Shift.apply(x, torch.frombuffer(m, dtype=x.dtype)); "
    "m.close(); y.sum().backward()",
    "y = model(x); z = y * 2; z.register_hook(lambda g: g.mul_(2)); ((y + z) * x).sum().backward()",
]
PYTORCHS_ERRORS = ("modified by an inplace operation", "a second time")


class Shift(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, offset):
        ctx.save_for_backward(offset)
        return x + offset.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient[: len(ctx.saved_tensors[0])], None


def batch():
    """To free it runs Python, which uses torch."""
    array = numpy.ones((3, 4), "float32")
    weakref.finalize(array, lambda: torch.ones(1).add_(1))
    return array


def assert_true(error):
    blamed = {frame["file"] for each in error.findings for frame in each["read"]["stack"]}
    assert error.findings and "<step 0>" not in blamed, blamed


def train(seed, deadline, common):
    pick = random.Random(seed)
    is_innocent = seed % 4 == 3
    for number in itertools.count():
        if number % 50 == 0:
            model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Sigmoid())
        step = HEALTHY if is_innocent else pick.choice(STEPS)
        scope = {**common, "model": model, "x": torch.randn(3, 4, requires_grad=True)}
        try:
            exec(compile(step, f"<step {STEPS.index(step)}>", "exec"), scope)
        except FindingError as error:
            # A recording that starts within a faulty pass raises at that thread's next one, or at its end.
            assert not is_innocent
            assert_true(error)
        except RuntimeError as error:
            if step == HEALTHY or not any(words in str(error) for words in PYTORCHS_ERRORS):
                raise
        if time.monotonic() > deadline:
            return number


def switch(seed, deadline, folder):
    pick = random.Random(seed)
    for number in itertools.count():
        options = {"nan": pick.random() < 0.3, "deep": pick.random() < 0.3, "max_bytes": 1 << 20}
        options |= {"strict": pick.random() < 0.3, "on_finding": pick.choice([None, repr])}
        options |= {"repair": pick.random() < 0.2}
        try:
            with torch_vprof.record(f"{folder}/{pick.randrange(3)}.bin", **options):
                time.sleep(pick.random() / 20)
        except FindingError as error:
            assert_true(error)
        time.sleep(pick.random() / 20)
        if time.monotonic() > deadline:
            return number


def compute(deadline):
    while time.monotonic() < deadline:
        sorted(str(number) for number in range(100))
        time.sleep(1e-4)


def main(seconds, folder):
    common = {"torch": torch, "checkpoint": checkpoint, "handed_over": [], "shared": torch.ones(4)}
    common |= {"batch": batch, "mmap": mmap, "Shift": Shift}
    logging.getLogger("torch_vprof").setLevel(logging.ERROR)
    sys.setswitchinterval(1e-4)
    with ThreadPoolExecutor(TRAINERS + 4) as pool:
        with torch_vprof.record(f"{folder}/0.bin") as first:
            for seed in range(2 * len(STEPS)):
                train(seed, 0, common)
        deadline = time.monotonic() + seconds
        trainers = [pool.submit(train, seed, deadline, common) for seed in range(TRAINERS)]
        switches = [pool.submit(switch, seed, deadline, folder) for seed in range(2)]
        list(pool.map(compute, [deadline] * 2))
        steps, starts = (sum(job.result() for job in jobs) for jobs in (trainers, switches))
        report = first.report().to_dict()
    assert [trace["status"] for trace in report["ranks"]] == ["running"]
    blamed = {frame["file"] for finding in report["findings"] for frame in finding["read"]["stack"]}
    assert report["findings"] and "<step 0>" not in blamed, blamed
    print(f"{steps} steps on {TRAINERS} threads, {starts} starts, {len(report['findings'])} findings")


if __name__ == "__main__":
    # Registered first, so that it runs after the recorder has closed its files.
    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp())
    main(float(sys.argv[1]), folder)
