"""Nothing is lost to a kill, and training outlives anything that happens to the trace."""

import os
import random
import signal
import subprocess
import sys
import textwrap
import time

import pytest

import torch_vprof
from support import warm
from support.processes import run, script
from torch_vprof.trace.container import open_container
from torch_vprof.trace.reader import read_trace

PRELUDE = """
import os, sys, torch, torch_vprof

def step():
    torch.ones(3, requires_grad=True).exp().sum().backward()

def faulty_step():
    result = torch.ones(3, requires_grad=True).exp()
    result.data.add_(1)
    result.sum().backward()
"""


def program(folder, body):
    return [sys.executable, str(script(folder, PRELUDE + textwrap.dedent(body)))]


def run_warm(folder, body, *args):
    return warm.python(folder, script(folder, PRELUDE + textwrap.dedent(body)), *args)


def report_of(path):
    return torch_vprof.analyze(path).to_dict()


def assert_one_warning(result, cause, findings=1):
    assert (result.returncode, result.stdout) == (0, "trained\n"), result.stderr
    *logged, warning = result.stderr.splitlines()
    assert [line.startswith("torch_vprof: silent: ") for line in logged] == [True] * findings
    assert warning.startswith("torch_vprof: recording stopped") and cause in warning


def test_a_kill_at_any_moment_leaves_every_finding_made_before_it(tmp_path):
    # One import of torch serves all the victims.
    command = program(
        tmp_path,
        """
        for victim in sys.stdin:
            if pid := os.fork():
                os.waitpid(pid, 0)
                print("gone", flush=True)
                continue
            with torch_vprof.record(f"{victim.strip()}.bin", max_bytes=1 << 20):
                for count in range(1, 10**9):
                    faulty_step()
                    os.pwrite(progress := os.open("made", os.O_WRONLY | os.O_CREAT), b"%12d" % count, 0)
                    os.close(progress)
                    if count == 1:
                        print(os.getpid(), flush=True)
                    for _ in range(count % 7 * 100):
                        torch.ones(1).add_(1)
        """,
    )
    delays = random.Random(0)
    with subprocess.Popen(command, cwd=tmp_path, stdin=-1, stdout=-1, text=True) as parent:
        for victim in range(12):
            print(victim, file=parent.stdin, flush=True)
            pid = int(parent.stdout.readline())
            try:
                time.sleep(delays.uniform(0, 0.15))
                live = report_of(tmp_path / f"{victim}.bin")
            finally:
                os.kill(pid, (signal.SIGKILL, signal.SIGTERM)[victim % 2])
            assert parent.stdout.readline() == "gone\n"
            dead = report_of(tmp_path / f"{victim}.bin")
            assert (live["ranks"][0]["status"], dead["ranks"][0]["status"]) == ("running", "interrupted")
            assert dead["findings"][0]["count"] >= int((tmp_path / "made").read_text())
        parent.stdin.close()


def test_steps_that_only_repeat_a_blind_spot_are_written_together(tmp_path):
    body = """
        import time

        weight = torch.ones(3, requires_grad=True)
        losses = [weight.exp().sum() for _ in range(2000)]
        with torch_vprof.record():
            began = time.monotonic()
            for loss in losses:
                loss.backward()
            print(time.monotonic() - began, flush=True)
            time.sleep(1)
            os.kill(os.getpid(), 9)
    """
    seconds = float(run_warm(tmp_path, body).stdout)
    (spot,) = report_of(tmp_path / "trace.bin")["blind_spots"]
    assert (spot["reason"], spot["count"]) == ("saved_before_recording", 2000)
    # The first 100 steps are written alone. Then the step and the writer each begin one write in 25 ms.
    with open_container(str(tmp_path / "trace.bin")) as trace:
        assert trace.status.generation <= 110 + 2 * seconds / 0.025


