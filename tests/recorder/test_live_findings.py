"""The log, `on_finding` and `strict`: what a program hears while it runs."""

import gc
import pickle
import runpy
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import torch_vprof
from support import warm
from support.processes import run, script
from support.tags import only_finding, pairs, results, tags_at
from torch_vprof import FindingError
from torch_vprof.recording.recorder import RECORDER
from torch_vprof.trace.reader import read_trace


def spoiled(change=1.0):
    result = torch.zeros(4, dtype=torch.float64, requires_grad=True).exp()  # [exp]
    result.data.add_(change)  # [add]
    return result.sum()


def spoiled_elsewhere():
    result = torch.zeros(4, requires_grad=True).sigmoid()  # [sigmoid]
    result.data.mul_(3)  # [mul]
    return result.sum()


def conflicting():
    return torch.zeros(4, requires_grad=True).exp().mul_(2).sum()


def healthy():
    return torch.zeros(4, requires_grad=True).exp().sum()


def no_fault():
    """Gather saves its input, and uses only its shape."""
    source = torch.zeros(4, requires_grad=True) + 1
    picked = source.gather(0, torch.tensor([1]))
    source.data.add_(1)
    return picked.sum()


@pytest.fixture
def record(tmp_path):
    return lambda name="trace.bin", **options: torch_vprof.record(tmp_path / name, **options)


@pytest.fixture
def analyses(monkeypatch):
    """Has an item for each time that the recorder has called Python about its evidence."""
    calls, real = [], RECORDER.judge_unreported
    monkeypatch.setattr(RECORDER, "judge_unreported", lambda *args: calls.append(args) or real(*args))
    return calls


def test_a_finding_is_reported_once_when_its_pass_ends_and_analysed_once(record, caplog, analyses):
    heard = []
    for step in range(8):
        # Entered anew at each step, and with a new function each time.
        with record(on_finding=lambda finding: heard.append(finding)) as recording:
            (spoiled(change=step) if step > 1 else healthy()).backward()
            assert len(heard) == len(caplog.records) == len(analyses) == (step > 1)
            if step == 2:
                assert heard == results(recording)["findings"]
    (entry,) = caplog.records
    assert (entry.name, entry.levelname, entry.message.count("\n")) == ("torch_vprof", "WARNING", 0)
    for side in ("saved", "write"):
        assert f"test_live_findings.py:{heard[0][side]['stack'][-1]['line']}" in entry.message
    assert "rank 0, step 2" in entry.message and only_finding(recording)["count"] == 6


def test_what_is_no_fault_or_is_ignored_is_analysed_once_and_never_reported(
    record, caplog, analyses, tmp_path
):
    with record(strict=True, on_finding=pytest.fail, ignore="spoiled") as recording:
        for _ in range(4):
            (no_fault() + spoiled()).backward()
    nodes = {item.node for item in read_trace(tmp_path / "trace.bin").evidence}
    assert nodes == {"ExpBackward0"}
    assert (caplog.records, len(analyses), results(recording)["suppressed"]) == ([], 1, 1)


def test_a_tolerated_change_is_reported_when_it_outgrows_the_tolerance(record, caplog, analyses):
    with record(strict=True, tolerance=1e-3) as recording:
        for change in (1e-8, 1e-7, 1e-6, 1e-5, 0.1):
            assert caplog.records == [] and len(analyses) <= 1
            with pytest.raises(FindingError) if change == 0.1 else nullcontext() as caught:
                spoiled(change).backward()
    assert caught.value.findings[0]["values"]["relative"] == pytest.approx(0.1)
    assert (caplog.records, only_finding(recording)["count"]) == ([], 5)  # the error has told of it


@pytest.mark.parametrize("name_length", [5, 400])
def test_a_warning_is_short_and_keeps_its_lines_and_its_command(name_length, record, tmp_path, caplog):
    (folder := tmp_path / ("deep" * 50)).mkdir()
    source = f"""
        import torch
        model = torch.nn.Sequential()
        model.add_module("n" * {name_length}, layer := torch.nn.PReLU())
        loss = model(-torch.ones(2, requires_grad=True)).sum()
        layer.weight.data.mul_(2)
        loss.backward()
    """
    with record():
        runpy.run_path(script(folder, source))
    (line,) = caplog.messages
    assert len(line) <= 400 and "(saved train.py:4, written train.py:5; gradient" in line
    assert line.endswith(f"). Run: vprof analyze {tmp_path / 'trace.bin'}")


