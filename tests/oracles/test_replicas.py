"""Replicas that drift apart. A random job is judged by its final weights; the others by what they do."""

import json
import shutil

import pytest

import torch_vprof
from support import replica_jobs, warm
from support.jobs import cli, cli_json
from support.processes import CASES, script, vprof
from support.tags import assert_sound, tags_at
from torch_vprof.trace.reader import read_trace

JOBS = replica_jobs.__file__
NONE_COMPARED = "none were compared"
SEEDS = range(33, 55)
LIBRARIES = ["clean_trainer", "clean_lightning"]
CLEAN = [name for name in vars(replica_jobs) if name.startswith("clean_") and name not in LIBRARIES]
# The cause, the ranks, the tag of the line, and whether that is certain.
DRIFTS = {
    "hsdp_write": ("parameter_update", [3], "hsdp_write", True),
    "hsdp_loaded_on_one_rank": ("parameter_update", [2], "hsdp_loaded_on_one_rank", True),
    "hsdp_seeded_by_rank": ("unknown", [0, 1, 2, 3], None, False),
    "join_with_adam": ("optimizer_step", [0], "step", None),
    "healed_and_parted_again": ("parameter_update", [2], "healed_and_parted_again", True),
    "zero_with_a_frozen_layer_loaded": ("parameter_update", [1], "zero_with_a_frozen_layer_loaded", True),
    "twin_models": ("parameter_update", [1], "twin_models", True),
    "head_added": ("unreduced_gradient", [0, 1, 2, 3], "step", True),
    "head_replaced": ("unreduced_gradient", [0, 1, 2, 3], "step", False),
    "last_pass_not_synchronised": ("unreduced_gradient", [0, 1, 2, 3], "step", True),
    "noise_after_clipping": ("gradient_update", [0, 1, 2, 3], "noise_after_clipping", False),
    "reduced_by_hand_and_scaled": ("parameter_update", [2], "reduced_by_hand_and_scaled", False),
    "data_assigned": ("parameter_update", [0], "data_assigned", True),
    "rows_swapped": ("parameter_update", [2], "rows_swapped", True),
    "noise_after_each_step": ("parameter_update", [0, 1, 2, 3], "noise_after_each_step", True),
    "rates_differ_under_a_clamp": ("optimizer_step", [3], "step", True),
    "rates_differ_late_under_a_clamp": ("optimizer_step", [3], "step", False),
    "rates_differ_late_by_hand": ("parameter_update", [3], "rates_differ_late_by_hand", False),
    "transposed_on_one_rank": ("parameter_update", [1], "transposed_on_one_rank", False),
    "written_by_numpy": ("unknown", [1], None, False),
    "never_synchronised": ("unknown", [0, 1, 2, 3], None, False),
}
CAUSES = {
    **dict.fromkeys(["write", "data", "noise"], "parameter_update"),
    **dict.fromkeys(["skip", "rate"], "optimizer_step"),
    **dict.fromkeys(["no_sync", "bypass"], "unreduced_gradient"),
    "gradient": "gradient_update",
}


def launch(folder, names, ranks):
    job = warm.python(folder, JOBS, *names, ranks=ranks)
    assert job.returncode == 0 and "torch_vprof:" not in job.stderr, job.stderr
    return folder


@pytest.fixture(scope="module")
def named(tmp_path_factory):
    return launch(tmp_path_factory.mktemp("named"), [*CLEAN, *DRIFTS], 4)


@pytest.fixture(scope="module")
def seeded(tmp_path_factory):
    return launch(tmp_path_factory.mktemp("seeded"), SEEDS, 3)


def report_of(folder):
    return assert_sound(torch_vprof.analyze(folder).to_dict())


def assert_compared_and_clean(folder):
    report = report_of(folder)
    assert report["findings"] == []
    assert all(rank["replica_checks"] >= 3 for rank in report["ranks"])


# Each launch is one test, since the workers of xdist would each make their own.
def test_random_jobs_have_a_finding_exactly_where_their_weights_differ(seeded):
    for seed in SEEDS:
        job, report = replica_jobs.plan(seed, 3), report_of(seeded / str(seed))
        differs = any(json.loads((seeded / f"{seed}.json").read_text()))
        assert differs == (job.event in CAUSES) == bool(report["findings"]), (seed, job)
        assert all(rank["replica_checks"] >= 3 for rank in report["ranks"]), (seed, job)
        if not differs:
            continue
        (finding,) = report["findings"]
        assert finding["cause"] == CAUSES[job.event], (seed, job)
        assert job.event in tags_at(finding["write"], JOBS), (seed, job)
        assert tags_at(finding["saved"], JOBS) == (["forward"] if job.event == "bypass" else None), (
            seed,
            job,
        )
        odd = job.ranks if len(job.ranks) == 1 else [rank for rank in range(3) if rank not in job.ranks]
        assert finding["ranks"] == ([0, 1, 2] if job.event in ("no_sync", "bypass", "noise") else odd)
        agreed, passes = finding["replicas"]["last_agreed_step"] or 0, job.accumulation
        assert agreed // passes <= job.step <= finding["first_step"] // passes, (seed, job)


