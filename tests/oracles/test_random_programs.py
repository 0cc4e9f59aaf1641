"""Random programs of operators, views, detaches, writes and partial backward passes, against a reference."""

import itertools
import math
import random
import re
from contextlib import suppress
from typing import NamedTuple

import pytest
import torch

import torch_vprof
from support.random_programs import BUMPING, OPERATORS, SILENT, Machine, make_program
from support.tags import results

PROGRAMS = 150


class Oracle(Machine):
    """Runs a program under hooks that keep a copy of each save, and looks at the originals each line."""

    def __init__(self, seed, **tensors):
        super().__init__(seed, **tensors)
        self.saves = []
        self.stale_reads, self.changed_reads = (
            [],
            [],
        )  # the (save line, write line) pairs, for each backward line

    def pack(self, tensor):
        save = {"tensor": tensor.detach(), "copy": tensor.detach().clone(), "version": tensor._version}
        save |= {"line": self.line, "bump": None, "writers": torch.zeros(tensor.shape, dtype=torch.long)}
        self.saves.append(save)
        return save

    def watch(self):
        for save in self.saves:
            if save["bump"] is None and save["tensor"]._version != save["version"]:
                save["bump"] = self.line
            writers = save["writers"].masked_fill(save["writers"] == 0, self.line)
            save["writers"] = writers * (save["tensor"] != save["copy"])

    def unpack(self, save):
        if save["bump"]:
            self.stale_reads.append((self.line, save["line"], save["bump"]))
        elif save["writers"].any():
            self.changed_reads.append((save["line"], save["writers"][save["writers"] > 0].min().item()))
        return save["copy"]

    def judge(self, lines):
        with torch.autograd.graph.saved_tensors_hooks(self.pack, self.unpack), suppress(RuntimeError):
            self.run(lines, "<oracle>", self.watch)


class Observer(Oracle):
    """Measures each read, and gives backward the tensor itself, so that a derivative saves that again."""

    def __init__(self, seed, **tensors):
        super().__init__(seed, **tensors)
        self.reads = []

    def unpack(self, save):
        super().unpack(save)
        now, before = save["tensor"], save["copy"]
        if save["bump"] or save["writers"].any():
            write = save["bump"] or self.changed_reads[-1][1]
            change = (now - before).abs()
            relative = (change.norm() / before.norm()).item()
            values = {
                "changed": (now != before).sum().item(),
                "elements": now.numel(),
                "largest": change.max().item(),
                "relative": relative if math.isfinite(relative) else None,
            }
            self.reads.append(Read(self.line, (save["line"], write), values))
        return now


class Read(NamedTuple):
    line: int
    pair: tuple[int, int]
    values: dict


def place(side):
    return [(f["file"], f["line"]) for f in side["stack"] if f["file"].startswith("<program")][-1]


def reported_values(report, kind):
    """For each program, the values of the finding at each pair of lines."""
    values = {}
    for finding in report["findings"]:
        assert finding["kind"] == kind
        (name, saved), (_, write) = place(finding["saved"]), place(finding["write"])
        values.setdefault(name, {})[saved, write] = finding["values"]
    return values


def reported_pairs(report, kind):
    return {name: set(values) for name, values in reported_values(report, kind).items()}


@pytest.mark.parametrize("batch", range(2))
def test_conflicts_are_exactly_those_of_the_pass_that_pytorch_refuses(batch, tmp_path):
    expected = {}
    recording = torch_vprof.record(tmp_path / "trace.bin")
    for seed in range(batch * PROGRAMS, (batch + 1) * PROGRAMS):
        lines, machine, oracle = make_program(seed, BUMPING), Machine(seed), Oracle(seed)
        oracle.judge(lines)
        try:
            with recording:
                machine.run(lines, f"<program {seed}>")
            assert not oracle.stale_reads, lines
        except RuntimeError as error:
            if "modified by an inplace operation" in str(error):
                stale = {(save, write) for at, save, write in oracle.stale_reads if at == machine.line}
                expected[f"<program {seed}>"] = stale
    assert len(expected) > PROGRAMS / 8
    assert reported_pairs(results(recording), "conflict") == expected