def test_a_checkpoints_error_gets_its_note_also_with_debug_on(record):
    sizes, x = iter([2, 3]), torch.ones(4, requires_grad=True)
    with pytest.raises(RuntimeError, match="debug=True") as caught, record():
        checkpoint(lambda: x[: next(sizes)].sin(), use_reentrant=False, debug=True).sum().backward()
    assert "recompute_mismatch" in caught.value.__notes__[0]


def test_strict_raises_at_each_occurrence_and_only_there(record, caplog):
    with record():
        spoiled().backward()
    with record(strict=True) as recording:
        for count in (2, 3):
            with pytest.raises(FindingError, match=r"result\.data\.add_\(change\)") as caught:
                torch.autograd.backward(spoiled())
            assert [finding["count"] for finding in caught.value.findings] == [count]
            healthy().backward()
    with record():
        spoiled().backward()
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (str(copy), copy.findings) == (str(caught.value), caught.value.findings)
    assert (len(caplog.records), only_finding(recording)["count"]) == (1, 4)


def test_pytorchs_own_error_stays_and_only_the_callback_hears_of_it(record, caplog):
    heard = []
    with record(strict=True, on_finding=heard.append):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            (torch.zeros(4, requires_grad=True).tanh().mul_(2).sum() + conflicting()).backward()
        assert sorted((each["kind"], each["raised"]) for each in heard) == [
            ("conflict", False),
            ("conflict", True),
        ]
        healthy().backward()
    assert caplog.records == []


def test_evidence_that_is_withdrawn_is_not_reported_and_a_refused_write_is_reported_at_the_stop(
    record, caplog
):
    heard = []
    with pytest.raises(RuntimeError, match="leaf"), record(strict=True, on_finding=heard.append) as recording:
        source = torch.zeros(4, requires_grad=True) + 1
        picked = source.gather(0, torch.tensor([1]))
        source.untyped_storage().resize_(0)
        picked.sum().backward()
        torch.zeros(1, requires_grad=True).add_(1)
    assert ([finding["kind"] for finding in heard], caplog.records) == (["forbidden_write"], [])
    assert heard == results(recording)["findings"]


def test_a_repaired_conflict_is_logged(record, caplog):
    with record(repair=True):
        conflicting().backward()
    assert "conflict" in caplog.text and "repaired" in caplog.text


def test_a_writer_that_a_search_names_later_makes_no_new_finding(record, caplog):
    with record() as recording:
        for _ in range(6):
            result = torch.rand(5, requires_grad=True).exp()
            result.detach().numpy()[0] = 0
            result.sum().backward()
    assert (only_finding(recording)["cause"], len(caplog.records)) == ("raw_write", 1)


def test_a_callback_may_raise_train_and_report(record, caplog):
    heard = []

    def callback(finding):
        heard.append(tags_at(finding["write"], __file__))
        (spoiled() + spoiled_elsewhere()).backward()
        recording.report()
        raise ValueError("the tracker is down")

    with record(on_finding=callback) as recording:
        spoiled().backward()
        healthy().backward()
    assert heard == [["add"], ["mul"]]
    assert pairs(recording) == {("silent", "exp", "add"), ("silent", "sigmoid", "mul")}
    failures = [str(entry.exc_info[1]) for entry in caplog.records if entry.exc_info]
    assert failures == ["the tracker is down"] * 2


def test_a_callback_may_exit_and_is_not_kept_afterwards(record):
    def callback(finding):
        sys.exit(3)

    with pytest.raises(SystemExit), record(on_finding=callback):
        spoiled().backward()
    alive = weakref.ref(callback)
    del callback
    gc.collect()
    assert alive() is None
    with pytest.raises(TypeError, match="on_finding must be a function"):
        record(on_finding="wandb")


def test_a_nested_pass_leaves_its_finding_to_the_outermost(record):
    def block(x):
        result = x.exp()
        result.data.add_(1)
        return result * 2

    x = torch.zeros(4, requires_grad=True)
    with record(strict=True), pytest.raises(FindingError):
        checkpoint(block, x + 1, use_reentrant=True).sum().backward()
    assert x.grad is not None


