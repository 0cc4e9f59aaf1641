"""Each kind's page: its program gives the report that it shows, and its correction gives none."""

import re

import pytest

from support import warm
from support.jobs import cli, cli_json
from support.manual import DOCS, assert_shows, blocks, patched
from support.processes import ROOT, script
from torch_vprof.reports.prose.kinds import KINDS


def run_as_the_page_says(page, folder, source):
    text = page.read_text()
    ranks = re.search(r"--nproc-per-node (\d+)", text)
    options = re.findall(r"vprof run (--\S+) train\.py", text)
    folder.mkdir()
    script(folder, source)
    return warm.vprof_run(folder, "train.py", options=options, ranks=int(ranks[1]) if ranks else 1)


@pytest.mark.parametrize("kind", KINDS)
def test_page(kind, tmp_path, monkeypatch):
    page = DOCS / "kinds" / f"{kind}.md"
    (source,), (report,), (correction,) = (blocks(page, name) for name in ("python", "text", "diff"))
    assert f"({page.name})" in (DOCS / "kinds" / "README.md").read_text()

    run_as_the_page_says(page, tmp_path / "failing", source)
    monkeypatch.chdir(tmp_path / "failing")
    assert [finding["kind"] for finding in cli_json("analyze", "trace.bin")["findings"]] == [kind]
    assert_shows(report, cli("analyze", "trace.bin").output)

    result = run_as_the_page_says(page, tmp_path / "corrected", patched(source, correction))
    assert result.returncode == 0, result.stderr
    assert cli("analyze", tmp_path / "corrected" / "trace.bin").output.startswith("No findings")


def test_the_readme_shows_the_drift_of_its_page():
    assert_shows(blocks(ROOT / "README.md", "text")[1], *blocks(DOCS / "kinds" / "replica_drift.md", "text"))
