"""The cases of two ranks, with their tensors on the simulator and their collectives over gloo."""

import json
from collections import Counter
from pathlib import Path

import pytest

import torch_vprof
from device.targets import SIMULATORS
from simulator import control
from support import warm
from support.cases import check_findings, check_traces, expectation, suits_this_torch
from support.processes import CASES

RANK = Path(__file__).with_name("rank.py")
LEFT_OUT = {
    "ddp_raw_write_after_collective",  # numpy needs the CPU
    # It needs gloo's own thread to move a version, and that thread has only an alias of the tensor.
    "ddp_all_gather_reused_output",
    # Their meshes are on the CPU. test_healthy_training.py has FSDP on the device.
    "ddp_fsdp2_inplace_residual",
    "ddp_fsdp2_saved_weight_freed",
    "ddp_fsdp2_step_before_backward",
    # Rank 0 is killed before the device has answered, which loses its finding, as docs/limits.md says.
    "ddp_zero_step_before_backward",
}


def cases():
    for case in sorted(CASES.glob("*ddp*.py")):
        expect = expectation(case)
        # A case with "launch" spawns its own ranks, which would not have the default device.
        if (
            expect["ranks"] == 2
            and "launch" not in expect
            and case.stem not in LEFT_OUT
            and suits_this_torch(expect)
        ):
            yield pytest.param(case, id=case.stem)


def counts_of(folder, rank):
    return Counter(json.loads(Path(folder, f"counts{rank}.json").read_text()))


@pytest.mark.runs_on(*SIMULATORS)
@pytest.mark.parametrize("case", list(cases()))
def test_two_ranks(case, tmp_path):
    expect, plain = expectation(case), tmp_path / "plain"
    job = warm.vprof_run(tmp_path, RANK, case, output="traces", options=expect.get("options", []), ranks=2)
    assert bool(job.returncode) == bool(expect["raises"]), job.stderr
    assert (expect["raises"] or "") in job.stderr
    report = torch_vprof.analyze(tmp_path / "traces").to_dict()
    check_findings(report["findings"], expect, case)
    check_traces(report, expect)
    if expect["raises"]:
        return  # how far the other rank got is a race

    plain.mkdir()
    unrecorded = warm.python(plain, RANK, case, ranks=2)
    assert (unrecorded.returncode, unrecorded.stdout) == (0, job.stdout), unrecorded.stderr
    for rank in report["ranks"]:
        recorded = counts_of(tmp_path, rank["rank"])
        added = recorded - counts_of(plain, rank["rank"])
        assert recorded["kernels"] > 0
        assert control.hazards(added) == {}
        assert rank["copies"] > 0 or added["kernels"] == 0
