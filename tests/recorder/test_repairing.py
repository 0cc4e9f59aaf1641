"""What repair=True mends, what it declines and why, and what it leaves alone."""

import contextlib
import threading

import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import torch_vprof
from support import warm
from support.inprocess import assert_unchanged, cloning_saves, train
from support.processes import script
from support.tags import counters, only_finding, results

REFUSED = "modified by an inplace operation"


@pytest.fixture
def recording(tmp_path):
    return torch_vprof.record(tmp_path / "trace.bin", repair=True)


def leaf(*shape):
    return torch.linspace(0.5, 1.5, torch.Size(shape).numel()).view(shape).clone().requires_grad_()


def derivatives(program, order=2):
    torch.manual_seed(0)
    x = leaf(4, 4)
    (first,) = torch.autograd.grad(program(x).sum(), x, create_graph=order == 2)
    return [first, *(torch.autograd.grad((first * x).square().sum(), x) if order == 2 else ())]


def assert_repaired(recording, program, reference=None, order=2):
    with contextlib.nullcontext() if reference else cloning_saves():
        expected = derivatives(reference or program, order)
    with recording:
        torch.testing.assert_close(derivatives(program, order), expected)
    findings = results(recording)["findings"]
    assert findings and all(each["repaired"] and not each["raised"] for each in findings)
    return findings


def overwriting(write):
    def program(x):
        hidden = x * 2
        result = hidden.sin() * hidden.exp()
        write(hidden)
        return result

    return program


@torch.library.custom_op("vprof_repair::double_", mutates_args=["tensor"])
def double_(tensor: torch.Tensor) -> None:
    tensor.detach().numpy()[:] *= 2


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, raw):
        x.detach().numpy().__imul__(2) if raw else x.mul_(2)
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient, None


def in_another_thread(tensor):
    thread = threading.Thread(target=tensor.data.mul_, args=[3])
    thread.start()
    thread.join()


def grow_over(tensor):
    torch.ones(4, 4, out=tensor.detach().resize_(0))


WRITES = {
    "custom operator": lambda tensor: double_(tensor.detach()),
    "mark_dirty": lambda tensor: Double.apply(tensor, False),
    "assignment": lambda tensor: setattr(tensor, "data", torch.ones(4, 4).t()),
    "write, then assignment": lambda tensor: (tensor.data.add_(1), setattr(tensor, "data", torch.ones(4, 4))),
    "many writes, then assignment": lambda tensor: (
        [tensor.data.add_(1) for _ in range(300)],
        setattr(tensor, "data", torch.ones(4, 4)),
    ),
    "inference mode": torch.inference_mode()(lambda tensor: tensor.data.add_(1)),
    "thread": in_another_thread,
    "reshape": lambda tensor: tensor.unsqueeze_(0),
    "out after a resize": grow_over,
    "many writes": lambda tensor: [tensor.add_(1) for _ in range(300)],
    "raw write after a seen one": lambda tensor: (tensor.add_(1), tensor.detach().numpy().fill(7)),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_write_is_repaired(name, recording):
    assert_repaired(recording, overwriting(WRITES[name]))


def test_a_compiled_graph_that_writes_its_input(recording):
    double = torch.compile(lambda tensor: tensor.mul_(2))
    assert_repaired(recording, overwriting(lambda tensor: double(tensor.detach())))


def test_a_compiled_graph_gets_its_save_with_the_strides_that_it_had(recording):
    class Strict(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            ctx.strides = x.stride()
            return x.sin()

        @staticmethod
        def backward(ctx, gradient):
            assert ctx.saved_tensors[0].stride() == ctx.strides
            return gradient * ctx.saved_tensors[0].cos()

    def program(x, sine=torch.sin, write=False):
        hidden = x * 2
        result = sine(hidden.t()[::2, 1:]) + sine(hidden[0, :3].expand(2, 3))
        hidden.mul_(3) if write else None
        return result

    for sine in (Strict.apply, torch.compile(torch.sin, backend="aot_eager")):
        assert_repaired(recording, lambda x, sine=sine: program(x, sine, True), reference=program, order=1)


@pytest.mark.parametrize("options", [{"foreach": False}, {"foreach": True}, {"fused": True}])
def test_a_step_before_backward(options, recording):
    def program(x):
        model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(6)), nn.Tanh())
        model(x.detach()).sum().backward()
        result = model(x)
        torch.optim.Adam(model.parameters(), lr=0.5, **options).step()
        return result

    assert_repaired(recording, program)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.filterwarnings("ignore:Sparse")
