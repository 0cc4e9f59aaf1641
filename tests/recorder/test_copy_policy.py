"""Healthy programs that overwrite live saves get few copies, and a fault among them is still found."""

import copy
import sys

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_vprof
from support.processes import analyze_json, run, script
from support.tags import counters, only_finding, pairs

MIB = 1 << 20


def mlp(width=8):
    return nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width))


def times(saved):
    return (torch.ones((), requires_grad=True) * saved).sum()


def unread_rollout(model, log):
    log[:] = [model(state) for state in torch.ones(20, 8)]
    model(torch.ones(8)).sum().backward()
    torch.optim.SGD(model.parameters(), lr=1e-3).step()


def kept_metric(model, log):
    model(torch.ones(8)).sum().backward()
    torch.optim.SGD(model.parameters(), lr=1e-6, fused=True).step()
    log.append(model(torch.ones(8)).sum())


def assigned_teacher(model, log):
    log.append(times(model[0].bias))
    model[0].bias.data = model[0].bias.data + 1
    times(torch.ones(1)).backward()


def retained_checkpoint(model, log):
    log[:] = [checkpoint(model, torch.ones(8, requires_grad=True), use_reentrant=True).sum()]
    log[0].backward(retain_graph=True)
    torch.optim.SGD(model.parameters(), lr=1e-6).step()


@pytest.mark.parametrize("step", [unread_rollout, kept_metric, assigned_teacher, retained_checkpoint])
def test_copies_that_backward_never_reads_stop(step, recording):
    model, log, copies = mlp(), [], []
    with recording:
        for steps in (12, 120):
            for _ in range(steps):
                step(model, log)
            copies.append(counters(recording)["copies"])
    assert 0 < copies[0] == copies[1] <= 8
    assert (pairs(recording), counters(recording)["unchecked"]) == (set(), 0)


@pytest.mark.parametrize(("leaks", "elements"), [(100, 1000), (100, 100_000), (400, 100_000)])
def test_a_fault_is_found_beside_a_leak(leaks, elements, recording):
    model, log = mlp(256), []
    with recording:
        for _ in range(leaks):
            log.append(model(torch.ones(256)).sum())
            model[2].weight.data.add_(1e-3)
        saved = torch.ones(elements)
        loss = times(saved)
        saved.data.add_(1)
        loss.backward()
    assert only_finding(recording)["values"]["changed"] == elements


def test_a_fault_that_went_unchecked_is_checked_the_next_time(recording):
    with recording:
        for step in range(100):
            saved = torch.ones(3)
            loss = times(saved)
            saved.data.add_(1)
            (loss if step % 30 == 29 else times(torch.ones(1))).backward()
    assert (only_finding(recording)["count"], counters(recording)["unchecked"]) == (2, 1)


def test_a_leaked_save_still_has_its_conflict_blamed(recording):
    with pytest.raises(RuntimeError), recording:
        saved, losses = torch.ones(3), []
        for _ in range(30):
            losses.append(times(saved))
            saved.data.add_(1)
            times(torch.ones(1)).backward()
        saved.mul_(2)  # [bump]
        losses[20].backward()
    assert [pair[::2] for pair in pairs(recording)] == [("conflict", "bump")]


def bump_and_restore(tensor, steps):
    """As DDP and FSDP2 do at each step."""
    for _ in range(steps):
        with torch.autograd._unsafe_preserve_version_counter(tensor):
            torch.autograd.graph.increment_version(tensor)
        times(torch.ones(1)).backward()


@pytest.mark.parametrize(("restored", "blamed"), [(63, "bump"), (64, None), (200, None)])
def test_a_leaked_save_whose_version_keeps_being_restored_is_let_go(restored, blamed, recording):
    """Bumps no longer visit it, which shows in that its conflict has no writer. A younger save keeps one."""
    weight = torch.ones(3)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"), recording:
        leaked = torch.ones((), requires_grad=True) * weight  # [leaked]
        bump_and_restore(weight, restored - 2)
        young = torch.ones((), requires_grad=True) * weight  # [young]
        bump_and_restore(weight, 2)
        weight.mul_(2)  # [bump]
        (leaked + young).sum().backward()
    assert pairs(recording) == {("conflict", "leaked", blamed), ("conflict", "young", "bump")}


def test_a_change_to_a_save_that_was_let_go_counts_as_unchecked(unaudited):
    weight = torch.ones(3)
    with unaudited:
        leaked = times(weight)
        bump_and_restore(weight, 100)
        weight.data.mul_(2)
        leaked.backward()
    assert (pairs(unaudited), counters(unaudited)["unchecked"]) == (set(), 1)


def test_saves_of_the_same_elements_share_one_copy(recording):
    weight = torch.ones(100, 100)
    with recording:
        loss = sum(times(weight.t()) for _ in range(50))
        weight.data.add_(1)
        loss.backward()
    assert (counters(recording)["copies"], only_finding(recording)["count"]) == (1, 50)


