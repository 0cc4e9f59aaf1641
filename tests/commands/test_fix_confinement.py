"""`vprof fix` changes no file and leaves no process, whoever runs it and however it ends."""

import os
import shlex
import signal
import subprocess
import time
import uuid
from contextlib import suppress
from pathlib import Path

import pytest

from support.fixing import can_confine, with_parts
from support.processes import VPROF, run, script, vprof

pytestmark = pytest.mark.skipif(not can_confine(), reason="this system allows no namespaces")

# Takes all privileges away, and locks the mounts that are there, as they are for an ordinary user.
ORDINARY = ["unshare", "--map-user=1234", "--map-group=1234"]
USERS = pytest.mark.parametrize("user", [[], ORDINARY], ids=["as we are", "ordinary"])


def contents(folder):
    return {
        path: (path.lstat().st_mode, path.lstat().st_mtime_ns, path.is_file() and path.read_bytes())
        for path in folder.rglob("*")
        if path.name != "tmp"  # whose time moves, since `vprof fix` has a folder of its own there
    }


def processes_with(mark):
    found = []
    for file in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            found += [file] * (mark.encode() in file.read_bytes())
    return found


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def in_own_mounts(setup, command):
    return ["unshare", "-Urm", "sh", "-ec", f"{setup}; {shlex.join(command)}"]


def shell(code):
    """It makes no backward pass, so the error quotes its output."""
    return [*VPROF, "fix", "sh", "-ec", f"{code}; echo all done"]


@pytest.fixture
def work(tmp_path):
    for name in ("work, a:b/runs/1", "work, a:b/data", "store", "tmp"):
        (tmp_path / name).mkdir(parents=True)
    for name in ("work, a:b/best.pt", "work, a:b/log", "work, a:b/runs/1/old.pt", "store/last.pt"):
        (tmp_path / name).write_text("a week\n")
    (tmp_path / "work, a:b" / "link").symlink_to(tmp_path / "store")
    return tmp_path / "work, a:b"


@USERS
def test_no_kind_of_write_reaches_a_file(work, user):
    outside = [Path(folder, f"vprof-{uuid.uuid4().hex}") for folder in ("/dev/shm", "/tmp", "/var/tmp")]
    code = (
        "echo new > best.pt; grep -q new best.pt; echo more >> log; chmod 0 log; ln best.pt hard; "
        "rm -r runs; mkdir runs; mv ../store/last.pt ../store/older.pt; echo new > link/last.pt; "
        f"touch {shlex.join(map(str, outside))}; mktemp; echo > /dev/null; head -c1 /dev/urandom > /dev/null"
    )
    before = contents(work.parent)
    result = run([*user, *shell(code)], work, {"TMPDIR": str(work.parent / "tmp")})
    assert result.returncode == 2 and "all done" in result.stderr, result.stderr
    assert contents(work.parent) == before and not any(map(os.path.exists, outside))


@USERS
def test_no_shared_memory_segment_is_left(work, user):
    size = str(4096 + uuid.uuid4().int % 10**6)
    result = run([*user, *shell(f"ipcmk --shmem {size}")], work)
    assert "all done" in result.stderr and size not in Path("/proc/sysvipc/shm").read_text().split()


@USERS
def test_a_mount_below_the_working_folder_is_seen_and_kept(work, user):
    setup = "mount -t tmpfs none data; echo set > data/file; touch bound; mount --bind ../store/last.pt bound"
    code = "grep -q set data/file; rm data/file; echo new > best.pt; echo x > new; echo x > bound || :"
    command = in_own_mounts(setup, [*user, *shell(code)])
    command[-1] += " || cat data/file best.pt bound"
    result = run(command, work)
    assert "all done" in result.stderr and result.stdout == "set\na week\na week\n", result.stderr
    assert not (work / "new").exists()