def test_a_finding_is_on_disk_before_its_backward_pass_ends(tmp_path):
    body = """
        with torch_vprof.record():
            x = torch.ones(3, requires_grad=True)
            x.register_hook(lambda _: os.kill(os.getpid(), 9))
            result = x.exp()
            result.data.add_(1)
            result.sum().backward()
    """
    assert run_warm(tmp_path, body).returncode == -9
    assert [finding["kind"] for finding in report_of(tmp_path / "trace.bin")["findings"]] == ["silent"]


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        ("os.remove('trace.bin')", "deleted"),
        ("os.truncate('trace.bin', 0)", "truncated"),
        ("os.closerange(3, 256); mine = [open('mine', 'w') for _ in range(20)]", "closed"),
        (
            "import resource, signal; signal.signal(signal.SIGXFSZ, signal.SIG_DFL); "
            "resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))",
            "too large",
        ),
    ],
)
def test_training_goes_on_with_one_warning(harm, cause, tmp_path):
    body = f"""
        import warnings; warnings.simplefilter("error")
        for index in range(1500):
            with torch_vprof.record():
                faulty_step()
            if index == 3:
                {harm}
        print("trained", flush=True)
        warnings.simplefilter("ignore")
    """
    assert_one_warning(run_warm(tmp_path, body), cause)
    if cause == "closed":
        assert (tmp_path / "mine").read_bytes() == b""
    if cause == "too large":
        report = report_of(tmp_path / "trace.bin")
        assert report["ranks"][0]["status"] == "stopped" and cause in report["ranks"][0]["reason"]
        assert len(report["findings"]) == 1


