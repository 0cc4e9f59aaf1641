"""Many threads train, with every kind of fault, while others start and stop recordings.

test_threads.py runs this briefly, and tools/stress under AddressSanitizer.
"""

import atexit
import itertools
import logging
import random
import shutil
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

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
]


def train(seed, deadline, common):
    pick = random.Random(seed)
    for number in itertools.count():
        if number % 50 == 0:
            model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Sigmoid())
        step = pick.choice(STEPS)
        scope = {**common, "model": model, "x": torch.randn(3, 4, requires_grad=True)}
        # A strict recording that starts within a faulty pass raises at any thread's next pass, or at its end.
        with suppress(RuntimeError if step != HEALTHY else FindingError):
            exec(compile(step, f"<step {STEPS.index(step)}>", "exec"), scope)
        if time.monotonic() > deadline:
            return number


def switch(seed, deadline, folder):
    pick = random.Random(seed)
    for number in itertools.count():
        options = {"nan": pick.random() < 0.3, "deep": pick.random() < 0.3, "max_bytes": 1 << 20}
        options |= {"strict": pick.random() < 0.3, "on_finding": pick.choice([None, repr])}
        with suppress(FindingError), torch_vprof.record(f"{folder}/{pick.randrange(3)}.bin", **options):
            time.sleep(pick.random() / 20)
        time.sleep(pick.random() / 20)
        if time.monotonic() > deadline:
            return number


def main(seconds, folder):
    common = {"torch": torch, "checkpoint": checkpoint, "handed_over": [], "shared": torch.ones(4)}
    logging.getLogger("torch_vprof").setLevel(logging.ERROR)
    sys.setswitchinterval(1e-4)
    with ThreadPoolExecutor(TRAINERS + 2) as pool:
        with torch_vprof.record(f"{folder}/0.bin") as first:
            for seed in range(len(STEPS)):
                train(seed, 0, common)
        deadline = time.monotonic() + seconds
        trainers = [pool.submit(train, seed, deadline, common) for seed in range(TRAINERS)]
        switches = [pool.submit(switch, seed, deadline, folder) for seed in range(2)]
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
