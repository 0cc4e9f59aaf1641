"""The cases of one rank have the same findings on a device as on the CPU, and we add no hazard to them."""

import runpy
import sys

import pytest
import torch

import torch_vprof
from device.helpers import added_by_recording, digest
from device.targets import DEVICE, SIMULATED
from simulator import control
from support.cases import check_findings, expectation, suits_this_torch
from support.processes import CASES
from support.tags import results
from torch_vprof.recording.ending import note_error

LEFT_OUT = {
    "checkpoint_rrelu_noise",  # the size of its change is that of memory which was never written
    "silent_checkpoint_autocast_weight",  # it casts on the CPU only, and so is another fault on a device
    "stale_cast_loop_inside_autocast",  # it casts on the CPU only
    "inference_tensor_validation_casts_average",  # which of its tensors is refused depends on the device
    "silent_library_operator",  # its operator has a kernel for the CPU only
}


def variants():
    for case in sorted(CASES.glob("*.py")):
        expect = expectation(case)
        if expect["ranks"] == 1 and case.stem not in LEFT_OUT and suits_this_torch(expect):
            yield pytest.param(case, False, id=case.stem)
            if expect["findings"]:
                yield pytest.param(case, True, id=f"{case.stem}-fixed")


def error_of(case, device):
    """Run a case with a default device, and return the message of its error, if it has one."""
    try:
        with torch.device(device):
            runpy.run_path(str(case), run_name="__main__")
    except Exception as error:
        note_error(error)  # as if it had left the `record()` block
        return str(error)
    return None


@pytest.mark.slow_on_cpu
@pytest.mark.parametrize(("case", "fixed"), list(variants()))
def test_case(case, fixed, tmp_path, monkeypatch):
    expect = expectation(case) | ({"raises": None, "findings": []} if fixed else {})
    options = {option.removeprefix("--"): True for option in expect.get("options", [])}
    options["audit"] = True  # as on the CPU
    monkeypatch.setattr(sys, "argv", [str(case), *["--fixed"] * fixed])
    # The cases were written for the CPU. The recorder is off here, so no fault of ours can cause this skip.
    error = error_of(case, DEVICE)
    if bool(error) != bool(expect["raises"]) or (error and expect["raises"] not in error):
        pytest.skip(f"the program behaves otherwise on this device: {error!s:.100}")

    errors = []
    on_device = torch_vprof.record(tmp_path / "device.bin", **options)
    added = added_by_recording(on_device, lambda: errors.append(error_of(case, DEVICE)))
    assert set(errors) == {error}
    report = results(on_device)
    check_findings(report["findings"], expect, case)
    if not SIMULATED:
        return

    with torch_vprof.record(tmp_path / "cpu.bin", **options) as on_cpu:
        error_of(case, "cpu")
    assert digest(report, str(case).__eq__) == digest(results(on_cpu), str(case).__eq__)
    if options.get("nan"):
        del added["sync:aten::_local_scalar_dense"]  # it looks at each gradient as it is made
    assert control.hazards(added) == {}