def test_a_buffer_that_is_refilled_is_checked_ever_more_rarely_until_a_refill_is_wrong(recording):
    buffer = torch.zeros(16)
    with recording:
        for step in range(200):
            buffer.data.fill_(1)
            loss = times(buffer)
            buffer.data.fill_(2)  # [next]
            buffer.data.fill_(1 if step < 120 else 3)
            loss.backward()
            if step == 119:
                healthy = counters(recording)
    assert healthy["copies"] <= 8 and healthy["unchecked"] == 120 - healthy["copies"]
    assert [pair[::2] for pair in pairs(recording)] == [("silent", "next")]
    assert only_finding(recording)["last_step"] == 199


def test_only_the_rows_near_a_write_are_copied(recording):
    model = mlp()
    model.register_buffer("bank", torch.zeros(100_000, 8))
    with recording:
        output = checkpoint(model, torch.ones(32, 8, requires_grad=True), use_reentrant=True)
        model.bank[5000:5032] = output.detach()
        output.sum().backward()
    assert 0 < counters(recording)["copied_bytes"] < 50_000


@pytest.mark.parametrize("shape", [(20 * MIB,), (2, 10 * MIB)], ids=str)
def test_a_part_of_a_huge_save_finds_a_change_and_cannot_clear_it(shape, recording):
    saved = torch.ones(shape)
    with recording:
        loss = times(saved)
        saved.data.mul_(1)
        loss.backward()
        assert (pairs(recording), counters(recording)["unchecked"]) == (set(), 1)
        assert counters(recording)["copied_bytes"] <= 40 * MIB
        loss = times(saved)
        saved.data.mul_(2)
        loss.backward()
    values = only_finding(recording)["values"]
    assert values["changed"] == values["elements"] < saved.numel() and values["relative"] == pytest.approx(1)
    assert "compared elements" in " ".join(str(recording.report()).split())


def test_an_expanded_save_is_copied_once(recording):
    row = torch.ones(100)
    with recording:
        loss = times(row.expand(1000, 100))
        row.data[:2] = 0
        loss.backward()
    assert (counters(recording)["copied_bytes"], only_finding(recording)["values"]["changed"]) == (500, 2000)


LIMITED = """
    import resource, torch, torch_vprof

    class Keep(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x, saved: ctx.save_for_backward(saved) or x.clone())
        backward = staticmethod(lambda ctx, gradient: (ctx.saved_tensors[0].data_ptr() and gradient, None))

    def step(saved, write):
        loss = Keep.apply(torch.ones((), requires_grad=True), saved)
        write()
        torch.empty(40 << 20, dtype=torch.uint8)  # the program's own peak
        loss.backward()

    tensors = [torch.ones(4 << 20, dtype=dtype) for dtype in (torch.bool, torch.bfloat16, torch.float32) * 3]
    row = torch.ones(1 << 18)
    with torch_vprof.record(deep=True):
        step(row, lambda: None)
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (80 << 20), resource.RLIM_INFINITY))
        step(row.expand(1024, -1), lambda: row.numpy().fill(2))
        kept = [Keep.apply(torch.ones((), requires_grad=True), tensor) for tensor in tensors]
        for tensor in tensors:
            step(tensor, lambda: tensor.data.zero_())
"""


def test_a_job_near_its_limit_of_memory_finishes_and_has_its_findings(tmp_path):
    result = run([sys.executable, script(tmp_path, LIMITED)], tmp_path)
    assert result.returncode == 0, result.stderr
    assert all(line.startswith("torch_vprof: silent: ") for line in result.stderr.splitlines()), result.stderr
    assert sum(finding["count"] for finding in analyze_json(tmp_path, "trace.bin")["findings"]) == 10


def test_models_that_are_made_at_every_step_keep_their_names(tmp_path):
    outer = nn.Sequential(mlp())
    with torch_vprof.record(tmp_path / "trace.bin") as recording:
        for _ in range(300):
            duplicate = copy.deepcopy(outer)
            loss = duplicate(torch.ones(8)).sum()
        duplicate[0][2].weight.data.add_(1)
        loss.backward()
    finding = only_finding(recording)
    assert (finding["tensors"][0]["name"], finding["saved"]["modules"]) == ("0.2.weight", ["0.2"])


def test_a_module_without_a_name_takes_that_of_each_caller(recording):
    class Layer(nn.Linear):
        def forward(self, x):
            return loose[0](x)

    model = nn.Sequential(Layer(1, 1), Layer(1, 1))
    with pytest.raises(RuntimeError), recording:
        loose = [nn.Tanh()]
        model(torch.ones(1, requires_grad=True))
        loose = [nn.Tanh()]
        model(torch.ones(1, requires_grad=True)).add_(1).backward()
    assert only_finding(recording)["saved"]["modules"] == ["1"]