@pytest.mark.parametrize(
    ("setup", "user", "options"),
    [
        (":", [], []),
        (":", ORDINARY, []),
        ("mount -t tmpfs none /proc/driver", ORDINARY, []),
        (":", [], ["--allow-writes"]),
    ],
    ids=["root", "ordinary", "in a container that hides a part of /proc", "unconfined"],
)
def test_a_daemon_is_ended(work, setup, user, options):
    mark = f"300.{uuid.uuid4().int % 10**12}"
    code = f"setsid sh -c 'trap \"\" TERM; sleep {mark} &'; echo all done"
    result = run(in_own_mounts(setup, [*user, *VPROF, "fix", *options, "sh", "-ec", code]), work)
    assert "all done" in result.stderr and not processes_with(mark), result.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_nothing_is_left_when_vprof_is_ended(work, number):
    mark, scratch = f"300.{uuid.uuid4().int % 10**12}", work.parent / "tmp"
    command = [*VPROF, "fix", "sh", "-c", "rm best.pt; setsid sleep $MARK & sleep $MARK"]
    environment = {**os.environ, "TMPDIR": str(scratch), "MARK": mark}

    def as_in_a_terminal():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with subprocess.Popen(command, cwd=work, env=environment, preexec_fn=as_in_a_terminal) as job:
        try:
            wait_until(lambda: len(processes_with(mark)) == 2)
        finally:
            job.send_signal(number)
    wait_until(lambda: not processes_with(mark) and not os.listdir(scratch))
    assert (work / "best.pt").exists()


def test_without_namespaces_it_refuses_and_names_the_flag(work):
    # These limits belong to the namespace that the test has made.
    setup = "echo 0 > /proc/sys/user/max_user_namespaces; echo 0 > /proc/sys/user/max_mnt_namespaces"
    refused = run(in_own_mounts(setup, [*VPROF, "fix", "rm", "best.pt"]), work)
    assert refused.returncode == 2 and "--allow-writes" in refused.stderr and (work / "best.pt").exists()
    allowed = run(in_own_mounts(setup, [*VPROF, "fix", "--allow-writes", "rm", "best.pt"]), work)
    assert "each run changes the real files" in allowed.stderr and not (work / "best.pt").exists()


def test_the_recorders_cache_is_real_and_the_users_files_beside_it_are_not(work):
    code = "touch $VPROF_CACHE_DIR/built ../store/other; rm ../store/last.pt"
    result = run(shell(code), work, {"VPROF_CACHE_DIR": str(work.parent / "store")})
    assert "all done" in result.stderr and sorted(os.listdir(work.parent / "store")) == ["built", "last.pt"]


def test_trackers_are_off_and_the_rest_is_said_first(work):
    code = "echo $WANDB_MODE $MLFLOW_TRACKING_URI"
    result = run(shell(code), work, {"WANDB_MODE": "online", "MLFLOW_TRACKING_URI": "databricks"})
    assert "disabled file:///" in result.stderr
    assert result.stderr.index("not contained: what it does over the network") < result.stderr.index("run 1")


def test_a_job_with_workers_that_resumes_from_its_checkpoint(work):
    source = """
        import os, torch
        weight = torch.load("last.pt") if os.path.exists("last.pt") else torch.ones(3, requires_grad=True)
        for batch in torch.utils.data.DataLoader(torch.randn(4, 3), num_workers=1):
            y = (weight * batch).exp()
            y += 1
            y.sum().backward()
            torch.save((weight + 1).detach().requires_grad_(), "last.pt")
    """
    script(work, source)
    result = with_parts(run([*ORDINARY, *VPROF, "fix", "--apply", "train.py"], work))
    assert result.returncode == 0 and "Verified on 4 steps" in result.text, result.stderr
    assert "y = y + 1" in (work / "train.py").read_text() and not (work / "last.pt").exists()


def test_with_real_writes_a_stopped_run_cleans_up_after_itself(work):
    source = """
        import os, torch
        open("lock", "x").close()
        try:
            while True:
                torch.ones(3, requires_grad=True).exp().sum().backward()
        finally:
            os.rename("lock", "unlocked")
    """
    result = vprof(work, "fix", "--allow-writes", "--steps", "2", script(work, source))
    assert result.returncode == 0 and (work / "unlocked").exists(), result.stderr
