"""`vprof run` and `vprof demo`."""

import os
import subprocess
import sys

import pytest

from support.processes import VPROF, analyze_json, run, script, vprof
from torch_vprof.sizes import parse_size

FAULTY = "import torch\ny = torch.ones(3, requires_grad=True).exp()\ny.data.add_(1)\ny.sum().backward()\n"


def test_a_script_gets_its_arguments_and_the_findings_go_to_standard_error(tmp_path):
    script(tmp_path, FAULTY + "import sys; print(sys.argv[1:]); sys.exit(7)")
    result = vprof(tmp_path, "run", "train.py", "-o", "--help", "a b")
    assert (result.returncode, result.stdout) == (7, "['-o', '--help', 'a b']\n")
    assert "silent" in result.stderr and "y.data.add_(1)" in result.stderr
    assert len(analyze_json(tmp_path, "trace.bin")["findings"]) == 1


def test_a_rerun_prints_only_its_own_findings(tmp_path):
    vprof(tmp_path, "run", "-o", "traces", "python", "-c", FAULTY, env={"PATH": "/nowhere"})
    assert len(analyze_json(tmp_path, "traces")["findings"]) == 1
    result = vprof(tmp_path, "run", "-o", "traces", "python", "-c", "import torch", env={"PATH": "/nowhere"})
    assert "nothing was recorded" in result.stderr and "silent" not in result.stderr


def test_the_programs_own_sitecustomize_and_path_are_kept(tmp_path):
    (tmp_path / "site").mkdir()
    script(tmp_path / "site", "MINE = 1", "sitecustomize.py")
    code = "import sys, sitecustomize; print(sitecustomize.MINE, 'torch' in sys.modules, sys.path)"
    env = {"PYTHONPATH": str(tmp_path / "site")}
    plain = subprocess.run([sys.executable, "-c", code], env=os.environ | env, capture_output=True, text=True)
    assert plain.stdout.startswith("1 False")
    assert vprof(tmp_path, "run", sys.executable, "-c", code, env=env).stdout == plain.stdout


def test_a_program_that_records_by_itself_keeps_its_own_trace(tmp_path):
    source = f"""
        import importlib.util, torch_vprof
        assert importlib.util.find_spec("torch").origin
        with torch_vprof.record("own.bin") as recording:
            exec({FAULTY!r})
        print(len(recording.report().findings))
    """
    result = vprof(tmp_path, "run", "-o", "traces", script(tmp_path, source))
    assert result.stdout == "1\n", result.stderr
    assert len(analyze_json(tmp_path, "traces")["findings"]) == 1


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["no-such-program"], 127, "no-such-program"),
        (["/"], 126, "Permission denied"),
        (["--max-bytes", "lots", "true"], 2, "64M"),
        (["--max-bytes", "1K", "true"], 2, "64 KiB"),
    ],
)
def test_bad_input_is_explained(arguments, status, words, tmp_path):
    result = vprof(tmp_path, "run", *arguments)
    assert result.returncode == status and words in result.stderr


def test_with_stdio_closed_the_command_is_recorded_and_keeps_its_status(tmp_path):
    closing = ["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh"]
    source = FAULTY + "import sys; sys.exit(7 if sys.stdin is sys.stdout is sys.stderr is None else 8)"
    assert run([*closing, *VPROF, "run", script(tmp_path, source)], tmp_path).returncode == 7
    assert len(analyze_json(tmp_path, "trace.bin")["findings"]) == 1


def test_sizes_are_read_as_people_write_them():
    written = ["65536", "64k", "64 KiB", " 1.5G ", "64MB", "65_536B"]
    assert list(map(parse_size, written)) == [1 << 16, 1 << 16, 1 << 16, 3 << 29, 64_000_000, 1 << 16]


def test_the_demo_names_its_planted_write(tmp_path):
    result = vprof(tmp_path, "demo")
    assert result.returncode == 0, result.stderr
    assert "rank 1, step 5" in result.stdout and "hidden /= 100" in result.stdout
    assert list(tmp_path.iterdir()) == []
