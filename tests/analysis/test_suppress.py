"""`# vprof: ignore` and `--ignore`."""

import pytest

from support.inprocess import record_job
from support.jobs import cli, cli_json
from support.processes import script
from torch_vprof.analysis.findings.suppress import split
from torch_vprof.reports.terminal.text import render


def job_with(folder, save="", write="x.add_(1)", backward=""):
    program = f"""
import torch
def spoil(x):
    {write}
x = torch.ones(3, requires_grad=True).exp(){save}
spoil(x)
x.sum().backward(){backward}
"""
    (folder / "my lib").mkdir()
    return record_job(folder, script(folder / "my lib", program))


@pytest.mark.parametrize(
    ("lines", "suppressed"),
    [
        ({"save": "  # vprof: ignore"}, True),
        ({"write": "x.add_(1)  # noqa  #vprof:ignore (stale on purpose)"}, True),
        ({"write": "x.add_(  # vprof: ignore\n1,\n)"}, True),
        ({"write": "x.add_(len('# vprof: ignore'))"}, False),
        ({"write": "x.add_(1)  # vprof: ignored"}, False),
        ({"backward": "  # vprof: ignore"}, False),
    ],
)
def test_comment(tmp_path, lines, suppressed):
    job = job_with(tmp_path, **lines)
    assert (len(job.suppressed), len(job.findings)) == (suppressed, not suppressed)
    assert ("1 finding suppressed" in render(job)) == suppressed


def test_patterns(tmp_path):
    findings = list(job_with(tmp_path).findings)
    matching = [
        "train.py",
        "*.py",
        "*train*",
        "my lib",
        "./my lib/",
        "*/my lib/*",
        "train.py:3",
        "train.py:4",
    ]
    for pattern in [*matching, "spoil", str(tmp_path)]:
        assert split(findings, ["other.py", pattern]) == ([], findings), pattern
    # The last is on both stacks, but only as an outer frame.
    for pattern in ["rain.py", "train.py:6", "my", "poil", "", "diagnosis.py"]:
        assert split(findings, [pattern]) == (findings, []), pattern


def test_each_rule_lists_what_it_hid(tmp_path):
    write = "x.data.add_(1)  # vprof: ignore"
    path = job_with(tmp_path, write=write).traces[0].path
    options = [path, "--ignore", "spoil", "--ignore", "tarin.py", "--tolerance", "10"]
    listed = cli_json("analyze", *options)["suppressions"]
    assert [(each["pattern"], each["line"], each["tolerance"], len(each["findings"])) for each in listed] == [
        ("spoil", None, None, 1),
        ("tarin.py", None, None, 0),
        (None, 3, None, 1),
        (None, None, 10, 1),
    ]
    assert listed[0]["findings"][0]["write"]["stack"][-1]["line"] == 3
    text = " ".join(cli("analyze", *options).stdout.split())
    for rule in ("the pattern `spoil`", "train.py:3", "the tolerance 10"):
        assert f"{rule}: silent (saved " in text
    unused = "no finding matches the ignore pattern `tarin.py`"
    assert unused in text and unused in cli("analyze", *options, "--format", "csv").stderr
