"""What comes from the ring: events, the profile and a tensor's history."""

import shutil
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_vprof
from support.farm_programs import STEPS, line
from support.jobs import cli, cli_json, traces


def test_events_tell_the_story_of_a_conflict():
    report = torch_vprof.analyze(traces("crash"))
    events = report.events(rank=3)
    assert list(events.event) == list(range(report.ranks.set_index("rank").events[3]))
    assert not events.attrs["partial"]
    last = events[events.step == STEPS]
    save, write = (last[last.line == line(tag)].iloc[0] for tag in ("saved", "write"))
    assert (save.kind, save.version, save.value, save.device) == ("save", 0, 16, "cpu")
    write = last[(last.kind == "write") & (last.line == write.line)].iloc[0]
    assert (write.op, write.version, write.storage, write.bumped) == ("aten::add_", 1, save.storage, True)
    assert list(last[last.kind == "overwrite"].saved_line) == [line("saved")]
    assert list(events[events.kind == "backward_end"].raised) == [False] * STEPS + [True]
    assert set(report.events()["rank"]) == {0}
    with pytest.raises(torch_vprof.TraceError, match="rank 2"):
        report.events(rank=2)


def test_writes_are_counted_by_line():
    writes = torch_vprof.analyze(traces("healthy.bin")).writes
    (row,) = writes[writes.line == line("update")].to_dict("records")
    parameters = 8 * 16 + 16 + 16 * 4 + 4
    assert (row["op"], row["count"], row["bytes"]) == ("aten::sub_", 4 * STEPS, 4 * parameters * STEPS)
    assert not row["partial"]


def test_a_storage_saved_three_times_counts_once():
    saves = torch_vprof.analyze(traces("near_miss.bin")).saves
    row = saves[saves.line == line("shared storage")]
    assert row[["count", "bytes"]].values.tolist() == [[3 * STEPS, 1024 * STEPS]]


def test_saves_are_split_by_module():
    saves = torch_vprof.analyze(traces("healthy.bin")).saves.set_index("module")
    assert saves.bytes["1"] == 2 * 16 * 4 * STEPS
    assert saves.bytes["2"] == saves.parameter_bytes["2"] == 16 * 4 * 4 * STEPS


def test_a_near_miss_is_an_overwrite_that_nothing_read():
    misses = torch_vprof.analyze(traces("near_miss.bin")).near_misses
    assert misses[["saved_line", "write_line", "write_op", "count"]].values.tolist() == [
        [line("near saved"), line("near write"), "aten::mul_", STEPS]
    ]


@pytest.mark.parametrize("name", ["healthy.bin", "mixed.bin", "several_conflicts.bin"])
def test_findings_and_healthy_steps_are_no_near_misses(name):
    assert torch_vprof.analyze(traces(name)).near_misses.empty


def test_stats_sums_the_ranks_and_json_keeps_them_apart():
    result = cli("stats", traces("staggered"))
    assert result.exit_code == 0
    (row,) = (text for text in result.stdout.splitlines() if "aten::sub_" in text)
    assert (row.split()[0], row.split()[-1]) == (str(3 * 4 * STEPS), "0-2")
    assert f"farm_programs.py:{line('update')}" in row
    assert max(map(len, result.stdout.splitlines())) <= 80
    assert "no longer covers" not in result.stdout
    writes = cli_json("stats", traces("staggered"))["writes"]
    assert [row["rank"] for row in writes if row["op"] == "aten::sub_"] == [0, 1, 2]


def test_history_follows_one_parameter():
    history = torch_vprof.analyze(traces("staggered")).history("2.weight", rank=1)
    assert list(history.kind) == ["save", "read", "write"] * STEPS
    assert list(history.version - history.version[0]) == [0, 0, 1, 1, 1, 2, 2, 2, 3]
    assert (history.line.iloc[-1], set(history["rank"])) == (line("update"), {1})
    path = traces("healthy.bin")
    assert cli("history", "2.weight", path).stdout == cli("history", path, "2.weight").stdout
    assert cli("history", "2.weight", path).stdout.count("aten::sub_") == STEPS
    assert len(cli_json("history", "2.weight", path)["history"]) == len(history)


@pytest.mark.parametrize("name", ["weight", "2.wieght"])
def test_history_offers_names_for_one_that_does_not_fit(name):
    result = cli("history", name, traces("healthy.bin"))
    assert result.exit_code == 2
    assert "2.weight" in result.stderr


