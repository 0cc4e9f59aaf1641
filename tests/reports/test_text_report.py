"""The terminal report."""

import importlib.util
import os
import pty
import re
import sys
from dataclasses import replace

import pytest
import torch
from torch import nn

from support.inprocess import as_rank, gate, job_of, record_job, record_trace
from support.processes import CASES, script
from torch_vprof.reports.prose.safe import cell_width
from torch_vprof.reports.prose.wording import fold_names
from torch_vprof.reports.terminal.text import render, render_findings, wants_color
from torch_vprof.reports.terminal.wrapping import fill, shorten_name

FAULTY = "import torch\nx = torch.ones(3, requires_grad=True).exp()\n{write}\nx.sum().backward()\n"
needs_columns = pytest.mark.skipif(sys.version_info < (3, 11), reason="Python 3.10 has no columns")


def flat(text):
    return " ".join(text.split())


def marked(text):
    """The pieces of source that have markers under them."""
    lines = text.splitlines()
    return [
        lines[row - 1][line.index("^") : len(line)]
        for row, line in enumerate(lines)
        if set(line) == {" ", "^"}
    ]


@needs_columns
def test_reads_as_a_diagnostic(tmp_path, monkeypatch):
    monkeypatch.chdir(CASES)
    text = render(record_job(tmp_path, CASES / "core_inplace_residual.py"))
    assert re.match("conflict: the input of [12].norm2 was overwritten before backward read it\n", text)
    assert "rank 0, step 0, 4 times, in {1..2}.norm1\n" in text
    assert re.search(r"\n  written  core_inplace_residual.py:\d+ in Block.forward, by aten::add_,", text)
    assert marked(text).count("self.norm1(x)") == marked(text).count("x += self.attend(self.norm1(x))") == 1
    assert "\n\n2 findings in 1 rank, 1 step\n" in text


def test_silent_says_how_large_the_change_was(tmp_path):
    def program():
        x = torch.zeros(8, requires_grad=True).exp()
        x.data[:2] = 3.5
        x.sum().backward()

    assert "2 of 8 elements (25%), largest difference 2.5" in render(record_job(tmp_path, program))


def test_hostile_and_long_text_stays_text_within_80_columns(tmp_path):
    folder = tmp_path / ("données \x1b[31m" + "漢" * 60)
    folder.mkdir()
    padding = "+ len('漢字') " * 12
    write = f"y = 0 {padding}+ x.add_(1 {padding}) {padding} # \x1b]0;title\x07 \u202e"
    text = render(record_job(tmp_path, script(folder, FAULTY.format(write=write), "\x9b2J.py")))
    assert all(line.isprintable() and cell_width(line) <= 80 for line in text.split("\n"))
    assert r"\x9b2J.py:3" in text
    assert "x.add_(1" in text or sys.version_info < (3, 11)


def test_module_names_are_escaped_in_colour_too(tmp_path):
    model = nn.Sequential()
    model.add_module("\x1b[2J\nname", nn.Sigmoid())
    job = record_job(tmp_path, lambda: model(gate()).add_(1).sum().backward())
    coloured = render(job, color=True)
    assert coloured != render(job) == re.sub(r"\x1b\[[0-9;]+m", "", coloured)
    assert r"\x1b[2J\nname" in coloured


@needs_columns
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\r\n"), ("latin-1", "\n")])
def test_markers_follow_characters_not_bytes(tmp_path, encoding, newline):
    program = f"# coding: {encoding}\n" + FAULTY.format(write="if x.numel():\n\tété = 'à'; x.add_(1)  # ü")
    path = tmp_path / "train.py"
    path.write_text(program, encoding=encoding, newline=newline)
    text = render(record_job(tmp_path, path))
    assert "été = 'à'; x.add_(1)  # ü\n" in text
    assert marked(text)[-1] == "x.add_(1)"