def test_nested_recordings_log_once_and_each_keeps_its_options(record, caplog):
    outer, inner, ignoring = [], [], []
    with (
        record("outer.bin", on_finding=outer.append),
        record(on_finding=inner.append),
        record(on_finding=ignoring.append, strict=True, ignore=["spoiled"]),
    ):
        spoiled().backward()
    assert (len(outer), len(inner), len(ignoring), len(caplog.records)) == (1, 1, 0, 1)


@pytest.mark.parametrize("then", ["backward", "stop"])
def test_strict_raises_later_for_a_pass_that_began_before_it(record, then):
    late = record(strict=True)
    with record():
        loss = spoiled()

    def start(gradient):
        late.start()

    loss.register_hook(start)
    try:
        loss.backward()
        with pytest.raises(FindingError, match="the output of Exp"):
            late.stop() if then == "stop" else healthy().backward()
    finally:
        late.stop()


def test_strict_spares_other_threads_a_finding_from_before_it_began(tmp_path):
    weight = torch.ones(3, requires_grad=True)
    late = torch_vprof.record(tmp_path / "trace.bin", strict=True)
    with torch_vprof.record(tmp_path / "trace.bin"):
        result = weight.exp()
        result.data.add_(1)
        loss = result.sum()
    loss.register_hook(lambda gradient: late.start() and gradient)
    loss.backward()
    with ThreadPoolExecutor(1) as pool:
        healthy = pool.submit(lambda: weight.sin().sum().backward())
    with pytest.raises(torch_vprof.FindingError, match="the output of Exp"):
        late.stop()
    assert healthy.exception() is None


def test_a_finding_goes_to_its_own_thread_and_a_slow_callback_holds_up_no_other(record):
    turns, heard = threading.Barrier(2, timeout=60), []

    def let_the_other_thread_train(_):
        heard.append(threading.get_ident())
        turns.wait()
        turns.wait()

    def faulty():
        leaf = torch.zeros(4, requires_grad=True)
        leaf.register_hook(let_the_other_thread_train)  # after the evidence, and before the pass ends
        result = leaf.exp()
        result.data.add_(1)
        result.sum().backward()

    with record(strict=True, on_finding=let_the_other_thread_train), ThreadPoolExecutor(1) as pool:
        outcome = pool.submit(faulty)
        for _ in range(2):
            turns.wait()
            healthy().backward()
            turns.wait()
        assert isinstance(outcome.exception(), FindingError)
    assert len(heard) == 2 and heard[0] == heard[1] != threading.get_ident()


def test_a_real_process_logs_to_standard_error_through_a_fork_and_under_dynamo(tmp_path):
    source = """
        import os, torch, torch_vprof

        def spoiled():
            result = torch.zeros(4, requires_grad=True).exp()
            result.data.add_(1)
            return result.sum()

        def callback(finding):
            print("compiling", torch.compiler.is_compiling(), (torch.ones(1) + 1).item(), flush=True)

        with torch_vprof.record(on_finding=callback):
            if os.fork() == 0:  # first, since builds for CUDA allow no fork after a backward pass
                with torch_vprof.record("child.bin", on_finding=callback):
                    spoiled().backward()
                os._exit(0)
            os.wait()
            torch.compile(lambda loss: (loss * 2).backward(), backend="eager")(spoiled())
            spoiled().backward()
    """
    result = warm.python(tmp_path, script(tmp_path, source))
    assert (result.returncode, result.stdout) == (0, "compiling False 2.0\n" * 2), result.stderr
    lines = [line for line in result.stderr.splitlines() if line.startswith("torch_vprof: silent: ")]
    assert [line.rpartition("/")[2] for line in lines] == ["child.bin", "trace.bin"]


def test_a_daemon_thread_may_be_in_its_callback_at_exit(tmp_path):
    source = """
        import threading, time, torch, torch_vprof
        inside = threading.Event()
        def retry(finding):
            inside.set()
            while True:
                time.sleep(0.001)
        def train():
            result = torch.ones(3, requires_grad=True).exp()
            result.data.add_(1)
            result.sum().backward()
        torch_vprof.record(on_finding=retry).start()
        threading.Thread(target=train, daemon=True).start()
        inside.wait()
    """
    result = run([sys.executable, script(tmp_path, source)], tmp_path)
    assert result.returncode == 0, result.stderr
