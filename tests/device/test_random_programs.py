"""Random programs have the same findings on a device as on the CPU, where oracles/ judges them."""

from contextlib import suppress

import pytest
import torch

import torch_vprof
from device.helpers import added_by_recording, digest
from device.targets import ACCELERATORS, DEVICE
from simulator import control
from support.checkpoints import OwnCheckpoint
from support.random_programs import (
    BUMPING,
    SILENT,
    Machine,
    UnseenMachine,
    make_program,
    make_unseen_program,
    record_unseen,
)
from support.tags import results

PROGRAMS = 150


def run_all(writes, device):
    for seed in range(PROGRAMS):
        # PyTorch refuses some of the programs.
        with suppress(RuntimeError):
            Machine(seed, device, torch.float32).run(make_program(seed, writes), f"<program {seed}>")


@pytest.mark.runs_on(*ACCELERATORS)
@pytest.mark.parametrize("kind", ["conflict", "silent"])
def test_findings_equal_the_cpus(kind, tmp_path):
    writes = BUMPING if kind == "conflict" else SILENT
    with torch_vprof.record(tmp_path / "cpu.bin") as on_cpu:
        run_all(writes, "cpu")
    on_device = torch_vprof.record(tmp_path / "device.bin")
    added = added_by_recording(on_device, lambda: run_all(writes, DEVICE))
    expected, found = (
        digest(results(each), lambda file: file.startswith("<program")) for each in (on_cpu, on_device)
    )
    assert len(expected["findings"]) > PROGRAMS / 8
    assert found == expected
    assert control.hazards(added) == {}


@pytest.mark.runs_on(*ACCELERATORS)
def test_audits_find_what_they_find_on_the_cpu(tmp_path):
    def kinds(seed, device):
        machine = UnseenMachine(seed, device=device, dtype=torch.float32)
        return record_unseen(machine, make_unseen_program(seed, "all"), tmp_path / f"{device}{seed}.bin")[0]

    with torch_vprof.record(tmp_path / "first.bin"):  # from then on it is known to be a checkpoint
        OwnCheckpoint.apply(torch.sin, torch.ones(1, requires_grad=True)).backward()
    expected, found = ([kinds(seed, device) for seed in range(40)] for device in ("cpu", DEVICE))
    assert set().union(*expected) == {"silent", "shared_gradient", "recompute_mismatch"}
    assert found == expected
