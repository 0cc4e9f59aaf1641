"""The tutorial, followed step by step."""

import pytest

from support import warm
from support.fixing import fix
from support.jobs import cli
from support.manual import DOCS, assert_shows, blocks, patched
from support.processes import ROOT, script

PAGE = DOCS / "tutorial.md"
CONFLICTING = blocks(PAGE, "python")[0]
SILENT = patched(CONFLICTING, *blocks(PAGE, "diff"))
CONFLICT, BAD_LOSS, SILENT_FINDING, PATCH, GOOD_LOSS, CLEAN = blocks(PAGE, "text")


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Gives what the program printed, and its report."""
    monkeypatch.chdir(tmp_path)

    def run(*options):
        result = warm.vprof_run(tmp_path, "train.py", options=options)
        return result.stdout, cli("analyze", "trace.bin").output

    return run


def test_the_conflict(tmp_path, train):
    script(tmp_path, CONFLICTING)
    _, report = train()
    assert_shows(CONFLICT, report)
    assert_shows(blocks(ROOT / "README.md", "text")[0], report)


def test_the_silent_fault_and_its_patch(tmp_path, train):
    script(tmp_path, SILENT)
    printed, report = train()
    assert printed == BAD_LOSS
    assert_shows(SILENT_FINDING, report)
    assert_shows(PATCH, fix(tmp_path, "--apply").stdout)
    printed, report = train()
    assert printed == GOOD_LOSS
    assert_shows(CLEAN, report)


@pytest.mark.parametrize("source", [CONFLICTING, SILENT], ids=["conflict", "silent"])
def test_the_guide_to_repair(tmp_path, train, source):
    script(tmp_path, source)
    printed, report = train("--repair")
    assert printed == GOOD_LOSS
    assert_shows(*blocks(DOCS / "guides" / "repair.md", "text"), report)
