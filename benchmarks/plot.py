"""Draw the results of `overhead.py --json FILE`: python benchmarks/plot.py FILE... PICTURE"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt
from overhead import WORKLOADS

LABELS = {
    "recording": "torch_vprof, recording",
    "anomaly": "detect_anomaly(check_nan=False)",
    "allow_mutation": "allow_mutation_on_saved_tensors",
    "profiler": "torch.profiler with stacks",
    "dispatch_mode": "TorchDispatchMode that logs writes",
}
COLORS = ["#1a7f37", "#c9510c", "#8250df", "#0969da", "#6e7781"]


def main(*files: str) -> None:
    *inputs, picture = files
    rows = [row for file in inputs for row in json.loads(Path(file).read_text())]
    ratios = {(row["workload"], row["tool"]): row["ratio"] for row in rows}
    figure, axes = plt.subplots(figsize=(9, 4), layout="constrained")
    for offset, ((tool, label), color) in enumerate(zip(LABELS.items(), COLORS, strict=True)):
        measured = {at: ratios[name, tool] for at, name in enumerate(WORKLOADS) if (name, tool) in ratios}
        places = [at + (offset - 2) * 0.17 for at in measured]
        bars = axes.bar(places, list(measured.values()), 0.16, label=label, color=color)
        # The other tools are timed in one pair of workers, which does not settle a second decimal.
        axes.bar_label(bars, fmt="%.2f" if tool == "recording" else "%.1f", fontsize=7)
    axes.axhline(1, color="black", linewidth=0.6)
    axes.set_xticks(range(len(WORKLOADS)), WORKLOADS)
    axes.set_ylabel("CPU time of a step, relative to no tool")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(picture, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