def test_code_without_a_file(tmp_path):
    text = flat(render(record_job(tmp_path, lambda: exec(FAULTY.format(write="x.add_(1)"), {}))))
    assert "written <string>:3 in <module>" in text
    assert "Add `.clone()` to the result of the operation at <string>:2" in text


def test_a_line_in_a_library_comes_with_the_users_own(tmp_path):
    (tmp_path / "site-packages").mkdir()
    path = script(tmp_path / "site-packages", "def shift(x):\n    x += 1\n", "layers.py")
    spec = importlib.util.spec_from_file_location("layers", path)
    layers = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(layers)

    def program():
        first, second = gate(), gate()
        layers.shift(first)
        layers.shift(second)
        (first + second).sum().backward()

    findings = record_job(tmp_path, program).findings
    assert [(each.write.frame.file, each.write.frame.line) for each in findings] == [(str(path), 2)] * 2
    text = flat(render_findings(findings[:1]))
    assert re.search(
        r"written layers.py:2 in shift.* from \S*test_text_report.py:\d+ .* layers.shift\(", text
    )
    assert "layers.py" not in text.partition(" fix ")[2]


@pytest.fixture
def trace(tmp_path):
    return record_trace(tmp_path, lambda: gate().add_(1).sum().backward())


def test_different_streams_are_pointed_out(trace):
    def on_streams(saved, write):
        (evidence,) = trace.evidence
        evidence = replace(
            evidence,
            saved=evidence.saved._replace(device="cuda:0", stream=saved),
            write=evidence.write._replace(device="cuda:0", stream=write),
        )
        return flat(render(job_of([replace(trace, evidence=(evidence,))])))

    assert "different streams of cuda:0: saved on 0, written on 7" in on_streams(0, 7)
    assert "different streams" not in on_streams(7, 7)


def test_the_job_is_summed_up(trace):
    traces = [as_rank(trace, rank, 1024) for rank in range(1023) if rank != 617]
    traces.append(
        as_rank(trace, 617, 1024, evidence=(), status="interrupted", unchecked=3, dropped_evidence=5)
    )
    traces[0] = replace(traces[0], status="stopped", reason="No space left on device")
    job = job_of(
        traces, first_failed_rank=4, killed_ranks=(617,), outlier_ranks=(617,), missing_ranks=(1023,)
    )
    text = flat(render(job))
    for part in (
        "ranks 0-616, 618-1022, step 0, 1,022 times",
        "rank 4 failed first",
        "outliers rank 617",
        "interrupted rank 617: the trace breaks off with no error, as after a kill or a crash",
        "rank 1023 left no trace",
        "stopped rank 0: No space left on device",
        "unchecked 3 overwritten saves",
        "dropped 5 occurrences",
    ):
        assert part in text


def test_colour_needs_a_terminal_that_wants_it(tmp_path, monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("TERM", "xterm")
    controller, follower = pty.openpty()
    with open(follower, "w") as terminal, open(tmp_path / "out", "w") as file:
        assert wants_color(terminal) and not wants_color(file)
        monkeypatch.setenv("NO_COLOR", "1")
        assert not wants_color(terminal)
    os.close(controller)


def test_names_fold():
    names = ["h.0.ln", "h.1.ln", "h.2.ln", "h.7.ln", "h.3.mlp", "head", "3"]
    assert fold_names(names) == "h.{0..2,7}.ln, h.3.mlp, head, 3"
    assert fold_names("abcdef") == "a, b, c, d and 2 more"


def test_a_long_name_is_broken_or_shortened_between_its_words():
    name = "language_model.transformer_blocks.11.feed_forward_network.activation"
    for width in range(22, len(name)):
        lines = fill([name], width)
        assert "".join(lines) == name and all(line.endswith(".") for line in lines[:-1])
        assert name.endswith(shorten_name(name, width)[2:])
    assert shorten_name("/projects/speech/models/encoder.py:12", 26) == ".../models/encoder.py:12"
    assert shorten_name("modeling_speech_encoder.py:12", 22) == "..._encoder.py:12"
