"""A report says what ran, what it could not check, and which errors it does not explain."""

import re
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import torch_vprof
from support import warm
from support.inprocess import as_rank, gate, job_of, record_job, record_trace
from support.jobs import cli
from support.processes import script, vprof
from support.tags import tags_at
from torch_vprof.reports.data.json import job_to_dict
from torch_vprof.reports.prose.blind_spots import REASONS
from torch_vprof.reports.terminal.text import render
from torch_vprof.trace.model import BlindSpot
from torch_vprof.trace.reader import read_trace

ROOT = Path(__file__).parents[2]


def flat(text):
    return " ".join(str(text).split())


def sparse():
    weight = torch.ones(3, 3, requires_grad=True)
    torch.sparse.mm(torch.eye(3).to_sparse(), weight).sum().backward()  # [opaque_tensor]


def test_a_healthy_run_says_what_ran_and_what_was_checked(recording, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["a b.py", "--name"])
    with recording:
        for _ in range(20):
            gate().sum().backward()
            torch.zeros(2).add_(1)
    report = recording.report()
    (rank,) = report.to_dict()["ranks"]
    assert (rank["saves"], report.to_dict()["blind_spots"]) == (20, [])
    assert rank["writes"] == (report.events().kind == "write").sum() >= 20
    assert 0 < rank["audited_steps"] < 20
    counts = ["saves", "writes", "audited_steps"]
    assert report.ranks[counts].values.tolist() == [[rank[count] for count in counts]]
    text = flat(report)
    assert text.startswith("No findings in 1 rank, 20 steps ran ")
    assert f"`'a b.py'` on {rank['host']}, with torch {torch.__version__}, started 2" in text
    assert f"20 saves and {rank['writes']} writes; {rank['audited_steps']} of 20 steps audited" in text


def test_the_steps_of_the_title_are_those_that_audits_count(tmp_path):
    trace = record_trace(tmp_path, lambda: [gate().sum().backward() for _ in range(20)])
    text = flat(render(job_of([as_rank(trace, rank, 2, audited_steps=7 + rank) for rank in range(2)])))
    assert "2 ranks, 20 steps" in text and "in 2 traces; 7-8 of 20 steps audited in each" in text


def test_audits_count_passes_where_the_program_marks_its_steps(recording):
    with recording:
        for _ in range(2):
            gate().sum().backward()
        recording.step()
    assert "2 of 2 backward passes audited" in flat(recording.report())


