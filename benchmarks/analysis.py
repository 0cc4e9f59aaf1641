"""Time `vprof analyze` on large jobs, and the reading of a full ring. docs/cluster.md has the method.

python benchmarks/analysis.py [--ranks 128 1024 10240] [--recorded 1024] [--replicas] [--folder DIR]
"""

import argparse
import contextlib
import json
import os
import random
import re
import statistics
import struct
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path

from torch_vprof.trace import format
from torch_vprof.trace.container import open_container
from torch_vprof.trace.format import Record, Section
from torch_vprof.trace.reader import read_trace
from torch_vprof.trace.records import Records

LAYERS = 48
REPEATS = 3
PARAMETERS = 500  # with --replicas
CHANGED = 4  # a state of the values in a tally
TEMPLATE_ENV = {"RANK": "0", "WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": "benchmark"}
NUMBER = re.compile(rb'"(time|version|thread|stream|pass|changed|elements)":([0-9]+)')


def in_ddp(model):
    """As rank 0 of 1,024, in a group that sends nothing."""
    import torch
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def reduce(_, bucket):
        torch.distributed.all_reduce(bucket.buffer())
        done = torch.futures.Future()
        done.set_result(bucket.buffer())
        return done

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1024)
    for index in range(PARAMETERS - len(list(model.parameters()))):
        model.register_parameter(f"frozen{index}", torch.nn.Parameter(torch.rand(4), False))
    model = torch.nn.parallel.DistributedDataParallel(model)
    model.register_comm_hook(None, reduce)
    return model


def make_model(is_faulty):
    import torch

    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = torch.nn.LayerNorm(4)
            self.linear = torch.nn.Linear(4, 4)

        def forward(self, x):
            if is_faulty():
                x += self.linear(self.norm(x))
                return x
            return x + self.linear(self.norm(x))

    return torch.nn.Sequential(torch.nn.Linear(4, 4), *(Block() for _ in range(LAYERS)))


def record_job(path, ranks):
    """Record each rank in turn: a healthy step, and then one that fails with a bug in every layer."""
    import torch

    import torch_vprof

    model = make_model(lambda: faulty)
    for rank in range(ranks):
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks))
        with torch_vprof.record(Path(path, f"{rank}.bin")), contextlib.suppress(RuntimeError):
            for faulty in False, True:  # noqa: B007
                model(torch.randn(2 + rank % 64, 4)).square().mean().backward()


def record(path, replicas):
    """Train until the default ring has turned, then fail with one bug in every layer."""
    import torch

    import torch_vprof

    model = make_model(lambda: faulty)
    optimizer = torch.optim.AdamW(model.parameters())
    faulty = False
    with torch_vprof.record(path), contextlib.suppress(RuntimeError):
        if replicas:
            model = in_ddp(model)
        while True:
            for _ in range(20):
                optimizer.zero_grad()
                model(torch.ones(2, 4)).square().mean().backward()
                optimizer.step()
            faulty = read_trace(next(Path(path).iterdir())).overwritten > 0


class Template:
    """A real trace, to be copied under other ranks with the numbers in which real ranks differ."""

    def __init__(self, path):
        self.data = bytearray(path.read_bytes())
        with open_container(str(path)) as container:
            header, self.status = container.header, container.status
            self.records = Records(container.read_kept(Section.EVIDENCE))
        self.front = format.MAP_OFFSET + header.max_blocks
        self.block_size = header.block_size
        # One more block of evidence makes room for longer numbers.
        used = self.status.blocks + 1
        self.data[format.MAP_OFFSET + used - 1] = Section.EVIDENCE
        block_map = self.data[format.MAP_OFFSET : format.MAP_OFFSET + used]
        self.status = self.status._replace(blocks=used, map_crc=zlib.crc32(block_map))
        self.data = self.data.ljust(self.front + used * self.block_size, b"\0")
        self.blocks = [
            self.front + index * self.block_size
            for index, section in enumerate(block_map)
            if section == Section.EVIDENCE
        ]
        # Each record is a format string and its numbers, since writing JSON would take most of the run.
        self.evidence = {
            number: (
                NUMBER.sub(rb'"\1":%d', payload.replace(b"%", b"%%")),
                [(key, int(value)) for key, value in NUMBER.findall(payload)],
            )
            for number, payload in self.records.of(Record.EVIDENCE).items()
        }

    def section(self, rank, world_size):
        """Give one rank's records by type, id and payload."""
        rng = random.Random(rank)
        *_, identity = self.records.of(Record.IDENTITY).values()
        identity = json.loads(identity) | {"rank": rank, "world_size": world_size, "host": f"node{rank // 8}"}
        yield Record.IDENTITY, 1, json.dumps(identity | {"pid": rng.randrange(1, 1 << 22)}).encode()
        for kind in (
            Record.FRAME,
            Record.STACK,
            Record.REPLICA_SET,
            Record.REPLICA_LINE,
            Record.REPLICA_CHECK,
        ):
            yield from ((kind, *record) for record in self.records.of(kind).items())

        device, length = b'"cuda:%d"' % (rank % 8), rng.randrange(1, 4096)
        shift = {key: rng.randrange(100) for key in (b"version", b"thread", b"stream", b"changed")}
        shift |= {b"time": rng.randrange(10**11), b"pass": -rng.randrange(100), b"elements": 4 * length}
        for number, (form, numbers) in self.evidence.items():
            payload = form % tuple([value + shift[key] for key, value in numbers])
            payload = payload.replace(b'"cpu"', device).replace(b'"shape":[2,', b'"shape":[%d,' % length)
            tally = self.records.of(Record.TALLY)[number]
            _, passes, marks, time = format.TALLY.unpack_from(tally)
            worst = tally[format.TALLY.size :]
            # Which saves the budget of copies reaches differs too.
            if worst[0] == CHANGED or rng.random() < 0.5:
                sizes = rng.random(), rng.random(), rng.random()
                worst = format.WORST_VALUES.pack(CHANGED, rng.randint(1, length), length, length, *sizes)
                values = b'"changed","changed":%d,"elements":%d,"largest":%.16e}}' % (1, length, sizes[0])
                payload = b'%s"state":%s' % (payload.rpartition(b'"state":')[0], values)
            yield Record.EVIDENCE, number, payload
            tally = format.TALLY.pack(rng.randint(1, 100), passes, marks, time + shift[b"time"])
            yield Record.TALLY, number, tally + worst

    def copy(self, path, rank, world_size, whole):
        """Unless `whole`, the ring and its symbols are a hole in the file."""
        evidence = bytearray()
        for kind, number, payload in self.section(rank, world_size):
            head = format.RECORD.pack(format.RECORD_MAGIC, kind, number, len(payload), 0)[:-4]
            evidence += head + struct.pack("<I", zlib.crc32(head + payload)) + payload
        slot = self.status._replace(rank=rank, world_size=world_size, evidence_bytes=len(evidence))
        slot = slot._replace(crc=zlib.crc32(format.STATUS.pack(*slot)[:-4]))
        for offset in format.STATUS_OFFSETS:
            format.STATUS.pack_into(self.data, offset, *slot)
        with open(path, "wb") as file:
            file.write(self.data if whole else self.data[: self.front])
            for index, at in enumerate(self.blocks):
                file.seek(at)
                file.write(evidence[index * self.block_size : (index + 1) * self.block_size])
            file.truncate(len(self.data))

    @contextlib.contextmanager
    def job(self, parent, ranks, whole=False):
        with tempfile.TemporaryDirectory(dir=parent) as folder:
            for rank in range(ranks):
                self.copy(Path(folder, f"trace.rank{rank}.bin"), rank, ranks, whole)
            yield folder


