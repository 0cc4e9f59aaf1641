"""`analyze()` and the `Report` that it returns."""

import operator
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from html import escape
from typing import Any

import pandas as pd

from torch_vprof import config
from torch_vprof.analysis.job.job import Job, Unreadable
from torch_vprof.analysis.job.load import load_job, only_rank
from torch_vprof.analysis.log.events import read_log
from torch_vprof.analysis.log.history import history
from torch_vprof.analysis.log.stats import Profile, profile_job
from torch_vprof.reports.data import json, log_rows, rows
from torch_vprof.reports.data.event_table import event_table
from torch_vprof.reports.data.tables import table
from torch_vprof.reports.terminal import text
from torch_vprof.trace.locate import find_traces
from torch_vprof.trace.ring import Coverage

PathName = str | os.PathLike[str]


def analyze(
    *paths: PathName | Iterable[PathName],
    rank: int | None = None,
    ignore: str | Iterable[str] = (),
    scheduler: object = None,
    run: int = 0,
    tolerance: float | None = None,
) -> "Report":
    """Read trace files, folders or globs, and report on the newest run among them.

    `rank` keeps one rank. `ignore` suppresses findings in files or functions that match a pattern, and
    `tolerance` silent changes of no more than that relative size. [tool.vprof] may set both too.
    `scheduler` is the address of a Dask scheduler, or a client. `run=1` picks the run before the newest.
    Raises `TraceError` where no trace can be read.
    """
    accepted = config.of_project().with_options(ignore, tolerance)
    job = load_job(
        find_traces(_flatten(paths)),
        run=operator.index(run),
        rank=None if rank is None else operator.index(rank),
        ignore=accepted.ignore,
        tolerance=accepted.tolerance,
        check_rings=True,
        scheduler=scheduler,
    )
    return Report(job, scheduler)


class Report:
    """What one run's traces say. Get it from `analyze()` or `recording.report()`.

    Findings are read at once. The profile, `events()` and `history()` read the files when first asked for.
    """

    def __init__(self, job: Job, scheduler: object = None) -> None:
        self._job = job
        self._scheduler = scheduler

    @cached_property
    def findings(self) -> pd.DataFrame:
        """One row per finding, with the list of its ranks."""
        return table(rows.findings(self._job))

    @cached_property
    def offenders(self) -> pd.DataFrame:
        """One row per rank and finding."""
        return table(rows.offenders(self._job))

    @cached_property
    def ranks(self) -> pd.DataFrame:
        """One row per trace."""
        return table(rows.ranks(self._job))

    @cached_property
    def blind_spots(self) -> pd.DataFrame:
        """What could not be checked: one row per reason, with its ranks and one place."""
        return table(rows.blind_spots(self._job))

    @cached_property
    def writes(self) -> pd.DataFrame:
        """How often each line writes in place, per rank and operator."""
        return table(log_rows.writes(self._profile))

    @cached_property
    def saves(self) -> pd.DataFrame:
        """How many bytes each line keeps for backward, per rank and module, summed over the steps."""
        return table(log_rows.saves(self._profile))

    @cached_property
    def saves_by_step(self) -> pd.DataFrame:
        """How many bytes each step keeps for backward, per rank."""
        return table(log_rows.saves_by_step(self._profile))

    @cached_property
    def near_misses(self) -> pd.DataFrame:
        """Live saves that were overwritten but never read, per rank and pair of lines."""
        return table(log_rows.near_misses(self._profile))

    @cached_property
    def coverage(self) -> pd.DataFrame:
        """How much of each trace's run the profile stands on."""
        return table(log_rows.coverage(self._profile.coverage))

    def events(self, rank: int | None = None) -> pd.DataFrame:
        """The events that one rank's ring still holds, oldest first. By default, the lowest rank's."""
        job = only_rank(self._job, self._job.ranks[0] if rank is None else operator.index(rank))
        logs = [read_log(trace) for trace in job.traces]
        _warn_of_losses([log.coverage for log in logs])
        events = event_table(logs)
        events.attrs["partial"] = any(log.coverage.partial for log in logs)
        return events

    def history(self, name: str, rank: int | None = None) -> pd.DataFrame:
        """Every save, write and read of one parameter or buffer that the rings still hold."""
        job = self._job if rank is None else only_rank(self._job, operator.index(rank))
        found = history(job, name, self._scheduler)
        _warn_of_losses([part.coverage for part in found.parts], found.unreadable)
        return table(log_rows.entries(found))

    def to_dict(self) -> dict[str, Any]:
        """What `vprof analyze --format json` prints."""
        return json.job_to_dict(self._job)

    def __str__(self) -> str:
        return text.render(self._job)

    def __repr__(self) -> str:
        return f"<Report: findings={len(self._job.findings)}, traces={len(self._job.members)}>"

    def _repr_html_(self) -> str:
        from torch_vprof.reports.html import html

        # A frame keeps the page's styles and ids apart from the notebook's, and from other reports'.
        return (
            f'<iframe title="vprof report" sandbox="allow-scripts" srcdoc="{escape(html.render(self._job))}" '
            'style="width: 100%; height: 44rem; border: 0; resize: vertical"></iframe>'
        )

    @cached_property
    def _profile(self) -> Profile:
        profile = profile_job(self._job, self._scheduler)
        _warn_of_losses(profile.coverage, profile.unreadable)
        return profile


def _flatten(paths: Iterable[PathName | Iterable[PathName]]) -> Iterator[PathName]:
    for item in paths:
        if isinstance(item, (str, bytes, os.PathLike)):
            yield os.fsdecode(item)
        elif isinstance(item, Iterable):
            yield from _flatten(item)
        else:
            raise TypeError(f"analyze() takes paths or lists of paths, not {type(item).__name__}")


def _warn_of_losses(rings: Sequence[Coverage], unreadable: Sequence[Unreadable] = ()) -> None:
    losses = [f"{ring.path}: {ring.damaged:,} damaged events are left out" for ring in rings if ring.damaged]
    losses += [file.error for file in unreadable]
    if losses:
        more = f" (and {len(losses) - 1} more files)" if len(losses) > 1 else ""
        warnings.warn(f"{losses[0]}{more}", RuntimeWarning, stacklevel=3)
