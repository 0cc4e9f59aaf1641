"""gloo's collectives: writers are found on the ranks where they write, and readers cost nothing."""

import pytest
import torch

from support import warm
from support.processes import analyze_json, script
from support.tags import tags_at

PROGRAM = """
import datetime, torch, torch.distributed as dist
dist.init_process_group("gloo")
rank = dist.get_rank()
TIMEOUT = datetime.timedelta(minutes=1)

def other(size=2):
    return torch.full((size,), 7.0)

for write in [
    lambda t: dist.all_reduce(t),  # [all_reduce]
    lambda t: dist.all_reduce(t, async_op=True).wait(),  # [async]
    lambda t: dist.all_reduce_coalesced([t, other()]),  # [coalesced]
    lambda t: dist.broadcast(t, 0),  # [broadcast]
    lambda t: dist.reduce(t if rank == 0 else other(), 0),  # [reduce]
    lambda t: dist.all_gather([t, other()], other()),  # [all_gather]
    lambda t: dist.all_gather_into_tensor(t, other(1)),  # [gather_into]
    lambda t: dist.all_gather_into_tensor(t, other(1), async_op=True).wait(),  # [async_gather]
    lambda t: dist.all_gather_into_tensor(t, other(1), async_op=True).wait(TIMEOUT),  # [timeout]
    lambda t: dist.gather(other(), [t, other()] if rank == 0 else None),  # [gather]
    lambda t: dist.scatter(t, [other(), other()] if rank == 0 else None),  # [scatter]
    lambda t: dist.reduce_scatter_tensor(t, other(4)),  # [reduce_scatter]
    lambda t: dist.reduce_scatter_tensor(t, other(4), async_op=True),  # [waited_later]
    lambda t: dist.all_to_all_single(t, other()),  # [all_to_all]
    lambda t: dist.recv(t, 0) if rank else dist.send(t, 1),  # [recv]
    lambda t: dist.recv(t) if rank else dist.send(t, 1),  # [recv_any]
    lambda t: dist.irecv(t, 0).wait() if rank else dist.isend(t, 1).wait(),  # [irecv]
    lambda t: dist.all_gather([other(), other()], t),
]:
    saved = torch.full((2,), rank + 1.0)
    loss = (torch.ones(2, requires_grad=True) * saved).sum()
    if isinstance(work := write(saved), dist.Work):
        work.wait()
    try:
        loss.backward()
    except RuntimeError:
        pass  # some collectives move the version
dist.barrier()
# The group is left to the exit. In torch 2.6, destroying it can deadlock with a thread that frees a tensor.
"""
BOTH = "all_reduce async coalesced all_gather gather_into async_gather scatter reduce_scatter all_to_all"
BOTH += " waited_later timeout"
WRITERS = dict.fromkeys(BOTH.split(), [0, 1])  # noqa: RUF024
WRITERS |= {"reduce": [0], "gather": [0], "broadcast": [1], "recv": [1], "recv_any": [1], "irecv": [1]}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("collectives")
    program = script(folder, PROGRAM)
    result = warm.vprof_run(folder, program, ranks=2)
    assert result.returncode == 0, result.stderr
    return program, analyze_json(folder, "trace.bin")


def test_each_writer_is_blamed_on_its_call(job):
    program, report = job
    found = {tags_at(finding["write"], program)[0]: finding["ranks"] for finding in report["findings"]}
    assert found == WRITERS
    assert {(finding["cause"], finding["write"]["op"][:6]) for finding in report["findings"]} == {
        ("collective", "c10d::")
    }


def test_a_sender_copies_nothing(job):
    for trace in job[1]["ranks"]:
        assert trace["copies"] == sum(trace["rank"] in ranks for ranks in WRITERS.values())


SEQUENCE_PARALLEL = """
import torch, torch_vprof
from torch import nn
from torch.distributed.tensor import Shard, parallel

torch.distributed.init_process_group("gloo")
mesh = torch.distributed.init_device_mesh("cpu", (2,))
with torch_vprof.record():
    model = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 8), nn.Linear(8, 4))
    plan = {
        "0": parallel.SequenceParallel(sequence_dim=0),
        "1": parallel.ColwiseParallel(input_layouts=Shard(0)),
        "2": parallel.RowwiseParallel(output_layouts=Shard(0)),
    }
    parallel.parallelize_module(model, mesh, plan)
    for _ in range(10):
        model(torch.randn(4, 4)).square().mean().backward()
torch.distributed.barrier()
"""


@pytest.mark.skipif(torch.__version__ < "2.8", reason="gloo has no such reduce-scatter")
def test_a_result_that_is_saved_before_it_has_arrived_is_no_finding(tmp_path):
    result = warm.python(tmp_path, script(tmp_path, SEQUENCE_PARALLEL), ranks=2)
    assert result.returncode == 0, result.stderr
    assert analyze_json(tmp_path, "trace.bin")["findings"] == []