# A child's peak memory counts its parent's at the fork, so a small process starts and times the command.
TIMER = """
import resource, subprocess, sys, time
start = time.perf_counter()
status = subprocess.call(sys.argv[1:])
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(status, time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss)
"""


def measure(args, status, repeats=REPEATS):
    """Describe the whole command: median seconds by the clock and of CPU, and its largest process."""
    command = [sys.executable, "-c", TIMER, sys.executable, "-m", "torch_vprof", *map(str, args)]
    runs = [subprocess.check_output(command, text=True).split() for _ in range(repeats)]
    if {int(run[0]) for run in runs} != {status}:
        sys.exit(f"vprof {args[0]} exited {runs[0][0]}")
    wall, cpu = (statistics.median(float(run[field]) for run in runs) for field in (1, 2))
    return f"{wall:.2f} s, {cpu:.2f} s of CPU, {max(int(run[3]) for run in runs) / 1024:.0f} MiB"


def analyze(job, ranks, output):
    command = ["analyze", job, "--format", "json", "-o", output]
    cost = measure(command, status=1, repeats=REPEATS if ranks < 5000 else 1)
    report = json.loads(output.read_text())
    (finding,) = report["findings"]
    if finding["ranks"] != list(range(ranks)) or {r["status"] for r in report["ranks"]} != {"complete"}:
        sys.exit(f"the report on {ranks} ranks is wrong")
    checks = min(rank["replica_checks"] for rank in report["ranks"])
    return f"{ranks:,} ranks, replicas compared {checks} times: {cost}"


def events_per_second(path):
    import torch_vprof

    report = torch_vprof.analyze(path)
    rates = []
    for _ in range(2 * REPEATS + 1):
        start = time.perf_counter()
        rates.append(len(report.events()) / (time.perf_counter() - start))
    return rates[0], statistics.median(rates)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, nargs="+", default=[128, 1024, 10240])
    parser.add_argument("--folder", help="where the files go; 10,240 ranks take about 1 GB")
    parser.add_argument("--replicas", action="store_true", help="train under DDP, and compare the ranks")
    parser.add_argument("--record", help=argparse.SUPPRESS)
    parser.add_argument("--recorded", type=int, default=1024, help="ranks that are really recorded")
    parser.add_argument("--record-job", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.record_job:
        return record_job(args.record_job, args.recorded)
    if args.record:
        return record(args.record, args.replicas)

    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        recorded, output = Path(folder, "recorded"), Path(folder, "report.json")
        subprocess.run(
            [sys.executable, __file__, "--record", recorded, *["--replicas"] * args.replicas],
            env=os.environ | TEMPLATE_ENV,
            check=True,
        )
        (path,) = recorded.iterdir()
        trace, template = read_trace(path), Template(path)
        held = trace.events - trace.overwritten
        print(f"trace: {len(template.data) / 2**20:.1f} MiB, {held:,} events, {len(trace.evidence)} records")

        for ranks in args.ranks:
            with template.job(folder, ranks) as job:
                print(f"analyze, {analyze(job, ranks, output)}", flush=True)

        if args.recorded:
            job = Path(folder, "job")
            command = [sys.executable, __file__, "--record-job", job, "--recorded", str(args.recorded)]
            subprocess.run(command, env=os.environ | TEMPLATE_ENV, check=True)
            print(f"analyze, really recorded, {analyze(job, args.recorded, output)}", flush=True)

        with template.job(folder, 16, whole=True) as job:
            cost = measure(["stats", job, "-o", output], status=0)
        print(f"stats, 16 ranks: {cost}")
        first, median = events_per_second(path)
        print(f"events(): {median / 1e6:.1f} million a second ({first / 1e6:.1f} at the first call)")


if __name__ == "__main__":
    main()