def test_named_jobs(named, tmp_path):
    for name in CLEAN:
        assert_compared_and_clean(named / name)
    for name, (cause, ranks, tag, certain) in DRIFTS.items():
        (finding,) = report_of(named / name)["findings"]
        found = finding["cause"], finding["ranks"], tags_at(finding["write"], JOBS)
        assert found == (cause, ranks, tag and [tag]), name
        assert certain in (None, finding["replicas"]["line_is_certain"]), name
    check_reports(named / "twin_models", named / "clean_hsdp")
    # Its last comparison does not count, since one rank has loaded other weights.
    assert "but not all of them after step " in flat(cli("analyze", named / "clean_loaded_after_training"))
    assert "not all of them" not in flat(cli("analyze", named / "clean_hsdp"))
    check_missing_ranks(named / "rows_swapped", tmp_path)


def flat(result):
    return " ".join(result.output.split())


def check_reports(faulty, healthy):
    text = flat(cli("analyze", faulty))
    assert "replica_drift: parameter 0.bias differs between the replicas on ranks 0-3" in text
    assert "more often on rank 1" in text and "The replicas last agreed at step" in text
    assert "0.bias differs" in cli("analyze", faulty, "--format", "html").output
    assert "traceEvents" in cli("analyze", faulty, "--format", "perfetto").output
    (row,) = torch_vprof.analyze(faulty).offenders.to_dict("records")
    assert (row["rank"], row["kind"], row["tensor"]) == (1, "replica_drift", "0.bias")
    assert cli_json("analyze", faulty, "--ignore", "twin_models")["suppressed"] == 1
    assert "; replicas compared" in flat(cli("analyze", healthy))
    assert NONE_COMPARED not in text + flat(cli("analyze", healthy))


def check_missing_ranks(faulty, folder):
    paths = {read_trace(path).identity.rank: path for path in faulty.iterdir()}
    shutil.copy(paths[0], folder)
    assert "a model's replicas were not compared" in flat(cli("analyze", folder))
    shutil.copy(paths[1], folder)
    assert_compared_and_clean(folder)


def test_trainer_and_lightning_are_compared_and_clean(tmp_path):
    pytest.importorskip("transformers"), pytest.importorskip("accelerate"), pytest.importorskip("lightning")
    launch(tmp_path, LIBRARIES, 2)
    for name in LIBRARIES:
        assert_compared_and_clean(tmp_path / name)


PROGRAM = """
    import json, torch, torch.distributed as dist, torch_vprof

    dist.init_process_group("gloo")
    rank = dist.get_rank()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def train(steps):
        for _ in range(steps):
            optimizer.zero_grad()
            model(torch.rand(3, 2) + rank).square().mean().backward()
            optimizer.step()
    {}
    del model
    dist.destroy_process_group()
"""


def program(folder, *lines):
    return script(folder, PROGRAM.format("\n    ".join(lines)))


def test_strict_fails_and_a_running_job_shows_it(tmp_path):
    body = PROGRAM.format(
        """model.module.bias.data.add_(rank)
    train(6)
    torch_vprof.record("traces").report()  # which flushes
    dist.barrier()
    if rank == 0:
        print(json.dumps(torch_vprof.analyze("traces").to_dict()), flush=True)
    dist.barrier()"""
    )
    # Forked ranks share one import of torch.
    meeting = f'"gloo", init_method="file://{tmp_path}/store", rank=rank, world_size=2'
    start = "import torch._dynamo\ntorch.multiprocessing.start_processes(main, nprocs=2, start_method='fork')"
    train = script(tmp_path, "def main(rank):" + body.replace('"gloo"', meeting) + start)
    job = vprof(tmp_path, "run", "--strict", "-o", "traces", train)
    assert job.returncode == 1 and "replica_drift" in job.stderr, job.stderr
    report = json.loads(job.stdout)
    assert [rank["status"] for rank in report["ranks"]] == ["running"] * 2
    assert [finding["kind"] for finding in report["findings"]] == ["replica_drift"]


@pytest.mark.parametrize(
    ("passes", "marks"), [(1, 0), (2, 3), (2, 2)], ids=["unmarked", "marked", "left early"]
)
def test_the_check_at_the_end_is_no_step(passes, marks, tmp_path):
    train = program(
        tmp_path,
        "for name, fault in ('last', 2), ('first', 0):",
        "    model = torch.nn.parallel.DistributedDataParallel(model.module)",
        "    with torch_vprof.record(name) as recording:",
        "        for step in range(3):",
        "            optimizer.param_groups[0]['lr'] = 0.01",
        f"            train({passes - 1})",
        "            optimizer.param_groups[0]['lr'] += 0.01 * rank * (step == fault)",
        "            train(1)",
        f"            if step < {marks}: recording.step()",
    )
    job = warm.python(tmp_path, train, ranks=2)
    assert job.returncode == 0, job.stderr
    # A step's comparison comes before its update, so the next step is the first to differ.
    for name, first in ("last", 2), ("first", 1):
        report = report_of(tmp_path / name)
        (finding,) = report["findings"]
        assert (finding["first_step"], finding["last_step"]) == (first, 2)
        assert finding["count"] == (3 - first) * len(finding["ranks"])
        assert [rank["steps"] for rank in report["ranks"]] == [marks or 3] * 2
    assert "and differed after step 2." in flat(cli("analyze", tmp_path / "last"))


