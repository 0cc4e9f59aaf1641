import re
import sys

import pytest

from support import warm
from support.processes import run, script

TESTS = """
import pytest, torch

def corrupt():
    result = torch.ones(3, requires_grad=True).exp()
    result.data.add_(1)
    result.sum().backward()

@pytest.fixture
def graph():
    return torch.ones(3, requires_grad=True).tanh()

@pytest.fixture
def faulty_fixture():
    corrupt()

def test_silent():
    corrupt()

def test_silent_again():
    corrupt()

def test_clean(graph):
    graph.sum().backward()

def test_without_torch():
    pass

def test_raising(graph):
    graph.mul_(2).sum().backward()

def test_setup(faulty_fixture):
    pass

@pytest.mark.no_vprof
def test_opted_out():
    corrupt()

def test_accepted(graph):
    graph.data.add_(1)  # vprof: ignore
    graph.sum().backward()
"""
PYTEST = [sys.executable, "-m", "pytest", "--strict-markers", "-p", "no:cacheprovider"]


@pytest.mark.parametrize("options", [[], ["-n", "2"]], ids=["serial", "xdist"])
def test_exactly_the_tests_with_a_finding_fail(options, tmp_path):
    result = run([*PYTEST, "--vprof", *options, script(tmp_path, TESTS, "test_it.py")], tmp_path)
    failed = set(re.findall(r"^(FAILED|ERROR) test_it.py::test_(\w+)", result.stdout, re.MULTILINE))
    assert failed == {
        ("FAILED", "silent"),
        ("FAILED", "silent_again"),
        ("FAILED", "raising"),
        ("ERROR", "setup"),
    }
    assert "4 passed" in result.stdout and "torch_vprof:" not in result.stderr
    assert "result.data.add_(1)" in result.stdout and "Captured vprof call" in result.stdout
    assert "vprof analyze" not in result.stdout  # the traces are gone by now


def test_the_processes_of_a_test_are_recorded(tmp_path):
    source = """
        import multiprocessing, os, pytest, torch

        def train(change):
            result = torch.ones(3, requires_grad=True).exp()
            result.data.add_(change)
            result.sum().backward()

        def rank(index):
            store = torch.distributed.HashStore()
            torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
            torch.distributed.all_reduce(torch.ones(1))
            train(1)

        @pytest.fixture(scope="module")
        def pool():
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                yield pool

        def test_forked():
            torch.multiprocessing.start_processes(rank, start_method="fork")

        def test_spawned(pool):
            pool.apply(train, [1])

        def test_healthy_in_the_same_process(pool):
            pool.apply(train, [0])

        def test_spawned_again(pool):
            pool.apply(train, [1])

        @pytest.mark.no_vprof
        def test_opted_out():
            assert "VPROF_RUN" not in os.environ
    """
    script(tmp_path, source, "test_it.py")
    main = script(tmp_path, "import pytest\nif __name__ == '__main__': pytest.main()")
    result = warm.python(tmp_path, main, *PYTEST[3:], "--vprof", "test_it.py")
    failed = re.findall(r"^(?:FAILED|ERROR) test_it.py::test_(\w+)", result.stdout, re.MULTILINE)
    assert failed == ["forked", "spawned", "spawned_again"], result.stdout
    assert result.stdout.count("result.data.add_(change)") >= 3 and "vprof analyze" not in result.stdout


def test_without_the_flag_nothing_heavy_is_imported(tmp_path):
    source = """
        import pytest, sys

        @pytest.mark.no_vprof
        def test_modules():
            loaded = {name for name in sys.modules if "torch" in name and "editable" not in name}
            assert loaded == {"torch_vprof", "torch_vprof.pytest_plugin"}
    """
    result = run([*PYTEST, script(tmp_path, source, "test_it.py")], tmp_path)
    assert result.returncode == 0, result.stdout
