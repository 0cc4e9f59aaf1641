"""`ignore` and `tolerance` as options and under [tool.vprof], and `vprof run --strict`."""

import json
import re
import runpy
import shlex
import sys

import pytest
import torch
from click.testing import CliRunner

import torch_vprof
from support import warm
from support.processes import script, vprof
from torch_vprof import config
from torch_vprof.cli import main

PROGRAM = """
import torch

def slight():
    result = torch.zeros(4, dtype=torch.float64, requires_grad=True).exp()
    result.data.add_(1e-8)
    result.sum().backward()

def stale():
    result = torch.zeros(4, requires_grad=True).exp()
    result.data.add_(1)
    result.sum().backward()

def wrong():
    result = torch.zeros(4, requires_grad=True).exp()
    result.data.mul_(2)
    result.sum().backward()
"""
TABLE = '[tool.vprof]\nignore = ["stale"]\ntolerance = 1e-6\n'


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The working folder lies below the table, in a package whose own pyproject.toml has none."""
    (tmp_path / "pyproject.toml").write_text(TABLE)
    folder = tmp_path / "package"
    folder.mkdir()
    (folder / "pyproject.toml").write_text('[project]\ndependencies = ["torch-vprof"]\n')
    script(folder, f"{PROGRAM}\nslight(); stale(); wrong()")
    monkeypatch.chdir(folder)
    return folder


def functions(report):
    return [finding["write"]["stack"][-1]["function"] for finding in report["findings"]]


def test_record_and_analyze_add_their_options_to_the_projects(project, caplog):
    def from_command(*options):
        return json.loads(
            CliRunner().invoke(main, ["analyze", "trace.bin", "--format=json", *options]).stdout
        )

    with torch_vprof.record() as recording:
        runpy.run_path("train.py")
    report = recording.report().to_dict()
    assert (functions(report), report["suppressed"], len(caplog.records)) == (["wrong"], 2, 1)
    assert functions(torch_vprof.analyze("trace.bin").to_dict()) == functions(from_command()) == ["wrong"]
    assert functions(torch_vprof.analyze("trace.bin", ignore="wrong", tolerance=0).to_dict()) == ["slight"]
    assert functions(from_command("--ignore", "wrong", "--tolerance", "0")) == ["slight"]
    assert functions(from_command("--tolerance", "1")) == []  # the doubling is of relative size 1 exactly


@pytest.mark.parametrize("size", ['"1M"', "1_048_576"])
def test_the_table_sets_how_to_record_unless_an_option_does(size, project):
    (project / "pyproject.toml").write_text(f"[tool.vprof]\nstrict = true\naudit = false\nmax-bytes = {size}")
    wrong = runpy.run_path(script(project, PROGRAM))["wrong"]
    with pytest.raises(torch_vprof.FindingError), torch_vprof.record("table.bin") as recording:
        wrong()
    assert list(recording.report().ranks.audited_steps) == [0]
    with torch_vprof.record("options.bin", strict=False, audit=True) as recording:
        wrong()
    assert list(recording.report().ranks.audited_steps) == [1]

    def of_run(*flags):
        run = json.loads(vprof(project, "run", *flags, "printenv", "VPROF_RUN").stdout)
        return run["strict"], run["audit"], run["max_bytes"]

    assert of_run() == (True, False, 1 << 20)
    assert of_run("--no-strict", "--audit", "--max-bytes=2M") == (False, True, 2 << 20)


def test_the_tolerance_never_hides_an_error_or_a_change_of_unknown_size(tmp_path):
    with torch_vprof.record(tmp_path / "trace.bin", tolerance=1e30) as recording:
        result = torch.zeros(4, requires_grad=True).exp()
        result.data.fill_(torch.nan)
        result.sum().backward()
        with pytest.raises(RuntimeError, match="inplace"):
            torch.zeros(4, requires_grad=True).exp().add_(1e-6).sum().backward()
    assert list(recording.report().findings.kind) == ["conflict", "silent"]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + TABLE.replace("\n", "\r\n"),
        "tool.vprof = { ignore = 'stale', tolerance = 0.000001 }  # für alle",
    ],
    ids=["windows", "inline"],
)
def test_the_table_reads_the_same_however_it_is_saved(text, tmp_path):
    (tmp_path / "pyproject.toml").write_bytes(text.encode())
    assert config.of_project(tmp_path) == config.Project(("stale",), 1e-6)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (
            b"[tool.vprof]\ntolerence = 1",
            "unknown key 'tolerence'; it takes ignore, tolerance, strict, audit and",
        ),
        (b"[tool.vprof]\nmax_bytes = 1", "and max-bytes"),
        (b"[tool.vprof]\nstrict = 'false'", "strict must be true or false, without quotes, not 'false'"),
        (b"[tool.vprof]\naudit = 0", "audit must be true or false"),
        (b"[tool.vprof]\nmax-bytes = 64", 'max-bytes must be a size from "64K" to "64G", not 64'),
        (b"[tool.vprof]\nmax-bytes = '1,5G'", "not '1,5G'"),
        (b"[tool.vprof]\ntolerance = '1e-6'", "tolerance must be a number, such as 1e-6, not '1e-6'"),
        (b"[tool.vprof]\ntolerance = true", "not True"),
        (b"[tool.vprof]\ntolerance = -1", "0 or more"),
        (b"[tool.vprof]\ntolerance = nan", "not nan"),
        (b"[tool.vprof]\nignore = ['a', 212]", "ignore must list patterns"),
        (b"[tool.torch-vprof]\nignore = []", "[tool.torch-vprof] is not read; head it [tool.vprof]"),
        (b"[[tool.vprof]]", "one table"),
        (b"[tool.vprof]\nignore = stale", "line 2"),
        (TABLE.encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_table_is_named_and_stops_commands_but_not_training(data, words, project, capfd):
    (project / "pyproject.toml").write_bytes(data)
    for command in (["analyze", "trace.bin"], ["run", "true"], ["fix", "true"]):
        result = CliRunner().invoke(main, command)
        assert result.exit_code == 2 and words in result.output and str(project) in result.output
    with pytest.raises(ValueError, match=r"pyproject\.toml"):
        torch_vprof.analyze("trace.bin")
    torch_vprof.record()
    torch_vprof.record()
    assert capfd.readouterr().err.count(words) == 1


def test_a_broken_file_that_never_names_us_is_passed_over(project):
    (project / "pyproject.toml").write_text("[project")
    assert config.of_project() == config.Project(("stale",), 1e-6)


def test_bad_options_are_refused():
    with pytest.raises(ValueError, match="tolerance must be finite"):
        torch_vprof.record(tolerance=float("inf"))
    with pytest.raises(TypeError, match="ignore must list patterns"):
        torch_vprof.record(ignore=[None])
    assert CliRunner().invoke(main, ["run", "--tolerance=-1", "true"]).exit_code == 2


def test_a_strict_run_raises_and_fails_even_where_a_shell_drops_the_status(project):
    result = vprof(project, "run", "--strict", "sh", "-c", f"{shlex.quote(sys.executable)} train.py; true")
    assert result.returncode == 1 and "torch_vprof.FindingError" in result.stderr
    assert "2 findings suppressed" in result.stderr and "data.add_" not in result.stderr
    told = " ".join(result.stderr.split())
    assert told.count("result.data.mul_(2)") == 1 and "torch_vprof: silent" not in told
    assert "which a strict recording raises" in told and "does not explain" not in told


def test_a_strict_run_passes_only_if_it_has_recorded(project):
    result = vprof(project, "run", "--strict", "--ignore", "wrong", "train.py")
    assert result.returncode == 0 and "torch_vprof:" not in result.stderr, result.stderr
    result = vprof(project, "run", "--strict", "true")
    assert result.returncode == 2 and "nothing was recorded" in result.stderr
    assert vprof(project, "run", "--strict", "sh", "-c", "exit 7").returncode == 7


def test_a_strict_run_fails_when_accepted_findings_have_filled_its_trace(project):
    source = """
        import torch
        def stale(model):
            for parameter in model.parameters():
                parameter.data.mul_(1.1)
        model = torch.nn.Sequential(*(torch.nn.PReLU(init=1.0) for _ in range(150)))
        loss = model(-torch.ones(2)).sum()
        stale(model)
        loss.backward()
    """
    result = vprof(project, "run", "--strict", "--max-bytes", "64K", script(project, source, "many.py"))
    assert result.returncode == 2 and "did not fit" in " ".join(result.stderr.split()), result.stderr


def test_fix_leaves_accepted_findings_alone(project):
    result = vprof(project, "fix", "--allow-writes", "--ignore", "wrong", "-o", "-", "train.py")
    assert (result.returncode, result.stdout) == (0, ""), result.stderr


def test_pytest_takes_the_table_from_outside_the_project_and_adds_its_flags(project, tmp_path_factory):
    tests = "".join(f"test_{name} = lambda: {name}()\n" for name in ("slight", "stale", "wrong"))
    script(project, PROGRAM + tests, "test_it.py")
    source = f"""
        import pytest
        for options in [], ["--vprof-ignore=wrong", "--vprof-tolerance=0"], ["--vprof-tolerance=-1"]:
            pytest.main(["--vprof", "-q", "--tb=no", "-p", "no:cacheprovider", *options, {str(project)!r}])
    """
    outside = tmp_path_factory.mktemp("outside")
    result = warm.python(outside, script(outside, source))
    assert re.findall(r"^FAILED \S*::test_(\w+)", result.stdout, re.MULTILINE) == ["wrong", "slight"]
    assert "--vprof: tolerance must be" in result.stderr
