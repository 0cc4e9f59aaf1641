"""A report quotes the lines that ran, or says why it quotes none."""

import importlib
import os
import re
import sys

import pytest
import torch

import torch_vprof
from support.processes import script, vprof

MODEL = "def forward(x):\n    y = x.exp()\n    y.data.mul_(2)\n    return y\n"
DRAFTS = {
    "inserted": MODEL.replace("    y = x.exp()", "    never_ran = 1\n    never_ran += 1\n    y = x.exp()"),
    "same size": MODEL.replace("y.data.mul_(2)", "y.never_ran(2)"),
    "moved": "# never_ran\n# never_ran\n" + MODEL,
    "invalid": MODEL.replace("x.exp()", "never_ran(("),
}


@pytest.fixture
def model(tmp_path, monkeypatch):
    script(tmp_path, MODEL, "edited_model.py")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield importlib.import_module("edited_model")
    del sys.modules["edited_model"]


def edit(model, text):
    status = os.stat(model.__file__)
    with open(model.__file__, "w") as file:
        file.write(text)
    os.utime(model.__file__, ns=(status.st_atime_ns, status.st_mtime_ns))  # as rsync would


def step(forward):
    forward(torch.ones(3, requires_grad=True)).sum().backward()


@pytest.mark.parametrize("draft", DRAFTS)
def test_a_file_that_was_edited_before_its_first_use_is_not_quoted(draft, model, recording):
    edit(model, DRAFTS[draft])
    with recording:
        step(model.forward)
    text = " ".join(str(recording.report()).split())
    assert "edited_model.py:3" in text and "not shown for edited_model.py, edited after the job began" in text
    assert "never_ran" not in text


def test_an_edit_elsewhere_in_the_file_hides_nothing(model, recording):
    edit(model, MODEL + "\ndef other():\n    pass\n")
    with recording:
        step(model.forward)
    assert "y.data.mul_(2)" in str(recording.report())


def test_old_and_reloaded_code_each_get_their_own_text(model, recording):
    with recording:
        old = model.forward
        with torch.no_grad():
            old(torch.ones(3))
        edit(model, MODEL.replace("y = x.exp()", "z = 0\n    y = x.tanh()"))
        step(old)
        step(importlib.reload(model).forward)
    text = str(recording.report())
    assert sorted(re.findall(r"edited_model.py:(\d)\s+in\s+forward,\s+by \w+Backward0.*\n *(.*)", text)) == [
        ("2", "y = x.exp()"),
        ("3", "y = x.tanh()"),
    ]


@pytest.mark.parametrize("edited", [False, True])
def test_the_lines_of_a_compiled_graph_are_checked_too(edited, model, recording):
    edit(model, "def forward(x):\n    return x.sin()\n")
    forward = torch.compile(importlib.reload(model).forward, backend="aot_eager")
    if edited:
        edit(model, "def forward(x):\n    return x.never_ran()\n")
    x = torch.ones(3, requires_grad=True)
    with recording:
        loss = forward(x).sum()
        x.data.mul_(2)
        loss.backward()
    text = str(recording.report())
    assert "never_ran" not in text and ("x.sin()" in text) != edited


def test_a_link_that_now_leads_to_an_older_file(tmp_path):
    for name, text in (("ran", MODEL), ("other", DRAFTS["same size"])):
        (tmp_path / name).mkdir()
        script(tmp_path / name, text, "model.py")
    (tmp_path / "current").symlink_to("ran")
    program = """
        import os, torch
        from current.model import forward
        os.remove("current"); os.symlink("other", "current")
        forward(torch.ones(3, requires_grad=True)).sum().backward()
    """
    report = vprof(tmp_path, "run", script(tmp_path, program)).stderr
    assert "model.py:3" in report and "never_ran" not in report


def test_the_script_is_quoted_as_it_ran(tmp_path):
    edits = "import pathlib, torch\npathlib.Path(__file__).write_text('never_ran\\n' * 9)\n"
    script(tmp_path, f"{edits}{MODEL}forward(torch.ones(3, requires_grad=True)).sum().backward()")
    vprof(tmp_path, "run", "train.py")
    text = str(torch_vprof.analyze(tmp_path / "trace.bin"))
    assert "y.data.mul_(2)" in text and "never_ran" not in text