def test_ranks_that_begin_to_record_apart_are_not_compared(tmp_path):
    train = program(tmp_path, "train(rank)", "with torch_vprof.record('traces'): train(12 - rank)")
    assert warm.python(tmp_path, train, ranks=2).returncode == 0
    assert report_of(tmp_path / "traces")["findings"] == []
    assert "were not compared" in flat(cli("analyze", tmp_path / "traces"))


def test_ranks_of_two_launches_are_not_compared(tmp_path):
    mixed = tmp_path / "mixed"
    mixed.mkdir()
    for rank in range(2):
        train = program(tmp_path, f"with torch_vprof.record('{rank}'): train(5)")
        assert warm.python(tmp_path, train, ranks=2, env={"SLURM_JOB_ID": "1"}).returncode == 0
        assert_compared_and_clean(tmp_path / str(rank))
        shutil.copy(next((tmp_path / str(rank)).glob(f"*rank{rank}*")), mixed)
    report = report_of(mixed)
    assert report["findings"] == [] and not any(rank["replica_checks"] for rank in report["ranks"])


def test_checks_thin_out_and_a_full_trace_says_so(tmp_path):
    train = program(
        tmp_path,
        "with torch_vprof.record('long'), torch_vprof.record('small', max_bytes=65536): train(600)",
    )
    assert warm.python(tmp_path, train, ranks=2, env={"VPROF_AUDIT_INTERVAL": "1"}).returncode == 0
    long, small = report_of(tmp_path / "long"), report_of(tmp_path / "small")
    assert 60 < long["ranks"][0]["replica_checks"] < 120
    assert small["findings"] == [] and "replica_room" in [spot["reason"] for spot in small["blind_spots"]]


def test_without_audits_the_report_says_so(tmp_path):
    case = CASES / "replicas" / "drift_wrapper_bypassed.py"
    assert warm.vprof_run(tmp_path, case, output="traces", options=["--no-audit"], ranks=2).returncode == 0
    assert "a model's replicas were not compared" in flat(cli("analyze", tmp_path / "traces"))
    assert NONE_COMPARED not in flat(cli("analyze", tmp_path / "traces"))


BY_HAND = """
    import torch, torch.distributed as dist, torch_vprof

    dist.init_process_group("gloo")
    model, last = torch.nn.Linear(2, 2), dist.new_group(range(dist.get_world_size())[-2:])

    def train(model, spoils=False):
        for _ in range(3):
            result = model(torch.rand(3, 2)).exp()
            result.data.mul_(1 + spoils)
            result.sum().backward()
            for parameter in model.parameters():
                dist.all_reduce(parameter.grad)

    with torch_vprof.record("healthy"):
        train(model)
    with torch_vprof.record("faulty"):
        train(model, spoils=True)
    with torch_vprof.record("mixed"):
        if dist.get_rank() > 0:
            model = torch.nn.parallel.DistributedDataParallel(model, process_group=last)
        train(model)
    dist.destroy_process_group()
"""


def test_a_job_with_no_known_replicas_is_told_that_none_were_compared(tmp_path):
    job = warm.python(tmp_path, script(tmp_path, BY_HAND), ranks=3)
    assert job.returncode == 0, job.stderr
    for name, ranks in ("healthy", "ranks 0-2"), ("faulty", "ranks 0-2"), ("mixed", "rank 0"):
        assert f"replicas {ranks}: {NONE_COMPARED}." in flat(cli("analyze", tmp_path / name))
        assert f"{ranks}: {NONE_COMPARED}." in flat(cli("analyze", tmp_path / name, "--format", "html"))
        report = report_of(tmp_path / name)
        assert (bool(report["findings"]), report["blind_spots"]) == (name == "faulty", [])
    assert NONE_COMPARED not in flat(cli("analyze", tmp_path / "mixed", "--rank", "1"))


def test_a_job_of_one_rank_is_told_nothing_of_replicas(tmp_path):
    alone = f'"gloo", init_method="file://{tmp_path}/store", rank=0, world_size=1'
    job = warm.python(tmp_path, script(tmp_path, BY_HAND.replace('"gloo"', alone)))
    assert job.returncode == 0, job.stderr
    assert "replicas" not in flat(cli("analyze", tmp_path / "healthy"))