def test_a_sparse_save(layout, recording):
    def program(x):
        matrix = torch.eye(4).to_sparse(layout=layout)
        result = torch.sparse.mm(matrix, x).sin()
        matrix.mul_(3)
        return result

    assert_repaired(recording, program, order=1)


def test_a_hook_that_keeps_the_tensor_itself(recording):
    program = overwriting(lambda tensor: tensor.mul_(3))
    hooks = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda kept: kept)

    def hooked(x):
        with hooks:
            return program(x)

    (finding,) = assert_repaired(recording, hooked, reference=overwriting(lambda tensor: None))
    assert finding["kind"] == "silent"


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_input_of_a_checkpoint(reentrant, recording):
    def program(x):
        hidden = x * 2
        result = checkpoint(lambda h: h.sin().exp(), hidden, use_reentrant=reentrant)
        hidden.add_(1)
        return result

    x = leaf(4)
    with recording:
        program(x).sum().backward()
    torch.testing.assert_close(x.grad, torch.autograd.grad((x * 2).sin().exp().sum(), x)[0])
    assert only_finding(recording)["repaired"]


def test_a_node_that_uses_its_save_as_scratch_spoils_no_other_read(recording):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, gradient):
            return ctx.saved_tensors[0].mul_(2) * gradient

    def program(x):
        hidden = x * 2
        result = hidden.sin() + Square.apply(hidden)
        hidden.zero_()
        return result

    assert_repaired(recording, program, order=1)


def test_a_write_beside_the_save_needs_no_copy_until_one_hits_it(recording):
    def filling(last):
        def program(x):
            rows, total = torch.zeros(40, 4), 0
            for row in range(40):
                rows[row] = x[row % 4] * row
                total = total + rows[row].sin()
            last(rows)
            return total

        return program

    assert {each["repair_bytes"] for each in assert_repaired(recording, filling(lambda rows: None))} == {0}
    assert counters(recording)["copies"] == 0
    assert_repaired(recording, filling(lambda rows: rows.data.zero_()))


@pytest.mark.parametrize("move", [torch.Tensor.set_, torch.Tensor.data.__set__])
def test_a_view_of_memory_that_the_written_tensor_has_left(move, recording):
    def program(x, memory=torch.clone, write=torch.Tensor.zero_):
        weight = torch.rand(4, 4)
        result = (x @ weight.t()).sin()
        move(weight, memory(weight))
        write(weight)
        return result

    assert {each["repair_bytes"] for each in assert_repaired(recording, program)} == {0}
    for write in (torch.Tensor.zero_, double_):
        with recording, pytest.raises(RuntimeError, match=REFUSED):
            derivatives(lambda x, write=write: program(x, lambda old: torch.from_numpy(old.numpy()), write))


def test_statistics_that_backward_ignores_need_no_copy(recording):
    def program(x):
        norm = nn.BatchNorm1d(4)
        result = norm(x).sin()
        norm.running_mean.add_(1)
        return result

    assert [each["repair_bytes"] for each in assert_repaired(recording, program)] == [0]


def test_the_report_tells_the_memory_and_columns_take_no_more_than_their_own(recording):
    with recording:
        buffer = torch.ones(1024, 64)
        loss = (buffer[:, 3] * leaf(1024)).sum()
        buffer.zero_()
        loss.backward()
    assert (only_finding(recording)["repair_bytes"], only_finding(recording)["unrepaired"]) == (4096, [])
    text = " ".join(str(recording.report()).split())
    assert "Repaired: backward got the saved values, from a copy of 4.0 KiB." in text
    assert "another error" not in text


def test_a_graph_is_followed_between_recordings(recording):
    x = leaf(4)
    with recording:
        result = x.exp()
    result.detach().add_(1)
    with recording:
        result.sum().backward()
    assert torch.equal(x.grad, x.exp())


def test_a_healthy_step_copies_nothing(recording):
    def program():
        model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Linear(8, 1))
        return train(model, lambda model: model(torch.randn(5, 4)).mean() + model(torch.randn(5, 4)).mean())

    assert_unchanged(recording, program)


