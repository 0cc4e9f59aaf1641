"""Count a step's instructions under callgrind, which is slow but free of the machine's noise."""

import re
import subprocess
from pathlib import Path

from workers import Worker, worker

LAUNCHER = ["valgrind", "--tool=callgrind", "--instr-atstart=no", "--callgrind-out-file={folder}/counts.%p"]


def send(running: Worker, *command: str) -> None:
    for process in running.processes:
        subprocess.run(["vgdb", f"--pid={process.pid}", *command], check=True, capture_output=True)


def count_step(workload: str, tool: str, caches: bool) -> dict[str, int]:
    """The events of one step on the first rank, by callgrind's names for them."""
    with worker(workload, tool, "cpu", [*LAUNCHER, f"--cache-sim={'yes' if caches else 'no'}"]) as running:
        running.turn(2)  # the first steps make the optimizer's state, and are new to the recorder
        send(running, "instrumentation", "on")
        running.turn(1)
        send(running, "dump")
        text = Path(running.folder, f"counts.{running.processes[0].pid}.1").read_text(errors="replace")
    names, totals = (
        re.findall(f"^{key}: (.*)", text, re.MULTILINE)[0].split() for key in ("events", "totals")
    )
    return dict(zip(names, map(int, totals), strict=False))
