"""What recording costs, beside the other ways to find an in-place write.

A worker with the tool and a worker without take turns on one core, so that both meet the same machine. Each
turn gives a ratio of CPU times. The result is the median over all turns of several fresh pairs of workers.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

import click

import torch_vprof

WORKLOADS = ["chain", "transformer", "gpt2", "resnet50", "ddp"]
MORE_WORKLOADS = ["deep_chain", "crowded_chain", "wide_chain"]
TOOLS = ["plain", "recording", "stopped", "anomaly", "allow_mutation", "profiler", "dispatch_mode"]
MORE_TOOLS = ["nan", "anomaly_nan", "deep"]
# glibc otherwise returns memory to the system at thresholds that differ from process to process.
ENVIRONMENT = {
    "MALLOC_TRIM_THRESHOLD_": str(1 << 34),
    "MALLOC_MMAP_THRESHOLD_": str(1 << 30),
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "PYTHONHASHSEED": "0",
}
TURN_SECONDS = 0.02
EVENT_BYTES = 48


@dataclass
class Result:
    workload: str
    tool: str
    ratio: float
    lowest_pair: float
    highest_pair: float
    plain_ms: float
    peak_mib: float
    extra_mib: float
    trace_bytes_per_step: float | None


class Worker:
    def __init__(self, processes: list[subprocess.Popen[str]], folder: str) -> None:
        self.processes = processes
        self.folder = folder
        self.peak = 0

    def turn(self, steps: int) -> float:
        for process in self.processes:
            print(steps, file=process.stdin, flush=True)
        lines = [process.stdout.readline() for process in self.processes if process.stdout]
        if not all(lines):
            errors = Path(self.folder, "errors").read_text().strip().splitlines()
            raise ChildProcessError(errors[-1] if errors else "a worker died")
        answers = [json.loads(line) for line in lines]
        self.peak = answers[0]["peak"]
        return float(statistics.mean(answer["seconds"] for answer in answers))

    def events_and_steps(self) -> tuple[int, int] | None:
        if not list(Path(self.folder).glob("*.bin")):
            return None
        trace = torch_vprof.analyze(self.folder).to_dict()["ranks"][0]
        return trace["events"], trace["steps"]


@contextmanager
def worker(workload: str, tool: str, device: str) -> Iterator[Worker]:
    core = max(os.sched_getaffinity(0))
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        errors = stack.enter_context(open(Path(folder, "errors"), "w"))
        processes = [
            subprocess.Popen(
                [
                    sys.executable,
                    Path(__file__).with_name("worker.py"),
                    workload,
                    tool,
                    device,
                    folder,
                    str(rank),
                ],
                env=os.environ | ENVIRONMENT,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
                preexec_fn=(lambda: os.sched_setaffinity(0, {core})) if device == "cpu" else None,
            )
            for rank in range(2 if workload == "ddp" else 1)
        ]
        for process in processes:
            stack.enter_context(process)
            stack.callback(process.kill)
        yield Worker(processes, folder)


def paired_ratios(plain: Worker, other: Worker, seconds: float) -> tuple[list[float], float]:
    other.turn(2)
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


def measure(workload: str, tool: str, device: str, pairs: int, seconds: float) -> Result:
    ratios, medians, times = [], [], []
    for _ in range(pairs):
        with worker(workload, "plain", device) as plain, worker(workload, tool, device) as other:
            plain.turn(2)
            turns, step_seconds = paired_ratios(plain, other, seconds)
            counts = other.events_and_steps()
        ratios += turns
        medians.append(statistics.median(turns))
        times.append(step_seconds)
    return Result(
        workload,
        tool,
        statistics.median(ratios),
        min(medians),
        max(medians),
        1000 * statistics.median(times),
        other.peak / 2**20,
        (other.peak - plain.peak) / 2**20,
        EVENT_BYTES * counts[0] / counts[1] if counts and counts[1] else None,
    )


@click.command(help=__doc__)
@click.option("-w", "--workload", "workloads", multiple=True, type=click.Choice(WORKLOADS + MORE_WORKLOADS))
@click.option("-t", "--tool", "tools", multiple=True, type=click.Choice(TOOLS + MORE_TOOLS))
@click.option("--device", type=click.Choice(["cpu", "cuda"]), default="cpu")
@click.option(
    "--pairs", type=click.IntRange(1), default=5, help="Pairs of workers for ours and for the noise."
)
@click.option("--seconds", default=5.0, help="Time for each pair.")
@click.option("--json", "output", type=click.Path(path_type=Path), help="Also write the results here.")
def main(
    workloads: tuple[str, ...],
    tools: tuple[str, ...],
    device: str,
    pairs: int,
    seconds: float,
    output: Path | None,
) -> None:
    subprocess.run([sys.executable, "-m", "torch_vprof", "build"], check=True, stdout=subprocess.DEVNULL)
    print(f"{'step':14}{'tool':16}{'ratio':>7}  {'pairs':14}{'plain ms':>9}{'peak MiB':>16}{'B/step':>14}")
    results = []
    for workload in workloads or WORKLOADS:
        for tool in tools or TOOLS:
            # The other tools cost so much that the noise between processes does not matter.
            count = pairs if tool in ("plain", "recording", "stopped") else 1
            try:
                result = measure(workload, tool, device, count, seconds)
            except ChildProcessError as error:
                print(f"{workload:14}{tool:16}  fails: {str(error)[:150]}", flush=True)
                continue
            results.append(result)
            trace = "" if result.trace_bytes_per_step is None else f"{result.trace_bytes_per_step:,.0f}"
            print(
                f"{workload:14}{tool:16}{result.ratio:7.3f}  "
                f"{result.lowest_pair:6.3f}-{result.highest_pair:<7.3f}"
                f"{result.plain_ms:9.1f}{result.peak_mib:9.0f} {result.extra_mib:+6.0f}{trace:>14}",
                flush=True,
            )
    if output:
        output.write_text(json.dumps([asdict(result) for result in results], indent=1))


if __name__ == "__main__":
    main()