@pytest.mark.parametrize("name", ["wrapped.bin", "wrapped_killed.bin"])
def test_everything_says_when_the_ring_has_turned(name):
    report = torch_vprof.analyze(traces(name))
    (trace,) = report.to_dict()["ranks"]
    events = report.events()
    assert trace["overwritten"] > 0
    assert list(events.event) == list(range(trace["overwritten"], trace["events"]))
    assert events.attrs["partial"]
    assert report.writes.partial.all() and report.saves.partial.all()
    assert report.history("2.weight").partial.all()
    assert report.coverage.first_step_held.item() == events.step.min() > 0
    assert "no longer covers" in cli("stats", traces(name)).stdout
    assert "no longer covers" in cli("history", "2.weight", traces(name)).stdout
    assert report.findings.first_step.item() == 0


def test_a_replaced_file_is_not_taken_for_the_one_analysed(tmp_path):
    report = torch_vprof.analyze(shutil.copy(traces("mixed.bin"), tmp_path / "trace.bin"))
    shutil.copy(traces("healthy.bin"), tmp_path / "trace.bin")
    for read in (report.events, lambda: report.writes, lambda: report.history("2.weight")):
        with pytest.raises(torch_vprof.TraceError, match="replaced"):
            read()


def test_a_parameter_that_no_module_holds(recording, tmp_path):
    model, scale = torch.nn.Linear(3, 2), torch.nn.Parameter(torch.ones(2))
    with recording:
        loss = (model(torch.ones(3, requires_grad=True)) * scale).sum()
        loss.backward(retain_graph=True)
        torch.optim.SGD([scale, *model.parameters()]).step()
    report = recording.report()
    assert set(report.events().tensor.dropna()) == {"weight", "bias"}
    assert set(report.history("weight").kind) == {"save", "read", "write"}
    for command in (["stats"], ["history", "weight"], ["analyze"]):
        result = cli(*command, tmp_path / "trace.bin")
        assert result.exit_code == 0 and "damaged" not in result.output
    assert "try bias, weight" in cli("history", "scale", tmp_path / "trace.bin").output


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_the_bytes_of_a_step_are_those_that_stay_alive(recording, tmp_path, reentrant):
    """Each block saves its own output, which a checkpoint drops and the next one keeps."""
    blocks = [nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 8), nn.ReLU()) for _ in range(3)]
    alive, storages = [], []
    for layer in (layer for block in blocks for layer in block):
        layer.register_forward_hook(lambda _, __, y: storages.append(weakref.ref(y.untyped_storage())))
    with recording:
        for rows in (16, 16, 64):
            x = torch.randn(rows, 8, requires_grad=True)
            storages[:] = [weakref.ref(x.untyped_storage())]
            for block in blocks:
                x = block(x) if reentrant is None else checkpoint(block, x, use_reentrant=reentrant)
            x = x.sum()
            alive.append(sum(storage().nbytes() for storage in storages if storage() is not None))
            x.backward()
    report = recording.report()
    steps = report.saves_by_step
    assert list(steps.bytes - steps.parameter_bytes) == alive
    assert (steps.hooked_bytes.any(), steps.backward_bytes.any()) == (
        reentrant is False,
        reentrant is not None,
    )
    assert report.saves.bytes.sum() == steps.bytes.sum()
    text = cli("stats", tmp_path / "trace.bin").stdout
    assert [row.split()[-1] for row in text.split("\n\n")[2].splitlines()[2:]] == ["2", "0-1"]
    assert ("does not tell what became" in text) == (reentrant is not None)


def test_a_step_of_which_the_ring_has_only_the_end_is_left_out():
    report = torch_vprof.analyze(traces("wrapped.bin"))
    assert report.saves_by_step.step.min() == report.coverage.first_step_held.item() + 1


def test_history_keeps_two_models_apart_and_folds_what_repeats(recording, tmp_path):
    generator, critic = (nn.Sequential(nn.Linear(2, 2)) for _ in range(2))
    with recording:
        for step in range(100):
            critic(generator(torch.ones(2, requires_grad=True))).sum().backward()
            torch.optim.SGD(critic.parameters()).step()
            if step == 50:
                torch.optim.SGD(generator.parameters()).step()
    history = recording.report().history("0.weight")
    assert list(history[history.kind == "write"].groupby("storage", sort=False).size()) == [100, 1]
    text = cli("history", "0.weight", tmp_path / "trace.bin").stdout
    _, first, second = text.split("\n\n")
    assert first.startswith("rank 0, storage 1 of 2") and second.startswith("rank 0, storage 2 of 2")
    assert [row.split()[0] for row in first.splitlines() if "aten::" in row] == ["51"]
    assert "1-50 " in first and "2-99 " in second and len(text.splitlines()) < 30


def test_ranks_with_the_same_history_share_a_table():
    _, table = cli("history", "2.weight", traces("staggered")).stdout.split("\n\n")
    assert table.startswith("ranks 0-2\n")
