"""A file system that stalls. Only the program itself ends the stall, so one that waited would hang."""

import sys
import textwrap

import pytest

import torch_vprof
from support.processes import ROOT, run, script, vprof
from torch_vprof.recording.toolchain import find_compiler

PRELUDE = """
import os, pathlib, sys, torch, torch_vprof
stall = pathlib.Path(os.environ["STALL"])
weight = torch.ones(3, requires_grad=True)

def steps(count, saves=1):
    for _ in range(count):
        result = weight
        for _ in range(saves):
            result = result.sin()
        result.sum().backward()

def faulty_step(write=lambda result: result.data.add_(1)):
    result = weight.exp()
    write(result)
    result.sum().backward()
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("stall") / "stall.so"
    built = run(
        [*find_compiler(), "-x", "c", "-shared", "-fPIC", ROOT / "tests/support/stall.c", "-o", path], ROOT
    )
    assert built.returncode == 0, built.stderr
    return path


@pytest.fixture
def train(library, tmp_path):
    def train(body):
        program = script(tmp_path, PRELUDE + textwrap.dedent(body))
        env = {"LD_PRELOAD": library, "STALL": tmp_path / "stall", "STALLED_FOLDER": tmp_path / "nfs"}
        return run([sys.executable, program], tmp_path, {name: str(path) for name, path in env.items()}, 120)

    return train


@pytest.mark.parametrize("before", [0, 2])
def test_events_are_dropped_and_counted_and_findings_follow_later(before, train, tmp_path):
    result = train(f"""
        with torch_vprof.record("nfs/trace.bin", on_finding=lambda finding: print(finding["kind"])):
            steps({before})
            stall.touch()
            steps(70, saves=1000)
            if (child := os.fork()) == 0:
                os._exit(0)
            os.waitpid(child, 0)
            faulty_step()
            print("trained")
            stall.unlink()
            steps(2)
    """)
    assert (result.returncode, result.stdout) == (0, "silent\ntrained\n"), result.stderr
    report = torch_vprof.analyze(tmp_path / "nfs/trace.bin")
    (rank,) = report.to_dict()["ranks"]
    assert (rank["status"], rank["saves"], rank["overwritten"]) == ("complete", 70_003 + before, 0)
    assert rank["dropped_events"] > 60_000 and list(report.findings.kind) == ["silent"]
    events = report.events()
    assert (
        (events.step.min() == 0) == bool(before)
        and events.step.max() == 72 + before
        and events.attrs["partial"]
    )
    assert "while the file system stalled" in str(report)
    assert "events dropped on rank 0" in vprof(tmp_path, "stats", "nfs/trace.bin").stdout


def test_a_rank_that_is_killed_in_a_stall_has_logged_what_its_trace_lacks(train, tmp_path):
    result = train("""
        with torch_vprof.record("nfs/trace.bin"):
            faulty_step()
        stall.touch()
        for _ in range(100):
            with torch_vprof.record("nfs/trace.bin"):
                steps(1)
        try:
            with torch_vprof.record("nfs/trace.bin"):
                faulty_step(lambda result: result.mul_(2))
        except RuntimeError as error:
            print(getattr(error, "__notes__", ""), flush=True)
        os.kill(os.getpid(), 9)
    """)
    assert result.returncode == -9 and "torch_vprof: conflict: " in result.stderr
    assert "result.mul_(2)" in result.stdout + result.stderr
    assert list(torch_vprof.analyze(tmp_path / "nfs/trace.bin").findings.kind) == ["silent"]


def test_a_stall_of_sources_and_traces_that_never_ends_holds_up_neither_training_nor_exit(train, tmp_path):
    (tmp_path / "nfs").mkdir()
    script(tmp_path / "nfs", "def write(result):\n    result.data.mul_(2)", "writer.py")
    result = train("""
        sys.path.append(os.path.abspath("nfs"))
        from writer import write
        sys.path.pop()
        with torch_vprof.record("nfs/trace.bin"):
            steps(1)
            stall.touch()
            faulty_step(write)
        print("trained")
    """)
    assert (result.returncode, result.stdout) == (0, "trained\n"), result.stderr
    assert "writer.py:2" in result.stderr and "is incomplete, because the file system" in result.stderr