@pytest.mark.parametrize("batch", range(2))
def test_a_wrong_gradient_has_a_finding_and_a_finding_has_a_changed_value(batch, tmp_path):
    changed, wrong = {}, set()
    with torch_vprof.record(tmp_path / "trace.bin") as recording:
        machines = [Machine(seed) for seed in range(batch * PROGRAMS, (batch + 1) * PROGRAMS)]
        for seed, machine in enumerate(machines, batch * PROGRAMS):
            machine.run(make_program(seed, SILENT), f"<program {seed}>")
    for seed, machine in zip(itertools.count(batch * PROGRAMS), machines):
        reference = Oracle(seed)
        reference.judge(make_program(seed, SILENT))
        changed[f"<program {seed}>"] = set(reference.changed_reads)
        if not all(map(torch.equal, machine.gradients(), reference.gradients())):
            wrong.add(f"<program {seed}>")
    report = results(recording)
    reported = reported_pairs(report, "silent")
    assert report["unchecked"] == 0
    assert len(wrong) > PROGRAMS / 8
    assert wrong <= reported.keys()
    for name, pairs in reported.items():
        assert pairs <= changed[name], name


class Dialect(NamedTuple):
    operators: list[str]
    writes: list[str]  # to the tensor {t}
    contexts: tuple[str, ...] = ()
    size: int = 4
    dtype: torch.dtype = torch.float64
    programs: int = 40

    @property
    def tensors(self):
        return {"size": self.size, "dtype": self.dtype}

    def program(self, seed, alias):
        """Its writes go through `alias`, which decides whether they move the version."""
        writes = [write.format(t="{a}." + alias) for write in self.writes]
        lines = make_program(seed, writes, self.operators)
        pick = random.Random(seed)
        # Left to chance, few programs would write to a save and then read it.
        made = re.findall(r"^(v\d+) = ", "\n".join(lines), re.MULTILINE)
        lines[-1:] = [
            *(pick.choice(writes).format(a=name) for name in pick.sample(["x", "y", *made], 2)),
            f"backward([{', '.join(made)}], {pick.choice(['None', '[x]', '[y]'])})",
        ]
        if self.contexts:
            lines = [f"with {pick.choice(self.contexts)}: {line}" for line in lines]
        return lines


# Each of these changes every element that it writes, so one that has kept its value was not written.
PLAIN = ["{t}.add_(fresh())", "{t}[1] = fresh()", "{t}[:, 1::2].fill_(fresh())", "{t}[3, 3].sub_(0.3)"]
BY_INDEX = [
    "{t}[torch.tensor([0, 1])] = fresh()", "{t}[:, torch.tensor([1, -1])] = fresh()",
    "{t}[torch.tensor([False, False, False, True])] = fresh()", "{t}[torch.eye(4) > 1] = fresh()",
    "{t}.t().index_fill_(0, torch.tensor([1, 3]), fresh())",
    "{t}.index_copy_(0, torch.tensor([1]), torch.full((1, 4), fresh()).double())",
    "{t}[1:].index_add_(1, torch.tensor([1], dtype=torch.int32), torch.full((3, 1), fresh()).double())",
    "{t}.scatter_(0, torch.tensor([[0, 1, 0]]), fresh())",
    "{t}.masked_fill_(torch.tensor([False, True, False, False]), fresh())",
    "{t}.masked_scatter_(torch.ones(4, 4).triu(3) > 0, torch.full((1,), fresh()).double())",
    "{t}.put_(torch.tensor([1, 7]), torch.full((2,), fresh()).double())",
]  # fmt: skip
PARTS = [
    "{b} + pad({a}[2:].sin())", "{b} + pad({a}[:, ::2].sin())", "{b} + pad({a}[3:, :1].cos())",
    "{a} * {b}", "{a}.t()", "{a}.tanh()",
]  # fmt: skip
# Each has a graph of its own, whose saves are made inside backward.
DERIVATIVES = [
    "torch.autograd.grad({a} + x, x, weights(x), create_graph=True)[0]",
    "torch.autograd.grad({a} * {b} * y, y, weights(y), create_graph=True)[0]",
]
CONJUGATES = [
    "{a} * {b}", "{a} @ {b}", "{a}.conj()", "{a}.mH", "torch._neg_view({a})", "{a}.conj() * {b}",
    "{a}.conj().imag * {b}", "({a}.conj() * 0.01).exp()", "torch._neg_view({a}).conj().square()",
    "{a}.resolve_conj()",
]  # fmt: skip
TO_CONJUGATES = [*PLAIN, "{t}.conj().add_(0.7j)", "{t}.imag[2:].add_(0.1)", "torch._neg_view({t})[0].add_(3)"]
# For saves that are copied piece by piece. Backward uses them all, so each changed read must be a finding.
LARGE = [
    "{b} + {a}.sin()", "{b} + {a}.t().sin()", "{b} + pad({a}[50:].sin())", "{b} + pad({a}[7:, ::2].sin())",
    "{b} + pad({a}.t()[3:-9, 5:].sin())", "{b} + {a}[60].expand_as({a}).sin()",
    "{b} + {a}[:, 2:3].expand_as({a}).sin()", "{b} + {a}.expand(3, -1, -1).sin().sum(0)",
    "{b} + pad({a}.unfold(0, 3, 2).sin().sum(2))", "{a}.t()",
]  # fmt: skip
TO_LARGE = [
    *PLAIN, "{t}[60].add_(0.7)", "{t}[-1].add_(0.9)", "{t}[30:90, 2].sub_(1.3)", "{t}[31:33].add_(0.11)",
    "{t}[torch.tensor([2, 100])] = fresh()",
]  # fmt: skip
DIALECTS = {
    "modes": Dialect(OPERATORS, PLAIN, ("DispatchMode()", "FunctionMode()", "torch.device('cpu')")),
    "double backward": Dialect(OPERATORS + DERIVATIVES * 3, PLAIN),
    "conjugates": Dialect(CONJUGATES, TO_CONJUGATES, dtype=torch.complex128),
    "indices": Dialect(PARTS, BY_INDEX),
    "pieces": Dialect(LARGE, TO_LARGE, size=128, programs=14),
    "slices": Dialect(LARGE, TO_LARGE, size=384, programs=5),
}


