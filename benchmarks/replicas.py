"""What the checks of replicas add to 1,000 steps of GPT-2 under DDP.

    torchrun --standalone --nproc-per-node 2 benchmarks/replicas.py [--steps 125]

The sum is far below the noise of a whole run, so its parts are timed, in CPU time. A check works between the
end of the engine's pass and the end of the update, and that stretch is held against the nearest steps without
one. Counting writes is timed on a narrow model, against one that has no replicas. Of the run, only the first
steps are timed: each later doubling of its length adds one check.
"""

import math
import statistics
import tempfile
import time
from pathlib import Path

import click
import torch
import torch.distributed as dist
from transformers import GPT2Config, GPT2LMHeadModel

import torch_vprof
from torch_vprof.trace.reader import read_trace

RUN = 1000
NEIGHBOURS = 8


class Training:
    def __init__(self, width: int, group: dist.ProcessGroup | None = None) -> None:
        net = GPT2LMHeadModel(GPT2Config(n_layer=2, vocab_size=2048, n_embd=width))
        self.model = torch.nn.parallel.DistributedDataParallel(net, process_group=group)
        self.optimizer = torch.optim.AdamW(net.parameters(), lr=1e-5)
        self.tokens = torch.randint(2048, (1, 64))

    def step(self) -> tuple[float, float]:
        """The time of the whole step, and of its stretch after the engine."""
        start, ended = time.process_time(), []
        self.optimizer.zero_grad()
        loss = self.model(self.tokens, labels=self.tokens).loss
        # A callback that another one queues runs last, after DDP's.
        queue = torch.autograd.Variable._execution_engine.queue_callback
        loss.register_hook(lambda _: queue(lambda: queue(lambda: ended.append(time.process_time()))))
        loss.backward()
        self.optimizer.step()
        return time.process_time() - start, time.process_time() - ended[0]


@click.command(help=__doc__)
@click.option("--steps", type=click.IntRange(20, RUN), default=125)
def main(steps: int) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    alone, _ = dist.new_subgroups(1)
    with tempfile.TemporaryDirectory() as folder:
        with torch_vprof.record(Path(folder, "narrow")):
            pair = Training(12), Training(12, alone)
            counting = statistics.median(pair[0].step()[1] - pair[1].step()[1] for _ in range(300))
        del pair
        with torch_vprof.record(Path(folder, "wide")):
            training = Training(768)
            wholes, stretches = zip(*(training.step() for _ in range(steps)), strict=True)
            start = time.process_time()
            del training.model  # which makes the last check
            last = time.process_time() - start
        checks = read_trace(next(Path(folder, "wide").iterdir())).replicas.checks
    checked = sorted({check.step for check in checks if check.phase != "final"})
    usual = [step for step in range(steps) if step not in checked and step - 1 not in checked]

    def excess(step: int) -> float:
        nearest = sorted(usual, key=lambda other: abs(other - step))[:NEIGHBOURS]
        return stretches[step] - statistics.median(stretches[other] for other in nearest)

    # The first update also makes Adam's state.
    each = statistics.mean(map(excess, checked[1:]))
    count, run = len(checked) + math.ceil(math.log2(RUN / steps)), RUN * statistics.median(wholes)
    if dist.get_rank() == 0:
        print(f"{RUN:,} steps take {run:.0f} s. {count} checks of {each * 1e3:.1f} ms, a last one of")
        added = each * count + last + counting * RUN
        print(f"{last * 1e3:.1f} ms, and {counting * 1e6:.0f} µs at each step add {added / run:.3%}.")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
