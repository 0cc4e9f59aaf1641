"""Replicas on a device: their hashes are the CPU's, and nothing waits for them."""

import json
from collections import Counter
from pathlib import Path

import pytest

import torch_vprof
from device.targets import SIMULATORS
from simulator import control
from support import warm
from support.processes import script
from torch_vprof.trace.reader import read_trace

RANK = Path(__file__).with_name("rank.py")
PROGRAM = """
    import torch, torch.distributed as dist
    from torch import nn

    class Model(nn.Module):
        def __init__(self, device, transposed):
            super().__init__()
            values = torch.arange(-600.0, 600.0, device="cpu").view(30, 40) / 7
            values = values.t().contiguous().t() if transposed else values
            for dtype in (torch.float32, torch.bfloat16, torch.int8, torch.int64):
                setattr(self, f"as_{str(dtype)[6:]}", nn.Parameter(values.to(dtype).to(device), False))
            self.weight = nn.Parameter(torch.ones(4, device=device))

        def forward(self):
            return self.weight.square().sum()

    dist.init_process_group("gloo")
    for device, transposed in ("cpu", False), (None, True), (None, False):
        net = Model(device or torch.empty(0).device, transposed)
        model = nn.parallel.DistributedDataParallel(net)
        if device is None and not transposed and dist.get_rank() == 1:
            net.as_int64.data[3].neg_()
        optimizer = torch.optim.SGD([net.weight], lr=0.1)
        for _ in range(4):
            model().backward()
            optimizer.step()
        del model
    dist.destroy_process_group()
"""


@pytest.mark.runs_on(*SIMULATORS)
def test_hashes_are_alike_everywhere_and_never_waited_for(tmp_path):
    train, plain = script(tmp_path, PROGRAM), tmp_path / "plain"
    job = warm.vprof_run(tmp_path, RANK, train, output="traces", options=["--audit"], ranks=2)
    assert job.returncode == 0 and "torch_vprof:" not in job.stderr, job.stderr
    (finding,) = torch_vprof.analyze(tmp_path / "traces").to_dict()["findings"]
    assert (finding["cause"], finding["ranks"]) == ("parameter_update", [1])
    assert [tensor["name"] for tensor in finding["tensors"]] == ["as_int64"]

    checks = read_trace(next((tmp_path / "traces").glob("*rank0*"))).replicas.checks
    first = [check.samples[0].parameters for check in checks if check.round == 1]
    assert len(first) == 3 and len(set(first)) == 1 and all(memoryview(first[0]).cast("I"))

    plain.mkdir()
    assert warm.python(plain, RANK, train, ranks=2).returncode == 0
    recorded, unrecorded = (
        Counter(json.loads((at / "counts0.json").read_text())) for at in (tmp_path, plain)
    )
    assert (recorded - unrecorded)["kernels"] > 0
    assert control.hazards(recorded - unrecorded) == {}