def record_programs(dialect, alias, folder):
    """Yield each program's seed and lines, its machine, and the report of the recording that it was in."""
    # Large copies would use up the allowance of one recording.
    together = max(1, 200_000 // dialect.size**2)
    for first in range(0, dialect.programs, together):
        runs = []
        with torch_vprof.record(folder / f"{first}.bin") as recording:
            for seed in range(first, min(first + together, dialect.programs)):
                lines, machine = dialect.program(seed, alias), Machine(seed, **dialect.tensors)
                try:
                    machine.run(lines, f"<program {seed}>")
                except RuntimeError as error:
                    if "modified by an inplace operation" not in str(error):
                        raise
                runs.append((seed, lines, machine))
        report = results(recording)
        assert report["unchecked"] == 0
        yield from ((*run, report) for run in runs)


def worst_of(reads, pair):
    """The values of the reads with the largest relative change. Several may tie."""
    values = [read.values for read in reads if read.pair == pair]
    sizes = [
        math.inf if each["changed"] and each["relative"] is None else each["relative"] or 0 for each in values
    ]
    return [
        pytest.approx({"state": "changed", **each})
        for each, size in zip(values, sizes, strict=True)
        if each["changed"] and size >= max(sizes) * (1 - 1e-9)
    ]


@pytest.mark.parametrize("name", DIALECTS)
def test_a_conflict_tells_what_became_of_the_values(name, tmp_path):
    dialect, states = DIALECTS[name], []
    for seed, lines, machine, report in record_programs(dialect, "detach()", tmp_path):
        observer = Observer(seed, **dialect.tensors)
        observer.judge(lines)
        # PyTorch refuses the first pass that reads a stale save.
        reads = [read for read in observer.reads if read.line == observer.reads[0].line]
        assert machine.line == (reads[0].line if reads else len(lines)), lines
        reported = reported_values(report, "conflict").get(f"<program {seed}>", {})
        assert reported.keys() == {read.pair for read in reads}, lines
        for pair, values in reported.items():
            if worst := worst_of(reads, pair):
                assert values in worst, (pair, lines)
            else:
                # Adding a real number writes the imaginary parts too, and leaves them equal.
                assert values["state"] in ["disjoint", *["equal"] * dialect.dtype.is_complex], (pair, lines)
            states.append(values["state"])
    assert states.count("changed") > dialect.programs / 8
    assert name != "indices" or states.count("disjoint") > dialect.programs / 8


@pytest.mark.parametrize("name", DIALECTS)
def test_a_silent_change_is_found_and_measured(name, tmp_path):
    dialect, wrong = DIALECTS[name], 0
    for seed, lines, machine, report in record_programs(dialect, "data", tmp_path):
        observer, reference = (kind(seed, **dialect.tensors) for kind in (Observer, Oracle))
        observer.judge(lines)
        reference.judge(lines)
        assert all(map(torch.equal, machine.gradients(), observer.gradients())), lines
        reported = reported_values(report, "silent").get(f"<program {seed}>", {})
        # The reference's copies may lie differently in memory, which changes the rounding.
        if not all(map(torch.allclose, machine.gradients(), reference.gradients())):
            wrong += 1
            assert reported, lines
        for pair, values in reported.items():
            measured = [{"state": "changed", **read.values} for read in observer.reads if read.pair == pair]
            assert values in map(pytest.approx, measured), (pair, lines)
        if dialect.operators is LARGE:
            assert reported.keys() == {read.pair for read in observer.reads}, lines
            assert all(values in worst_of(observer.reads, pair) for pair, values in reported.items()), lines
    assert wrong > dialect.programs / 8
