"""What recording costs, beside the other ways to find an in-place write.

A worker with the tool and a worker without take turns on one core, so that both meet the same machine. Each
turn gives a ratio of CPU times, and a pair of workers the median of those. The result is the mean over
several fresh pairs, with its standard error.
"""

import json
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import click
from callgrind import count_step
from workers import Worker, worker

WORKLOADS = ["chain", "transformer", "gpt2", "resnet50", "ddp"]
MORE_WORKLOADS = ["deep_chain", "crowded_chain", "wide_chain", "short_rollout", "long_rollout"]
MORE_WORKLOADS += ["unread_rollout", "kept_metric", "assigned_teacher", "memory_bank", "retained_checkpoint"]
MORE_WORKLOADS += ["clamped_weights", "sliced_model", "copied_model", "inplace_residual", "conv"]
MORE_WORKLOADS += [
    "foreach",
    "checkpointed",
    "reentrant",
    "aot_eager",
    "inductor",
    "fsdp",
    "dtensor",
    "functions",
]
TOOLS = ["plain", "recording", "stopped", "anomaly", "allow_mutation", "profiler", "dispatch_mode"]
MORE_TOOLS = ["nan", "anomaly_nan", "deep", "repair"]
TURN_SECONDS = 0.02
EVENT_BYTES = 48


@dataclass
class Result:
    workload: str
    tool: str
    ratio: float
    standard_error: float | None
    pairs: int
    plain_ms: float
    peak_mib: float
    extra_mib: float
    trace_bytes_per_step: float | None
    gpu_peak_mib: float | None
    gpu_extra_mib: float | None


@dataclass
class Count:
    workload: str
    tool: str
    plain: dict[str, int]
    ratios: dict[str, float]


def paired_ratios(plain: Worker, other: Worker, seconds: float) -> tuple[list[float], float]:
    step_seconds = min(plain.turn(1) for _ in range(2))
    steps = max(1, round(TURN_SECONDS / step_seconds))
    ratios, times = [], []
    deadline = time.monotonic() + seconds
    while len(ratios) < 2 or time.monotonic() < deadline:
        # In the order A B B A, a drift falls on both alike.
        first, second, third, fourth = (each.turn(steps) for each in (plain, other, other, plain))
        ratios.append((second + third) / (first + fourth))
        times.append((first + fourth) / 2 / steps)
    return ratios, statistics.median(times)


def measure(workload: str, tool: str, device: str, pairs: int, seconds: float, warm_up: int) -> Result:
    medians, times = [], []
    for _ in range(pairs):
        with worker(workload, "plain", device) as plain, worker(workload, tool, device) as other:
            plain.turn(warm_up)
            other.turn(warm_up)
            turns, step_seconds = paired_ratios(plain, other, seconds)
            counts = other.events_and_steps()
        medians.append(statistics.median(turns))
        times.append(step_seconds)
    return Result(
        workload,
        tool,
        statistics.mean(medians),
        statistics.stdev(medians) / pairs**0.5 if pairs > 1 else None,
        pairs,
        1000 * statistics.median(times),
        other.peak / 2**20,
        (other.peak - plain.peak) / 2**20,
        EVENT_BYTES * counts[0] / counts[1] if counts and counts[1] else None,
        None if other.gpu_peak is None else other.gpu_peak / 2**20,
        None
        if other.gpu_peak is None or plain.gpu_peak is None
        else (other.gpu_peak - plain.gpu_peak) / 2**20,
    )


def time_all(
    workloads: Sequence[str], tools: Sequence[str], device: str, pairs: int, seconds: float, warm_up: int
) -> Iterator[Result]:
    title = f"{'step':21}{'tool':16}{'ratio':>7}{'error':>8}{'plain ms':>10}{'peak MiB':>16}{'B/step':>14}"
    print(title if device == "cpu" else f"{title}{'GPU MiB':>18}", flush=True)
    for workload in workloads:
        for tool in tools:
            # The other tools cost so much that the noise between processes does not matter.
            count = pairs if tool in ("plain", "recording", "stopped", "repair") else 1
            try:
                result = measure(workload, tool, device, count, seconds, warm_up)
            except ChildProcessError as error:
                print(f"{workload:21}{tool:16}  fails: {str(error)[:150]}", flush=True)
                continue
            spread = "" if result.standard_error is None else f"±{result.standard_error:.3f}"
            trace = "" if result.trace_bytes_per_step is None else f"{result.trace_bytes_per_step:,.0f}"
            gpu = "" if device == "cpu" else f"{result.gpu_peak_mib:10.1f} {result.gpu_extra_mib:+7.1f}"
            print(
                f"{workload:21}{tool:16}{result.ratio:7.3f}{spread:>8}"
                f"{result.plain_ms:10.1f}{result.peak_mib:9.0f} {result.extra_mib:+6.0f}{trace:>14}{gpu}",
                flush=True,
            )
            yield result


def count_all(workloads: Sequence[str], tools: Sequence[str], caches: bool) -> Iterator[Count]:
    events = {"Ir": "instructions"} | ({"I1mr": "L1 code misses", "D1mr": "L1 data misses"} if caches else {})
    print(f"{'step':21}{'tool':16}" + "".join(f"{title:>28}" for title in events.values()))
    for workload in workloads:
        plain = count_step(workload, "plain", caches)
        for tool in tools:
            counts = count_step(workload, tool, caches)
            ratios = {event: counts[event] / plain[event] for event in events}
            cells = (f"{ratios[event]:.4f} x {plain[event]:,}" for event in events)
            print(f"{workload:21}{tool:16}" + "".join(f"{cell:>28}" for cell in cells), flush=True)
            yield Count(workload, tool, plain, ratios)


@click.command(help=__doc__)
@click.option("-w", "--workload", "workloads", multiple=True, type=click.Choice(WORKLOADS + MORE_WORKLOADS))
@click.option("-t", "--tool", "tools", multiple=True, type=click.Choice(TOOLS + MORE_TOOLS))
@click.option("--device", type=click.Choice(["cpu", "cuda"]), default="cpu")
@click.option(
    "--pairs", type=click.IntRange(1), default=5, help="Pairs of workers for ours and for the noise."
)
@click.option("--seconds", default=5.0, help="Time for each pair.")
@click.option("--warm-up", type=click.IntRange(1), default=2, help="Steps before the timing starts.")
@click.option(
    "--count",
    type=click.Choice(["instructions", "misses"]),
    help="Count under callgrind instead of timing: instructions, or simulated cache misses as well.",
)
@click.option("--json", "output", type=click.Path(path_type=Path), help="Also write the results here.")
def main(
    workloads: tuple[str, ...],
    tools: tuple[str, ...],
    device: str,
    pairs: int,
    seconds: float,
    warm_up: int,
    count: str | None,
    output: Path | None,
) -> None:
    if count and device != "cpu":
        raise click.UsageError("callgrind sees only the CPU. Leave out --count or --device.")
    if count and not (shutil.which("valgrind") and shutil.which("vgdb")):
        raise click.ClickException("--count needs valgrind. Install it with `apt install valgrind`.")
    subprocess.run([sys.executable, "-m", "torch_vprof", "build"], check=True, stdout=subprocess.DEVNULL)
    results: Iterator[Count] | Iterator[Result]
    if count:
        results = count_all(workloads or WORKLOADS, tools or TOOLS[:3], count == "misses")
    else:
        results = time_all(workloads or WORKLOADS, tools or TOOLS, device, pairs, seconds, warm_up)
    rows = []
    for result in results:
        rows.append(asdict(result))
        if output:  # after each result, so that a run which is cut short keeps what it has
            output.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
