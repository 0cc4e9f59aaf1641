"""What audits add to a run of 1,000 steps. `overhead.py` takes medians, which leave these rare steps out.

Each audited step is held against the nearest steps that are not. Auditing every step would be simpler, but
the budget of time would then refuse samples that the real schedule gets.
"""

import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import click
import torch
import workloads

import torch_vprof
from torch_vprof.trace.reader import read_trace

RUN = 1000
TIMED = 24  # the early steps, where audits are dense
NEIGHBOURS = 4


def recorded_steps(step: Callable[[], object], count: int) -> Iterator[tuple[float, bool]]:
    """Give each step's CPU time, and whether it was audited."""
    with tempfile.TemporaryDirectory() as folder, torch_vprof.record(Path(folder, "trace.bin")):
        audits: int | None = 0
        for _ in range(count):
            start = time.process_time()
            step()
            seconds = time.process_time() - start
            before, audits = audits, read_trace(Path(folder, "trace.bin")).audited_steps
            yield seconds, audits != before


def excesses(step: Callable[[], object]) -> Iterator[float]:
    # The first step also opens the file and describes every stack, with or without an audit.
    _, *steps = recorded_steps(step, TIMED)
    usual = [index for index, (_, audited) in enumerate(steps) if not audited]
    for index, (seconds, audited) in enumerate(steps):
        if audited:
            nearest = sorted(usual, key=lambda other: abs(other - index))[:NEIGHBOURS]
            yield seconds / statistics.mean(steps[other][0] for other in nearest) - 1


@click.command(help=__doc__)
@click.option(
    "-w",
    "--workload",
    "names",
    multiple=True,
    default=["chain", "transformer", "gpt2", "resnet50", "wide_chain"],
)
@click.option("--recordings", type=click.IntRange(1), default=3)
def main(names: tuple[str, ...], recordings: int) -> None:
    torch.set_num_threads(1)
    leaf = torch.ones(1, requires_grad=True)
    audits = sum(audited for _, audited in recorded_steps(lambda: leaf.exp().backward(), RUN))
    print(f"{audits} of {RUN:,} steps are audited")
    for name in names:
        step = getattr(workloads, name)("cpu")
        for _ in range(3):
            step()
        added = [excess for _ in range(recordings) for excess in excesses(step)]
        mean, error = statistics.mean(added), statistics.stdev(added) / len(added) ** 0.5
        print(
            f"{name:12} an audited step {mean:+.1%} ± {error:.1%}, the run {mean * audits / RUN:+.2%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
