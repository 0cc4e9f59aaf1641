"""Record each phase of each test, and fail the phase in which a finding arose."""

import os
import tempfile
from collections.abc import Generator
from itertools import count

import pytest

# First, so that under VPROF_RECORD the recorder does not start in the middle of its own import.
import torch  # noqa: F401

# Now, since a phase ends while its test's patches of files and imports are still in place.
import torch_vprof.analysis.job.load  # noqa: F401
from torch_vprof.config import Accepted, of_project
from torch_vprof.recording import ending
from torch_vprof.recording.build import library
from torch_vprof.recording.recorder import RECORDER
from torch_vprof.recording.settings import Settings
from torch_vprof.recording.toolchain import BuildError
from torch_vprof.reports.terminal.text import render_findings

_Phase = Generator[None, None, None]


class TestRecorder:
    def __init__(self, config: pytest.Config) -> None:
        self._ignore, self._tolerance = _accepted(config)
        try:
            library()
        except BuildError as error:
            # Tests that pass unrecorded would look like a clean result.
            raise pytest.UsageError(f"--vprof cannot record: {error}") from error
        self._folder = tempfile.TemporaryDirectory(prefix="vprof-pytest-")
        self._numbers = count()
        config.add_cleanup(self._folder.cleanup)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> _Phase:
        yield from self._recorded(item, "setup")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> _Phase:
        yield from self._recorded(item, "call")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> _Phase:
        yield from self._recorded(item, "teardown")

    def _recorded(self, item: pytest.Item, phase: str) -> _Phase:
        if item.get_closest_marker("no_vprof"):
            yield
            return
        # With a run id, a phase that saves nothing makes no file.
        path = os.path.join(self._folder.name, f"{next(self._numbers)}.bin")
        settings = Settings(path, run_id="pytest", ignore=self._ignore, tolerance=self._tolerance)
        RECORDER.start(settings)
        try:
            yield
        except BaseException as error:
            ending.note_error(error)
            if findings := _findings(settings):
                item.add_report_section(phase, "vprof", findings)
            raise
        if findings := _findings(settings):
            pytest.fail(f"torch_vprof has a finding:\n\n{findings}", pytrace=False)


def _accepted(config: pytest.Config) -> Accepted:
    # Tests that are run from outside their project still get its settings.
    here, root = config.invocation_params.dir, config.rootpath
    try:
        project = of_project(here if here.is_relative_to(root) else root)
        return project.with_options(config.getoption("--vprof-ignore"), config.getoption("--vprof-tolerance"))
    except ValueError as error:
        raise pytest.UsageError(f"--vprof: {error}") from error


def _findings(settings: Settings) -> str:
    if (job := ending.finish(settings, wait=True, stop=True)) is None:
        return ""
    os.remove(job.traces[0].path)
    return render_findings(job.findings).strip()
