"""Record each phase of each test, with the processes that it starts, and fail one that has a finding."""

import os
import tempfile
import uuid
from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import replace
from os import listdir, remove  # a phase ends while its test's patches are still in place
from typing import Any

import pytest

# First, so that under VPROF_RECORD the recorder does not start in the middle of its own import.
import torch  # noqa: F401

from torch_vprof.analysis.findings.finding import Finding
from torch_vprof.analysis.findings.merge import merge
from torch_vprof.analysis.job.job import Member
from torch_vprof.analysis.job.load import examine
from torch_vprof.analysis.job.replicas import with_drift
from torch_vprof.analysis.job.runs import split_runs
from torch_vprof.config import of_project
from torch_vprof.recording import autostart, ending
from torch_vprof.recording.build import library
from torch_vprof.recording.recorder import RECORDER
from torch_vprof.recording.settings import RUN_VARIABLE, Settings
from torch_vprof.recording.toolchain import BuildError
from torch_vprof.reports.terminal.text import render_findings

_Phase = Generator[None, None, None]


class TestRecorder:
    def __init__(self, config: pytest.Config) -> None:
        options = _options(config)
        try:
            library()
        except BuildError as error:
            # Tests that pass unrecorded would look like a clean result.
            raise pytest.UsageError(f"--vprof cannot record: {error}") from error
        self._folder = tempfile.TemporaryDirectory(prefix="vprof-pytest-")
        config.add_cleanup(self._folder.cleanup)
        # With a run id, a process that saves nothing makes no file.
        self._settings = Settings(self._folder.name, run_id=uuid.uuid4().hex, temporary=True, **options)
        self._environment = pytest.MonkeyPatch()
        config.add_cleanup(self._environment.undo)
        self._told: dict[object, int] = {}  # how often each finding of a trace had occurred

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
            self._environment.delenv(RUN_VARIABLE, raising=False)
            yield
            return
        # Not earlier, or xdist's workers would inherit it. It stays between phases, where taking it back
        # would undo what a fixture has made of PYTHONPATH.
        for name, value in autostart.variables(self._settings).items():
            if os.environ.get(name) != value:
                self._environment.setenv(name, value)
        settings = replace(self._settings)
        RECORDER.start(settings)
        try:
            yield
        except BaseException as error:
            ending.note_error(error)
            if findings := self._finish(settings):
                item.add_report_section(phase, "vprof", findings)
            raise
        if findings := self._finish(settings):
            pytest.fail(f"torch_vprof has a finding:\n\n{findings}", pytrace=False)

    def _finish(self, settings: Settings) -> str:
        RECORDER.finish(settings, wait=True, stop=True)
        names = []
        with suppress(OSError):
            names = sorted(listdir(settings.path))
        read = (
            examine(os.path.join(settings.path, name), settings.ignore, False, settings.tolerance)
            for name in names
        )
        # A file that cannot be read has only just been made.
        runs = split_runs(each for each in read if isinstance(each, Member))
        members = [member for run in runs for member in with_drift(run, settings.ignore)]
        return render_findings(merge(each for member in members for each in self._unreported(member))).strip()

    def _unreported(self, member: Member) -> Iterator[Finding]:
        """A process may outlive the test that started it, as a fixture's pool does. Its trace then stays."""
        trace = member.trace
        for finding in member.findings:
            key = trace.identity.pid, trace.start, finding.key  # the file is renamed when its rank is known
            if finding.count > self._told.get(key, 0):
                self._told[key] = finding.count
                yield finding
        if trace.status != "running" and trace.identity.pid is not None:
            with suppress(OSError):
                remove(trace.path)


def _options(config: pytest.Config) -> dict[str, Any]:
    # Tests that are run from outside their project still get its settings.
    here, root = config.invocation_params.dir, config.rootpath
    ignore, tolerance = config.getoption("--vprof-ignore"), config.getoption("--vprof-tolerance")
    try:
        project = of_project(here if here.is_relative_to(root) else root)
        # A finding fails its test in any case, and a test that goes on can show more than one.
        return project.with_options(ignore, tolerance, strict=False)._asdict()
    except ValueError as error:
        raise pytest.UsageError(f"--vprof: {error}") from error
