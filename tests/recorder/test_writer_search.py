"""The search names a raw writer's line, or says between which two it lies. It never names another."""

import ctypes
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import torch_vprof
from support import warm
from support.processes import analyze_json, script
from support.tags import only_finding, pairs, tags_at


def steps(write, count=8):
    for _ in range(count):
        result = torch.rand(5, requires_grad=True).exp()  # [exp]
        before = result.sin()  # [before]
        write(result.detach())
        after = before.cos()  # [after]
        after.sum().backward()


def with_numpy(tensor):
    array = tensor.numpy()
    array *= 2  # [write]
    return array.sum()


def with_ctypes(tensor):
    ctypes.memset(tensor.data_ptr(), 0, 8)  # [write]


def after_one_that_is_undone(tensor):
    array = tensor.numpy()
    array *= -1
    array *= -1
    array[1] = 0  # [write]


@pytest.mark.parametrize("write", [with_numpy, with_ctypes, after_one_that_is_undone])
def test_the_line_is_named(write, recording):
    with recording:
        steps(write)
    assert pairs(recording) == {("silent", "exp", "write"), ("silent", "before", "write")}
    assert sys.gettrace() is None


def test_a_writer_on_another_thread_is_named(recording):
    with ThreadPoolExecutor(1) as pool, recording:
        steps(lambda tensor: pool.submit(with_numpy, tensor).result())
    assert {write for _, _, write in pairs(recording)} <= {"write", None}
    assert {saved for _, saved, _ in pairs(recording)} == {"exp", "before"}


def test_a_busy_thread_is_never_blamed(recording):
    stop = threading.Event()

    def spin():
        while not stop.wait(0.0001):
            sum(range(100))

    busy = threading.Thread(target=spin)
    busy.start()
    with recording:
        steps(with_ctypes)
    stop.set()
    busy.join()
    assert pairs(recording) and {write for _, _, write in pairs(recording)} <= {"write", None}


def test_a_debugger_keeps_its_hook_and_the_report_gives_two_lines(recording):
    def debugger(frame, event, argument):
        return None

    sys.settrace(debugger)
    try:
        with recording:
            steps(with_numpy)
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(None)
    findings = recording.report().to_dict()["findings"]
    assert [finding["cause"] for finding in findings] == ["unknown"] * 2
    for finding in findings:
        assert [tags_at(side, __file__) for side in finding["between"]] == [["before"], ["after"]]


def test_deep_mode_finds_one_element_that_a_sample_would_miss(tmp_path):
    with torch_vprof.record(tmp_path / "trace.bin", deep=True) as recording:
        result = torch.rand(1 << 20, requires_grad=True).exp()
        result.detach().numpy()[77_777] = 0
        result.sum().backward()
    assert only_finding(recording)["kind"] == "silent"


KERNELS = {
    "numba": """
        import numba

        @numba.njit
        def double(array):
            for index in range(array.size):
                array[index] *= 2

        def launch(tensor):
            double(tensor.numpy())  # [launch]
    """,
    "triton": """
        import triton, triton.language as tl

        @triton.jit
        def double(pointer, size: tl.constexpr):
            offsets = tl.arange(0, size)
            tl.store(pointer + offsets, 2 * tl.load(pointer + offsets))

        def launch(tensor):
            double[(1,)](tensor, 8)  # [launch]
    """,
}
TRAINING = """
        import torch
        for _ in range(6):
            result = torch.rand(8, requires_grad=True).exp()
            launch(result.detach())
            result.sum().backward()
"""


@pytest.mark.parametrize("library", KERNELS)
def test_a_real_kernel_is_named_by_its_launch(library, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    program = script(tmp_path, KERNELS[library] + TRAINING)
    result = warm.vprof_run(tmp_path, program)
    if f"No module named '{library}'" in result.stderr:
        pytest.skip(f"{library} is not installed")
    assert result.returncode == 0, result.stderr
    (finding,) = analyze_json(tmp_path, "trace.bin")["findings"]
    assert (finding["cause"], tags_at(finding["write"], program)) == ("raw_write", ["launch"])