def test_a_full_disk_keeps_the_findings_so_far(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    private = ["unshare", "--mount", "--map-root-user", "sh", "-c"]
    mount = "mount -t tmpfs -o size=128k tmpfs disk"
    if run([*private, mount], tmp_path).returncode != 0:
        pytest.skip("mounting a small file system needs namespaces")
    body = """
        with torch_vprof.record("disk/trace.bin"):
            for _ in range(1500):
                faulty_step()
        print("trained")
    """
    shell = f'{mount} && "$@" && cp disk/trace.bin .'
    assert_one_warning(run([*private, shell, "sh", *program(tmp_path, body)], tmp_path), "No space left")
    report = report_of(tmp_path / "trace.bin")
    assert (report["ranks"][0]["status"], len(report["findings"])) == ("stopped", 1)


def test_a_path_that_cannot_be_written_stops_only_the_recorder(tmp_path):
    (tmp_path / "file").touch()
    body = """
        for _ in range(3):
            with torch_vprof.record("file/traces") as recording:
                faulty_step()
        try:
            recording.report()
        except torch_vprof.TraceError as error:
            assert "nothing was recorded" in str(error)
            print("trained")
    """
    assert_one_warning(run(program(tmp_path, body), tmp_path), "file/traces", findings=0)


@pytest.mark.parametrize("closed", ["before Python starts", "by the program"])
def test_with_stdio_closed_the_trace_and_the_programs_files_stay_apart(closed, tmp_path):
    (tmp_path / "file").touch()
    body = """
        import contextlib
        os.closerange(0, 3)
        with torch_vprof.record():
            faulty_step()
            for fd in range(3):
                with contextlib.suppress(OSError):
                    os.write(fd, b"a log line" * 100)
            mine = [open(f"mine{index}", "w") for index in range(3)]
            faulty_step()
        with torch_vprof.record("file/cannot-be-written"):
            step()
        os._exit(0 if [file.fileno() for file in mine] == [0, 1, 2] else 9)
    """
    shell = ["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh"] if closed == "before Python starts" else []
    assert run([*shell, *program(tmp_path, body)], tmp_path).returncode == 0
    assert [file.read_text() for file in tmp_path.glob("mine*")] == ["", "", ""]
    assert [finding["count"] for finding in report_of(tmp_path / "trace.bin")["findings"]] == [2]


def test_a_recording_that_has_ended_says_nothing_when_its_file_is_gone(tmp_path):
    body = """
        import tempfile
        for _ in range(40):  # more than a process keeps open
            with tempfile.TemporaryDirectory(dir=".") as folder, torch_vprof.record(folder):
                step()
        for path in ("emptied.bin", "before/trace.bin"):
            with torch_vprof.record(path):
                step()
        os.truncate("emptied.bin", 0)
        os.rename("before", "after")
        torch_vprof.record("running.bin").start()
        step()
        os.remove("running.bin")
        print("trained")
    """
    assert_one_warning(run(program(tmp_path, body), tmp_path), "running.bin", findings=0)
    assert read_trace(tmp_path / "after" / "trace.bin").status == "complete"


def test_a_rerun_replaces_only_a_clean_trace(tmp_path):
    body = """
        with torch_vprof.record():
            (faulty_step if sys.argv[1] == "faulty" else step)()
        if sys.argv[1] == "killed":
            os.kill(os.getpid(), 9)
    """
    (tmp_path / "trace.bin").write_text("someone's data")
    counts = []
    for kind in ("clean", "faulty", "killed", "clean"):
        run_warm(tmp_path, body, kind)
        counts.append(len(list(tmp_path.glob("*.bin"))))
    assert counts == [2, 2, 3, 4]
    assert b"someone's data" in {file.read_bytes() for file in tmp_path.glob("*.bin")}
    report = report_of(tmp_path / "trace.bin")
    assert (report["findings"], [other["findings"] for other in report["other_runs"]]) == ([], [0, 1])


def test_a_live_trace_is_left_alone(tmp_path):
    body = """
        import subprocess
        with torch_vprof.record():
            step()
            if len(sys.argv) == 1:
                subprocess.run([sys.executable, __file__, "second"], check=True)
                step()
    """
    assert run_warm(tmp_path, body).stderr == ""
    traces = [read_trace(file) for file in sorted(tmp_path.glob("*.bin"))]
    assert [(trace.steps, trace.status) for trace in traces] == [(2, "complete"), (1, "complete")]


def test_forks_and_data_loader_workers_leave_no_trace(tmp_path):
    body = """
        class Data(torch.utils.data.Dataset):
            def __len__(self):
                return 4

            def __getitem__(self, index):
                with torch_vprof.record():
                    faulty_step()
                return index

        if __name__ == "__main__":
            for method in ("fork", "spawn"):
                loader = torch.utils.data.DataLoader(Data(), num_workers=1, multiprocessing_context=method)
                assert len(list(loader)) == 4
            held = torch.ones(3, requires_grad=True).exp()
            if os.fork() == 0:
                held.data.add_(1)
                held.sum().backward()
                faulty_step()
                sys.exit()
            assert os.wait()[1] == 0
            held.sum().backward()
    """
    result = run(
        [sys.executable, "-m", "torch_vprof", "run", "-o", "traces", *program(tmp_path, body)], tmp_path
    )
    assert result.returncode == 0, result.stderr
    assert [file.parent.name for file in tmp_path.rglob("*.bin")] == ["traces"]
    report = report_of(tmp_path / "traces")
    assert (report["findings"], report["ranks"][0]["steps"], report["ranks"][0]["status"]) == (
        [],
        1,
        "complete",
    )


def test_exit_is_clean_while_daemon_threads_meet_new_code(tmp_path):
    # The threads end once exit begins, since torch itself aborts in a thread that finalization interrupts.
    # join() is too early for that: torch 2.12 takes the GIL in a thread-local destructor, which runs later.
    body = """
        import atexit, threading, time
        exiting = threading.Event()

        @atexit.register
        def end_threads():
            exiting.set()
            while any(os.path.exists(f"/proc/self/task/{thread.native_id}") for thread in threads):
                time.sleep(0.001)

        def train():
            while not exiting.is_set():
                exec("step()")

        threads = [threading.Thread(target=train, daemon=True) for _ in range(3)]
        torch_vprof.record().start()
        for thread in threads:
            thread.start()
        held = torch.ones(3, requires_grad=True).exp()
        time.sleep(0.3)
    """
    result = run(program(tmp_path, body), tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    assert report_of(tmp_path / "trace.bin")["ranks"][0]["status"] == "complete"
