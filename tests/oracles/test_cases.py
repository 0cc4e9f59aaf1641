"""Programs whose right diagnosis is known. Each has an EXPECT, and a corrected version behind --fixed."""

import json
import re
import sys

import pytest
import torch

from support import following, warm
from support.cases import check_findings, check_traces, expectation, suits_this_torch
from support.jobs import cli
from support.processes import CASES, torchrun, vprof

# These go through the real `vprof run` and torchrun, as do the cases that spawn their own ranks.
THROUGH_REAL_COMMANDS = {"ddp_one_rank_branch"}


def run(case, expect, folder, *args):
    options, ranks = expect.get("options", []), expect["ranks"]
    spawns = expect.get("launch") == "python"
    if spawns or case.stem in THROUGH_REAL_COMMANDS:
        launcher = [sys.executable] if spawns or ranks == 1 else torchrun(ranks)
        return vprof(folder, "run", "-o", "traces", *options, "--", *launcher, case, *args)
    return warm.vprof_run(folder, case, *args, output="traces", options=options, ranks=ranks)


def report_of(case, expect, folder, fixed=False):
    folder.mkdir()
    program = run(case, expect, folder, *["--fixed"] * fixed)
    raises = None if fixed else expect["raises"]
    assert bool(program.returncode) == bool(raises), program.stderr
    assert not raises or raises in program.stderr
    analysis = cli("analyze", folder / "traces", "--format", "json")
    assert analysis.exit_code in (0, 1), analysis.output + program.stderr
    report = json.loads(analysis.stdout)
    assert analysis.exit_code == bool(report["findings"])
    return report


def check_advised_edits(case, expect, folder, findings):
    """The true gradients are those with every save cloned, or else the corrected program's."""

    def gradients(name, saves, *argv):
        ran = warm.python(folder, following.__file__, name, saves, *argv, ranks=expect["ranks"])
        assert ran.returncode == 0, ran.stderr
        return [torch.load(file) for file in sorted(folder.glob(f"{name}*.pt"))]

    text = case.read_text()
    (folder / case.name).write_text(following.with_edits(text, findings))
    hides_clones = re.search(r"checkpoint\(|saved_tensors_hooks|torch\.compile|ctx\.\w+ = ", text)
    can_clone = not hides_clones and {each["kind"] for each in findings} <= {"conflict", "silent"}
    expected = gradients("true", "cloned", case) if can_clone else gradients("true", "kept", case, "--fixed")
    assert expected and all(passes[-1] for passes in expected)
    torch.testing.assert_close(
        gradients("edited", "kept", folder / case.name), expected, rtol=1e-4, atol=1e-6
    )


@pytest.mark.parametrize(
    "case",
    [pytest.param(case, id=case.stem) for case in sorted(CASES.rglob("*.py"))],
)
def test_case(case, tmp_path):
    expect = expectation(case)
    if not suits_this_torch(expect):
        pytest.skip("the program behaves otherwise on this torch")
    report = report_of(case, expect, tmp_path / "faulty")
    check_findings(report["findings"], expect, case)
    check_traces(report, expect)
    edits = [finding["fix"] for finding in report["findings"]]
    # Python 3.10 has no columns, so a fault may get words alone, and then stays in the edited program.
    if any(edits) and (sys.version_info >= (3, 11) or all(edits)):
        check_advised_edits(case, expect, tmp_path, report["findings"])
    if expect["findings"]:
        report = report_of(case, expect, tmp_path / "fixed", fixed=True)
        assert report["findings"] == []
        check_traces(report, expect)