class KeepsOnContext(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.table = torch.ones(8, 3)
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.table[0, 0]


class RunsAPass(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            gate().sum().backward()  # [nested_backward]
        return gradient


def unaudited():
    torch.ones(2, requires_grad=True).exp().sum().backward()  # [not_audited]


def on_context():
    result = KeepsOnContext.apply(gate())  # [context_tensor]
    result.grad_fn.table.numpy()[0] = 2
    result.sum().backward()


def replaced():
    x = torch.ones(3)
    loss = (torch.ones(3, requires_grad=True) * x).sum()  # [data_replaced]
    x.data = torch.ones(1)
    loss.backward()


def no_longer_expanded():
    x = torch.ones(3).expand(2, 3)
    loss = (torch.ones(2, 3, requires_grad=True) * x).sum()  # [data_replaced]
    x.data = x * 5
    loss.backward()


def refilled():
    x = torch.ones(3)
    loss = (torch.ones(3, requires_grad=True) * x).sum()  # [refilled_storage]
    x.untyped_storage().resize_(0)
    x.untyped_storage().resize_(12)
    x.data.fill_(1.001)
    loss.backward()


@pytest.mark.parametrize(
    ("reason", "program", "options"),
    [
        ("opaque_tensor", sparse, {}),
        ("not_audited", unaudited, {"audit": False}),
        ("context_tensor", on_context, {}),
        ("nested_backward", lambda: RunsAPass.apply(gate()).sum().backward(), {}),
        ("data_replaced", replaced, {}),
        ("data_replaced", no_longer_expanded, {}),
        ("data_replaced", no_longer_expanded, {"deep": True}),
        ("refilled_storage", refilled, {}),
    ],
)
def test_a_blind_spot_has_its_line_in_every_format(reason, program, options, tmp_path):
    path = record_job(tmp_path, program, **options).traces[0].path
    report = torch_vprof.analyze(path)
    (spot,) = report.to_dict()["blind_spots"]
    assert (spot["reason"], spot["count"], spot["ranks"]) == (reason, 1, [0])
    assert tags_at(spot, __file__) == [reason]
    (row,) = report.blind_spots.to_dict("records")
    assert row == {**spot, "file": __file__, "line": row["line"]}
    for page in (flat(report), report._repr_html_()):
        assert f"{reason}, once on rank 0, first at" in page
        assert f"{Path(__file__).name}:{row['line']} in" in page
    assert cli("analyze", path).exit_code == 0


def test_a_save_from_before_the_recording_is_placed_at_the_backward_call(recording):
    loss = gate().sum()
    with recording:
        loss.backward()  # [call]
    (spot,) = recording.report().to_dict()["blind_spots"]
    assert (spot["reason"], tags_at(spot, __file__)) == ("saved_before_recording", ["call"])


def test_blind_spots_join_across_ranks_and_stand_beside_findings(tmp_path):
    blind = record_trace(tmp_path, lambda: (sparse(), sparse()))
    faulty = record_trace(tmp_path, lambda: gate().add_(1).sum().backward())
    newer = replace(faulty, blind_spots=(BlindSpot("\x1b[2Jnew", 1),))
    job = job_of([as_rank(trace, rank, 3) for rank, trace in enumerate([blind, newer, blind])])
    spots = [(spot["reason"], spot["count"], spot["ranks"]) for spot in job_to_dict(job)["blind_spots"]]
    assert spots == [("opaque_tensor", 4, [0, 2]), ("\x1b[2Jnew", 1, [1])]
    assert "opaque_tensor, 4 times on ranks 0, 2, first at" in flat(render(job))
    assert r"\x1b[2Jnew, once on rank 1, place unknown. A newer release" in flat(render(job))


def test_each_reason_of_the_recorder_is_worded_and_documented():
    source = (ROOT / "csrc/core/traces.cpp").read_text()
    reasons = re.findall(r'"(\w+)"', source.partition("kReasons[] = {")[2].partition("}")[0])
    assert sorted(reasons) == sorted(REASONS)
    limits = (ROOT / "docs/limits.md").read_text()
    assert [reason for reason in reasons if f"| `{reason}` |" not in limits] == []


@pytest.mark.parametrize(
    ("program", "why"), [(lambda: torch.ones(2).add_(1), "no save for backward"), (gate, "no backward pass")]
)
def test_a_run_that_recorded_nothing_does_not_look_healthy(program, why, tmp_path):
    path = record_job(tmp_path, program).traces[0].path
    report = torch_vprof.analyze(path)
    assert report.to_dict()["idle_ranks"] == [0]
    for page in (flat(report), report._repr_html_()):
        assert "Nothing was checked in 1 rank" in page and why in page and "No findings" not in page
    assert f"nothing was checked on rank 0: {why}" in cli("analyze", path, "--format", "csv").stderr


def test_one_idle_rank_among_busy_ones_is_named(tmp_path):
    traces = [record_trace(tmp_path, program) for program in (unaudited, gate)]
    text = flat(render(job_of([as_rank(trace, rank, 2) for rank, trace in enumerate(traces)])))
    assert text.startswith("No findings") and "idle rank 1: no backward pass was recorded" in text


def test_format_1_says_that_its_counts_are_unknown():
    report = torch_vprof.analyze(ROOT / "tests/trace/traces/format1.bin", ignore="train.py")
    assert "ran an unknown command on node1" in flat(report)
    assert "checked an unknown number of saves, writes and blind spots" in flat(report)
    (rank,) = report.to_dict()["ranks"]
    assert (rank["saves"], rank["writes"], rank["audited_steps"]) == (None, None, None)
    assert report.ranks.audited_steps.isna().all() and report.blind_spots.empty


def test_arguments_stay_out_of_the_trace_and_a_long_name_is_cut(tmp_path, monkeypatch):
    arguments = ["--header", "Authorization: Bearer s3cr3t", '{"k": "s3cr3t"}', "s3cr3t"]
    monkeypatch.setattr(sys, "argv", ["漢" * 5000 + ".py", *arguments])
    trace = record_trace(tmp_path, unaudited)
    assert b"s3cr3t" not in Path(trace.path).read_bytes()
    assert "漢漢" in trace.identity.command and len(trace.identity.command) < 240


def test_arguments_that_the_program_has_shifted_stay_out(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["--token=s3cr3t"])
    trace = record_trace(tmp_path, unaudited)
    assert b"s3cr3t" not in Path(trace.path).read_bytes()


def test_the_strings_of_a_program_on_the_command_line_stay_out(tmp_path):
    program = (
        "import torch; key = 'é s3cr3t'  # it's s3cr3t\n"
        'y = torch.ones(2, requires_grad=True).exp(); y.data.add_(len("""s3cr3t""")); y.sum().backward()'
    )
    result = vprof(tmp_path, "run", sys.executable, "-c", program)
    assert 'y.data.add_(len("""******"""))' in result.stderr
    assert read_trace(tmp_path / "trace.bin").identity.command == "python -c"
    assert b"s3cr3t" not in (tmp_path / "trace.bin").read_bytes()


TRAINS = "import torch\nSECRET = 's3cr3t'\n"
TRAINS += "x = torch.ones(2, requires_grad=True).exp()\nx.sum().backward(retain_graph=True)\n"
CONFLICT = "x.add_(1).sum().backward()"
UNEXPLAINED = "This tool does not explain that error"


def ended_by(tmp_path, ending):
    script(tmp_path, TRAINS + ending, "train.py")
    assert warm.vprof_run(tmp_path, "train.py").returncode
    return torch_vprof.analyze(tmp_path / "trace.bin")


@pytest.mark.parametrize(
    ("ending", "said"),
    [
        ("raise PermissionError(f'401 for https://hub.invalid/?t={SECRET}')", "PermissionError at "),
        ("assert False, SECRET", "AssertionError at "),
        ("class Odd(Exception):\n    __str__ = None\nraise Odd", "Odd at "),
        ("raise KeyError(SECRET * 10**6)", "KeyError at "),
        ("torch.device(SECRET)", "RuntimeError at "),
        ("raise RuntimeError(f'{SECRET}: out of memory, {SECRET}')", 'RuntimeError: "out of memory" at '),
        ("torch.ones(2, 3) @ torch.ones(2, 3)", ': "mat1 and mat2 shapes cannot be multiplied" at '),
        ("x.detach().sum().backward()", ': "does not require grad and does not have a grad_fn" at '),
    ],
)
def test_another_error_has_its_place_and_only_pytorchs_words(ending, said, tmp_path):
    report = ended_by(tmp_path, ending)
    text = flat(report)
    assert text.startswith("No findings in 1 rank, 1 step, but the run ended in an error")
    assert said in text and f"{UNEXPLAINED}." in text
    line = (TRAINS + ending).count("\n") + 1
    assert report.to_dict()["ranks"][0]["error_place"] == f"{tmp_path / 'train.py'}:{line} in <module>"
    assert b"s3cr3t" not in (tmp_path / "trace.bin").read_bytes()


@pytest.mark.parametrize("ending", [CONFLICT, "raise KeyboardInterrupt"])
def test_the_error_of_a_finding_and_a_signal_need_no_such_words(ending, tmp_path):
    text = flat(ended_by(tmp_path, ending))
    assert "rank 0 ended with" in text and UNEXPLAINED not in text


def test_an_error_that_follows_a_caught_finding_is_not_taken_for_it(tmp_path):
    text = flat(ended_by(tmp_path, f"try:\n    {CONFLICT}\nexcept RuntimeError:\n    raise OSError('full')"))
    assert (
        "OSError at " in text
        and f"in <module>. {UNEXPLAINED}, but it may follow from one that a finding raised" in text
    )


def test_the_error_of_a_spawned_rank_has_its_place(tmp_path):
    program = """
    import torch
    HELPERS = 'Traceback (most recent call last):\\n  File "s3cr3t", line 1, in f\\nOSError: s3cr3t'
    def train(rank):
        torch.ones(2, requires_grad=True).exp().sum().backward()
        try:
            {}["first"]
        except KeyError:
            raise torch.linalg.LinAlgError(f"é\\n{HELPERS}")

    if __name__ == "__main__":
        torch.multiprocessing.spawn(train)
    """
    script(tmp_path, program, "train.py")
    assert warm.vprof_run(tmp_path, "train.py", output="traces").returncode
    (rank,) = torch_vprof.analyze(tmp_path / "traces").to_dict()["ranks"]
    assert (rank["error"], rank["message"]) == ("_LinAlgError", None)
    assert rank["error_place"] == f"{tmp_path / 'train.py'}:8 in train"
