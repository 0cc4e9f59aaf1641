"""The file and the memory stay bounded, and findings outlive the ring."""

import os
import sys

import pytest
import torch

import torch_vprof
from support import warm
from support.processes import run, script
from support.tags import counters, pairs, results

SMALL = 64 << 10


def generated(source, number):
    exec(compile(source, f"<generated {number}>", "exec"), {"torch": torch})


def test_old_findings_and_old_saves_outlive_the_ring(tmp_path):
    with torch_vprof.record(tmp_path / "trace.bin", max_bytes=1 << 18) as recording:
        first = torch.ones(3, requires_grad=True).exp()  # [first]
        first.data.add_(1)  # [early]
        first.sum().backward()
        old = torch.ones(3, requires_grad=True).exp()  # [old]
        counter = torch.zeros(1)
        for _ in range(50_000):
            counter.add_(1)
        old.add_(1)  # [late]
        with pytest.raises(RuntimeError):
            old.sum().backward()
    assert pairs(recording) == {("silent", "first", "early"), ("conflict", "old", "late")}
    trace = counters(recording)
    assert trace["events"] > trace["overwritten"] > 45_000
    assert len(recording.report().events()) == trace["events"] - trace["overwritten"]


@pytest.mark.parametrize("max_bytes", [SMALL, SMALL + 1, 1_000_003])
def test_the_file_never_exceeds_its_limit_and_the_last_error_still_fits(max_bytes, tmp_path):
    source = f"""
        import torch, torch_vprof
        FAULT = "y = torch.ones(3, requires_grad=True).exp(); y.data.add_(1); y.sum().backward()"
        with torch_vprof.record(max_bytes={max_bytes}):
            for number in range({max_bytes // 1500}):
                exec(compile(FAULT, f"<generated {{number}}>", "exec"))
                for _ in range(50):
                    y.data.add_(1)
            torch.ones(3, requires_grad=True).exp().add_(1).sum().backward()
    """
    warm.python(tmp_path, script(tmp_path, source))
    assert 0.9 * max_bytes < (tmp_path / "trace.bin").stat().st_size <= max_bytes
    report = torch_vprof.analyze(tmp_path / "trace.bin").to_dict()
    kinds = [finding["kind"] for finding in report["findings"]]
    assert kinds.count("conflict") == 1
    assert report["dropped_evidence"] == max_bytes // 1500 - kinds.count("silent") > 0
    assert report["ranks"][0]["dropped_symbols"] > 0


def test_code_that_is_generated_again_adds_nothing(tmp_path):
    with torch_vprof.record(tmp_path / "trace.bin", max_bytes=1 << 18) as recording:
        for _ in range(1000):
            generated("y = torch.ones(3, requires_grad=True).exp(); y.data.add_(1); y.sum().backward()", 0)
    report = results(recording)
    assert [finding["count"] for finding in report["findings"]] == [1000]
    assert report["dropped_evidence"] == report["ranks"][0]["dropped_symbols"] == 0


def test_memory_is_flat_and_new_code_adds_little(tmp_path):
    source = """
        import functools, torch, torch_vprof
        from torch.utils.checkpoint import checkpoint
        STEP = '''
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Sigmoid())
        y = model(checkpoint(torch.exp, torch.ones(2, requires_grad=True), use_reentrant=True))
        y.data.add_(1)
        y.sum().backward()
        '''

        def resident_after(names):
            for name in names:
                exec(compiled(name))
            return int(open("/proc/self/statm").read().split()[1]) * 4096

        compiled = functools.lru_cache(1)(lambda name: compile(STEP, f"<step {name}>", "exec"))
        with torch_vprof.record(max_bytes=1 << 18):
            # The table of leaves doubles up to its limit, so fill it first. They stay alive, since freed
            # memory would hide a leak.
            leaves = [torch.ones(1, requires_grad=True) for _ in range(70_000)]
            for first, later in ([0] * 500, [0] * 5000), (range(500), range(500, 1500)):
                before = resident_after(first)
                print((resident_after(later) - before) // len(later))
    """
    result = run([sys.executable, script(tmp_path, source)], tmp_path)
    same_code, new_code = map(int, result.stdout.split())
    # New lines fill the tables that docs/limits.md lists, which takes far more steps than these.
    assert same_code < 200 and new_code < 4096, result.stdout


def test_a_leaked_save_costs_little_and_a_layout_that_is_gone_nothing(tmp_path):
    source = """
        import torch, torch_vprof
        weight, data, kept = torch.ones(1, requires_grad=True), torch.ones(200_000), []

        def growth(step):
            resident = []
            for start in 0, 100_000:
                for at in range(start, start + 100_000):
                    step(at)
                resident.append(int(open("/proc/self/statm").read().split()[1]) * 4096)
            return (resident[1] - resident[0]) // 100_000

        plain = growth(lambda at: kept.append(weight.exp()))
        with torch_vprof.record():
            print(growth(lambda at: weight * data[at]))
            print(growth(lambda at: kept.append(weight.exp())) - plain)
    """
    result = run([sys.executable, script(tmp_path, source)], tmp_path)
    new_layout, leaked_save = map(int, result.stdout.split())
    assert new_layout < 20 and leaked_save < 270, result.stdout


def test_a_program_may_record_to_ever_new_paths(tmp_path):
    before = len(os.listdir("/proc/self/fd"))
    for number in range(100):
        with torch_vprof.record(tmp_path / f"{number}.bin"):
            torch.ones(3, requires_grad=True).exp().sum().backward()
    assert len(os.listdir("/proc/self/fd")) - before <= 32
    assert torch_vprof.analyze(tmp_path / "0.bin").ranks["status"].tolist() == ["complete"]