def test_values_that_were_put_back_leave_backward_the_tensor_itself(recording):
    class Check(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            assert ctx.saved_tensors[0] is x
            return gradient

    x = leaf(4)
    with recording:
        loss = Check.apply(x).sum()
        x.data.neg_().neg_()
        loss.backward()
    assert results(recording)["findings"] == []


def test_without_the_option_nothing_is_repaired_also_after_a_recording_that_had_it(recording, tmp_path):
    program = overwriting(lambda tensor: tensor.add_(1))
    assert_repaired(recording, program)
    with torch_vprof.record(tmp_path / "plain.bin") as plain, pytest.raises(RuntimeError, match=REFUSED):
        derivatives(program)
    finding = only_finding(plain)
    assert (finding["repaired"], finding["repair_bytes"], finding["unrepaired"]) == (False, None, [])
    assert "epair" not in str(plain.report()).replace(str(tmp_path), "").replace("test_repairing", "")


def raw_then_seen(tensor):
    tensor.detach().numpy()[:] += 1
    tensor.add_(1)


def free_and_refill(tensor):
    tensor.untyped_storage().resize_(0).resize_(64)
    tensor.detach().fill_(1)


DECLINED = {
    "mark_dirty after a raw write": (lambda tensor: Double.apply(tensor, True), "unseen_write"),
    "increment_version": (torch.autograd.graph.increment_version, "unseen_write"),
    "seen write after a raw one": (raw_then_seen, "unseen_write"),
    "out into an empty view": (lambda tensor: torch.ones(4, 4, out=tensor.detach()[:0]), "unseen_write"),
    "set_": (lambda tensor: tensor.set_(torch.ones(4, 4)), "displaced"),
    "freed": (free_and_refill, "displaced"),
}


@pytest.mark.parametrize("name", DECLINED)
def test_pytorch_raises_where_there_is_no_sound_copy(name, recording):
    write, reason = DECLINED[name]
    with recording, pytest.raises(RuntimeError, match=REFUSED):
        derivatives(overwriting(write))
    finding = only_finding(recording)
    assert (finding["repaired"], finding["raised"], finding["unrepaired"]) == (False, True, [reason])
    assert "Not repaired: " in str(recording.report())


def test_a_line_that_a_raw_writer_has_spoiled_is_not_repaired_between_audits(recording):
    with recording:
        for _ in range(12):
            with pytest.raises(RuntimeError, match=REFUSED):
                derivatives(overwriting(raw_then_seen))


def test_a_fingerprint_shows_a_raw_write_before_the_copy(tmp_path):
    recording = torch_vprof.record(tmp_path / "trace.bin", repair=True, deep=True, audit=False)
    assert_repaired(recording, overwriting(lambda tensor: tensor.t().add_(1)))
    with recording, pytest.raises(RuntimeError, match=REFUSED):
        derivatives(overwriting(raw_then_seen))


def test_a_save_that_has_lost_its_history_is_declined(recording):
    with recording, pytest.raises(RuntimeError, match="detached in-place"):
        derivatives(overwriting(lambda tensor: tensor.detach_().add_(1)))
    assert not only_finding(recording)["repaired"]


def test_a_wrapper_is_declined(recording):
    with recording, pytest.raises(RuntimeError, match=REFUSED):
        overwriting(lambda tensor: tensor.add_(1))(
            TwoTensor(torch.ones(4), torch.ones(4)).requires_grad_()
        ).sum().backward()
    assert only_finding(recording)["unrepaired"] == ["opaque_tensor"]


def test_a_save_from_before_the_option_is_declined(recording, tmp_path):
    with torch_vprof.record(tmp_path / "outer.bin"):
        result = leaf(4).exp()
        result.data.add_(1)
        with recording, pytest.raises(RuntimeError, match=REFUSED):
            result.add_(1).sum().backward()
    assert only_finding(recording)["unrepaired"] == ["saved_earlier"]


BUDGETS = """
import torch
for size in (100, 1000):
    x = torch.ones(size, requires_grad=True)
    leaked = []
    for _ in range(10):
        leaked.append(x.exp())
        leaked[-1].data.zero_()
        x.grad = None
        result = x.exp()
        result.data.zero_()
        result.sum().backward()
        print(size, x.grad[0].item() > 2)
"""


def test_leaked_copies_give_way_and_a_save_beyond_the_budget_is_declined(tmp_path, monkeypatch):
    monkeypatch.setenv("VPROF_REPAIR_BUDGET", "2K")
    done = warm.vprof_run(tmp_path, script(tmp_path, BUDGETS), options=["--repair"])
    assert done.stdout.splitlines() == ["100 True"] * 10 + ["1000 False"] * 10, done.stderr
    report = torch_vprof.analyze(tmp_path / "trace.bin")
    (finding,) = report.to_dict()["findings"]
    assert (finding["repaired"], finding["repair_bytes"], finding["unrepaired"]) == (False, 400, ["budget"])
    assert "Not repaired every time" in str(report)


def test_a_repair_is_a_finding_also_with_no_room_for_a_snapshot(tmp_path, monkeypatch):
    monkeypatch.setenv("VPROF_COPY_BUDGET", "0")
    done = warm.vprof_run(tmp_path, script(tmp_path, BUDGETS), options=["--repair"])
    assert "False" not in done.stdout and done.returncode == 0, done.stderr
    (finding,) = torch_vprof.analyze(tmp_path / "trace.bin").to_dict()["findings"]
    assert (finding["kind"], finding["repaired"], finding["count"]) == ("silent", True, 20)


RANKS = """
import torch, torch.distributed as dist
from torch import nn
dist.init_process_group("gloo")
rank = dist.get_rank()
for write in [
    lambda t: dist.all_reduce(t),
    lambda t: dist.all_reduce(t, async_op=True).wait(),
    lambda t: dist.broadcast(t, 0),
    lambda t: dist.all_gather([t, torch.ones(2)], torch.full((2,), 7.0)),
    lambda t: dist.all_gather_into_tensor(t, torch.full((1,), 7.0), async_op=True).wait(),
    lambda t: dist.reduce_scatter_tensor(t, torch.ones(4), async_op=True).wait(),
    lambda t: dist.recv(t, 0) if rank else dist.send(t, 1),
]:
    x, saved = torch.ones(2, requires_grad=True), torch.full((2,), rank + 1.0)
    loss = (x * saved).sum()
    write(saved)
    loss.backward()
    assert x.grad.tolist() == [rank + 1.0] * 2

# DDP's second forward overwrites the statistics that this rank's first has used.
model = nn.parallel.DistributedDataParallel(nn.BatchNorm1d(2).eval())
x = torch.ones(3, 2, requires_grad=True)
model(x).sum().backward()
model.require_forward_param_sync = False
model.module.running_var.fill_(4.0 ** rank)
x.grad = None
(model(x) + model(torch.ones(3, 2))).sum().backward()
assert torch.allclose(x.grad, torch.tensor(0.5 ** rank)), x.grad
del model
dist.barrier()
dist.destroy_process_group()
"""


def test_collectives_and_the_broadcast_of_buffers(tmp_path):
    done = warm.vprof_run(tmp_path, script(tmp_path, RANKS), output="traces", options=["--repair"], ranks=2)
    assert done.returncode == 0, done.stderr
    findings = torch_vprof.analyze(tmp_path / "traces").to_dict()["findings"]
    assert all(finding["repaired"] for finding in findings)
    assert sorted(finding["cause"] for finding in findings) == ["collective"] * 7 + ["ddp_buffer_broadcast"]


class FusedAccumulation(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        weight.main_grad = weight.main_grad + gradient * x
        return gradient * weight, None


class SetsGradient(FusedAccumulation):
    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        weight.grad = gradient * x
        return gradient * weight, None


@pytest.mark.parametrize("function", [FusedAccumulation, SetsGradient])
def test_a_function_that_accumulates_by_itself_loses_nothing(function, recording):
    x, weight = leaf(3), leaf(3)
    weight.main_grad = torch.zeros(3)
    with recording:
        result = function.apply(x, weight)
        weight.data.mul_(2)
        result.sum().backward()
    assert torch.equal(weight.main_grad if function is FusedAccumulation else weight.grad, x)
    assert only_finding(recording)["repaired"] and torch.equal(x.grad, leaf(3))
