"""A rank that fails before its first save leaves a trace, and whatever launched it leaves none."""

import sys

import pytest

import torch_vprof
from support import warm
from support.processes import analyze_json, script, torchrun, vprof

RANK = """
import os, sys, time, torch

def main(rank):
    if rank == 1:
        torch.nn.Linear(8, 1).load_state_dict(torch.nn.Linear(16, 1).state_dict())
    time.sleep(120)
"""


def failures(tmp_path):
    report = analyze_json(tmp_path, "traces")
    assert not report["other_runs"]
    return [(rank["rank"], rank["error"], rank["message"]) for rank in report["ranks"]]


FAILED = [(1, "RuntimeError", "Error(s) in loading state_dict")]


def test_under_torchrun(tmp_path):
    script(tmp_path, RANK + "main(int(os.environ['RANK']))")
    # As under srun, the launcher has a rank too.
    slurm = {"SLURM_PROCID": "0", "SLURM_STEP_ID": "0", "SLURM_NTASKS": "1"}
    result = vprof(tmp_path, "run", "-o", "traces", *torchrun(2), "train.py", env=slurm)
    assert result.returncode and failures(tmp_path) == FAILED
    assert "rank 1 failed first" in result.stderr and "train.py:5 in main" in " ".join(result.stderr.split())


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_under_torch_multiprocessing(method, tmp_path):
    start = f"torch.multiprocessing.start_processes(main, nprocs=2, start_method='{method}')"
    script(tmp_path, f"{RANK}if __name__ == '__main__':\n    {start}")
    assert warm.vprof_run(tmp_path, "train.py", output="traces").returncode
    assert failures(tmp_path) == FAILED


def test_a_rank_that_has_joined_its_group_and_is_killed(tmp_path):
    program = """
        import os, torch
        torch.distributed.init_process_group("gloo")
        torch.nn.Linear(8, 1)
        os.kill(os.getpid(), 9)
    """
    assert vprof(tmp_path, "run", "-o", "traces", *torchrun(1), script(tmp_path, program)).returncode
    assert [rank["status"] for rank in analyze_json(tmp_path, "traces")["ranks"]] == ["interrupted"]


@pytest.mark.skipif(sys.version_info > (3, 12, 3), reason="the error is gone before the finalizers run")
@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_under_plain_multiprocessing(method, tmp_path):
    program = f"""{RANK}
def join():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    main(1)

if __name__ == "__main__":
    torch.multiprocessing.get_context("{method}").Process(target=join).start()
"""
    vprof(tmp_path, "run", "-o", "traces", script(tmp_path, program))
    assert failures(tmp_path) == [(0, *FAILED[0][1:])]


@pytest.mark.parametrize("inherits_its_rank", [False, True])
def test_under_a_launcher_of_the_users_own(inherits_its_rank, tmp_path):
    script(tmp_path, RANK + "main(1)")
    launcher = f"""
        import os, subprocess, torch
        os.environ.update({{"RANK": "1"}} if {inherits_its_rank} else {{}})
        if subprocess.call([{sys.executable!r}, "train.py"], env={{**os.environ, "RANK": "1"}}):
            raise RuntimeError("a worker failed")
    """
    assert warm.vprof_run(tmp_path, script(tmp_path, launcher, "launch.py"), output="traces").returncode
    assert failures(tmp_path) == FAILED


def test_a_helper_that_fails_is_not_taken_for_its_rank(tmp_path):
    program = f"""
        import subprocess, torch
        assert subprocess.call([{sys.executable!r}, "-c", "import torch, no_such_library"])
        torch.ones(2, requires_grad=True).exp().sum().backward()
    """
    assert not warm.vprof_run(tmp_path, script(tmp_path, program), output="traces").returncode
    assert failures(tmp_path) == [(0, None, None)]


@pytest.mark.parametrize(
    ("ending", "files"), [("open('missing')", 1), ("raise KeyboardInterrupt", 0), ("", 0)]
)
def test_alone(ending, files, tmp_path):
    script(tmp_path, f"import torch\n{ending}")
    warm.vprof_run(tmp_path, "train.py")
    assert len(list(tmp_path.glob("*.bin"))) == files


def test_an_error_that_left_record_is_kept_by_a_fork_that_exits_abruptly(tmp_path):
    program = """
        import os, torch, torch_vprof
        if not os.fork():
            try:
                with torch_vprof.record("traces"):
                    torch.ones(2, requires_grad=True).exp().sum().backward()
                    raise ValueError("a secret")
            finally:
                os._exit(1)
        os.wait()
    """
    warm.python(tmp_path, path := script(tmp_path, program))
    report = torch_vprof.analyze(tmp_path / "traces")
    (rank,) = report.to_dict()["ranks"]
    assert (rank["error"], rank["escaped"]) == (None, f"ValueError at {path}:6 in <module>")
    assert "in <module> left `record()`" in " ".join(str(report).split())
