"""The healthy programs of `tests/oracles/` on a device, with an audit at every step."""

import pytest
import torch

from device.targets import ACCELERATORS, DEVICE, SIMULATORS
from oracles import test_architectures as architectures
from oracles import test_training_libraries as libraries
from support import warm
from support.inprocess import assert_unchanged, train
from support.processes import analyze_json, script
from support.tags import counters, tags_at

# On a device these run fused cells, for which the simulator has no CPU kernel to borrow.
RECURRENT = ("gru", "lstm", "projected lstm")

PARALLEL = """
import torch, torch_vprof
from device.helpers import assert_harmless
from device.targets import DEVICE, THIRD_PARTY
from support.parallel import PROGRAMS, two_ranks

# FSDP frees storages, which the simulator cannot do as CUDA.
programs = [program for name, program in PROGRAMS.items() if THIRD_PARTY or "fsdp" not in name]
with two_ranks(DEVICE) as mesh:
    runs = []
    recording = torch_vprof.record(audit=True)
    assert_harmless(recording, lambda: runs.append([program(mesh) for program in programs]))
    torch.testing.assert_close(*runs, rtol=0, atol=0)
"""

EARLY_STEP = """
import torch, torch_vprof
from torch.distributed.fsdp import fully_shard
from device.targets import DEVICE
from support.parallel import two_ranks

with two_ranks(DEVICE) as mesh, torch_vprof.record(audit=True):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)).to(DEVICE)
    for part in *model, model:
        fully_shard(part, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    for _ in range(6):
        loss = model(torch.randn(4, 8, device=DEVICE)).square().sum()  # [forward]
        optimizer.step()  # [step]
        loss.backward()  # [refill]
"""


@pytest.mark.runs_on(*SIMULATORS)
def test_ddp_fsdp_dtensor_and_pipelines(target, tmp_path):
    result = warm.python(tmp_path, script(tmp_path, PARALLEL), ranks=2, env={"VPROF_AUDIT_INTERVAL": "1"})
    assert result.returncode == 0, result.stderr
    report = analyze_json(tmp_path, "trace.bin")
    assert report["findings"] == []
    steps = 34 if target == "sim_third_party" else 22
    counts = [(rank["steps"], rank["copies"], rank["unchecked"]) for rank in report["ranks"]]
    assert counts == [(steps, 0, 0)] * 2
    # In a pipeline, a pass that follows another with no save between them has nothing new to audit.
    assert all(rank["audited_steps"] >= steps - 10 for rank in report["ranks"])


@pytest.mark.runs_on("sim_third_party")
def test_the_same_audits_find_a_step_before_backward_under_fsdp2(tmp_path):
    program = script(tmp_path, EARLY_STEP)
    result = warm.python(tmp_path, program, ranks=2)
    assert result.returncode == 0, result.stderr
    (finding,) = analyze_json(tmp_path, "trace.bin")["findings"]
    assert (finding["kind"], finding["ranks"]) == ("silent", [0, 1])
    assert tags_at(finding["saved"], program) == ["forward"]
    assert tags_at(finding["write"], program) in (["step"], ["refill"])


@pytest.fixture
def on_device(audited, tmp_path):
    with torch.device(DEVICE):
        yield audited
    if (tmp_path / "trace.bin").exists():  # else the test was skipped
        assert counters(audited)["audited_steps"] >= 2


@pytest.mark.runs_on(*ACCELERATORS)
@pytest.mark.parametrize("row", architectures.TRANSFORMERS, ids=lambda row: row[0])
def test_transformers(row, on_device):
    name, configuration, arguments = row
    if "num_local_experts" in arguments:  # transformers would choose kernels that only a real GPU has
        arguments = {**arguments, "experts_implementation": "eager"}
    architectures.test_transformers(name, configuration, arguments, on_device)


@pytest.mark.runs_on(*ACCELERATORS)
@pytest.mark.parametrize("name", [name for name in architectures.LAYERS if name not in RECURRENT])
def test_layers(name, on_device):
    assert_unchanged(on_device, lambda: train(architectures.LAYERS[name](), architectures.two_forwards))


@pytest.mark.runs_on(*ACCELERATORS)
@pytest.mark.parametrize("reentrant", [False, True])
def test_peft_with_checkpointing(reentrant, on_device):
    libraries.test_peft_with_checkpointing(True, reentrant, on_device)


@pytest.mark.runs_on("sim_cuda", "cuda")  # its solver keeps time in float64
def test_torchdiffeq_adjoint(on_device):
    libraries.test_torchdiffeq_adjoint("dopri5", on_device)


@pytest.mark.runs_on(*ACCELERATORS)
@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_opacus(on_device):
    libraries.test_opacus(on_device)


@pytest.mark.runs_on(*ACCELERATORS)
def test_a_reversible_network(on_device):
    libraries.test_a_reversible_network(on_device)
