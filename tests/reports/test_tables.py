"""The tables of a `Report`, and the formats that hold them."""

import csv
import io
import os
import pty
import shutil
import subprocess
import sys

import pandas as pd
import pytest
import torch

import torch_vprof
from support import farm_programs, processes
from support.farm_programs import line
from support.jobs import cli, cli_json, traces

COLUMNS = (
    "kind cause write_file write_line write_op saved_file saved_line tensor module count first_step last_step"
    " effect"
)
OFFENDERS = ["rank", *COLUMNS.split()]


def test_offenders_name_both_lines_on_each_rank():
    report = torch_vprof.analyze(traces("shared"))
    assert list(report.offenders.columns) == OFFENDERS
    assert list(report.offenders["rank"]) == [0, 1, 3, 4]
    row = report.offenders.iloc[0]
    assert (row.kind, row.write_op, row.write_file) == ("silent", "aten::mul_", farm_programs.__file__)
    assert (row.saved_line, row.write_line) == (line("silent saved"), line("silent write"))
    assert (row["count"], row.first_step, row.last_step) == (3, 0, 2)
    assert list(report.findings.columns) == ["ranks", *OFFENDERS[1:]]
    assert report.findings[["ranks", "count"]].values.tolist() == [[[0, 1, 3, 4], 12]]


def test_a_row_names_the_layer_of_its_first_step(recording):
    """The layer that is hit later comes first by name, and suffers the larger change."""
    net = torch.nn.Sequential(*[torch.nn.Linear(4, 4) for _ in range(4)])
    with recording:
        for step in range(10):
            loss = net(torch.ones(2, 4)).sum()
            for layer, since, factor in ((3, 2, 0.9), (1, 7, 0.1)):
                if step >= since:
                    net[layer].weight.data.mul_(factor)
            loss.backward()
    for table in (recording.report().offenders, recording.report().findings):
        assert table[["tensor", "module", "first_step"]].values.tolist() == [["3.weight", "3", 2]]


def test_a_clean_run_has_empty_tables_with_the_same_columns():
    report = torch_vprof.analyze(traces("healthy.bin"))
    assert report.offenders.empty and report.findings.empty
    assert report.offenders.dtypes.equals(torch_vprof.analyze(traces("mixed.bin")).offenders.dtypes)
    assert list(report.ranks.columns[:7]) == [
        "rank",
        "host",
        "status",
        "steps",
        "events",
        "overwritten",
        "findings",
    ]
    assert report.ranks[["status", "steps", "findings"]].values.tolist() == [["complete", 3, 0]]
    result = cli("analyze", traces("healthy.bin"), "--format", "csv")
    assert (result.exit_code, result.stdout) == (0, ",".join(OFFENDERS) + "\n")


def test_python_and_the_command_line_agree():
    report = torch_vprof.analyze(traces("crash"))
    assert report.to_dict() == cli_json("analyze", traces("crash"))
    assert str(report) == cli("analyze", traces("crash")).stdout
    assert "aten::add_" in report._repr_html_()


def test_marks_count_the_steps():
    report = torch_vprof.analyze(traces("marked.bin"))
    assert (report.ranks.steps.item(), report.findings.first_step.item()) == (3, 2)
    events = report.events()
    assert list(events[events.kind == "backward"].step) == [0, 0, 0, 1, 1, 1, 2]


@pytest.mark.parametrize("name", ["shared", "healthy.bin", "awkward.bin"])
def test_parquet_holds_the_offenders(tmp_path, name):
    cli("analyze", traces(name), "--format", "parquet", "-o", tmp_path / "out")
    pd.testing.assert_frame_equal(
        pd.read_parquet(tmp_path / "out"), torch_vprof.analyze(traces(name)).offenders
    )


def test_csv_holds_the_offenders():
    result = cli("analyze", traces("shared"), "--format", "csv")
    assert result.exit_code == 1
    assert result.stdout == torch_vprof.analyze(traces("shared")).offenders.to_csv(index=False)


def test_a_file_name_is_neither_a_formula_nor_an_escape_sequence():
    path = traces("awkward.bin")
    (row,) = csv.DictReader(io.StringIO(cli("analyze", path, "--format", "csv").stdout))
    assert row["write_file"] == "'=cmd|'/c calc'!A1,\"\\x1b[31m\\udce9.py"
    for args in (["analyze"], ["analyze", "--format", "json"], ["stats"], ["stats", "--format", "json"]):
        output = cli(*args, path).stdout
        assert "[31m" in output and "\x1b" not in output
    assert (
        cli_json("analyze", path)["findings"][0]["write"]["stack"][-1]["file"] == farm_programs.AWKWARD_FILE
    )
    assert torch_vprof.analyze(path).events().file.str.startswith("=cmd").any()


def test_suppressed_findings_are_counted():
    path = traces("accepted.bin")
    report = cli_json("analyze", path)
    assert ([finding["kind"] for finding in report["findings"]], report["suppressed"]) == (["conflict"], 1)
    options = ["--ignore", "other.py", "--ignore", f"farm_programs.py:{line('write')}"]
    assert cli("analyze", path, *options).exit_code == 0
    assert cli_json("analyze", path, *options)["suppressed"] == 2
    assert torch_vprof.analyze(path, ignore="farm_*.py").offenders.empty
    assert len(torch_vprof.analyze(path, ignore="other.py").offenders) == 1


def test_output_that_cannot_be_written_is_an_error(tmp_path):
    trace = shutil.copy(traces("mixed.bin"), tmp_path)
    for output in (tmp_path / "absent" / "out", tmp_path, trace):
        result = cli("analyze", trace, "-o", output)
        assert result.exit_code == 2
        assert str(output) in result.stderr
    assert len(torch_vprof.analyze(trace).findings) == 2


def test_a_closed_pipe_keeps_the_exit_status():
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as pipe:
        result = subprocess.run(
            [*processes.VPROF, "analyze", traces("healthy.bin")], stdout=pipe, stderr=subprocess.PIPE
        )
    assert (result.returncode, result.stderr) == (0, b"")


def test_progress_shows_on_a_terminal_only():
    terminal, end = pty.openpty()
    command = [*processes.VPROF, "analyze", traces("shared"), "--format", "csv"]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=end, env={**os.environ, "TERM": "xterm"})
    assert b"Reading traces" in os.read(terminal, 1 << 16)
    os.close(end)
    os.close(terminal)
    piped = cli(*command[3:])
    assert (piped.stdout_bytes, piped.stderr) == (result.stdout, "")


def test_findings_need_no_heavy_import(tmp_path):
    program = """
        import sys
        from torch_vprof.analysis.job.load import load_job
        assert load_job(sys.argv[1:]).findings
        assert not {"numpy", "pandas", "torch"} & sys.modules.keys()
        import torch_vprof
        assert len(torch_vprof.analyze(sys.argv[1]).saves)
        assert "torch" not in sys.modules
    """
    result = processes.run(
        [sys.executable, processes.script(tmp_path, program), traces("mixed.bin")], tmp_path
    )
    assert result.returncode == 0, result.stderr
