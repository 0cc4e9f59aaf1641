"""The report as one HTML file that needs no network."""

import re
from dataclasses import replace
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from markupsafe import Markup

from torch_vprof.analysis.findings.locations import short_location
from torch_vprof.analysis.job.job import Job
from torch_vprof.analysis.job.ranks import format_ranges, spans
from torch_vprof.reports.html.heat_map import heat_map
from torch_vprof.reports.prose import edit, kinds, overview, repair, wording
from torch_vprof.reports.prose.excerpt import excerpt
from torch_vprof.reports.prose.life import Stage, life
from torch_vprof.reports.prose.safe import terminal_text


def render(job: Job) -> str:
    size = max(job.world_size, max(job.ranks, default=0) + 1)
    everywhere = {finding.key: finding.ranks for finding in job.whole.findings}
    # What sets a few ranks apart would be lost below a long list of what all of them share.
    findings = sorted(job.findings, key=lambda finding: 2 * len(finding.ranks) >= len(job.ranks))
    job = replace(job, findings=tuple(findings))
    doubts = overview.doubts(job)
    return _template().render(
        job=job,
        size=size,
        heat=heat_map(job),
        affected=[everywhere.get(finding.key, finding.ranks) for finding in findings],
        doubts=doubts,
        sound=set(job.ranks).difference(*(ranks for ranks, _ in doubts)),
    )


@cache
def _template() -> Template:
    environment = Environment(
        loader=PackageLoader("torch_vprof.reports.html"),
        autoescape=True,
        finalize=_visible,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals.update(
        edit=edit,
        kinds=kinds,
        overview=overview,
        repair=repair,
        wording=wording,
        excerpt=excerpt,
        life=life,
        spans=spans,
        ranges=format_ranges,
        short_location=short_location,
        elapsed=_elapsed,
        split_code=re.compile("`([^`]*)`").split,
    )
    return environment.get_template("report.html")


def _visible(value: Any) -> Any:
    """Escaping stops markup, but not direction overrides, nor surrogates that UTF-8 cannot encode."""
    return terminal_text(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _elapsed(stage: Stage, first: Stage) -> str:
    if stage is first or stage.moment.time is None or first.moment.time is None:
        return ""
    nanoseconds = stage.moment.time - first.moment.time
    for unit, size in (("s", 1e9), ("ms", 1e6)):
        if nanoseconds >= size:
            return f"+{nanoseconds / size:,.1f} {unit}"
    return f"+{nanoseconds / 1e3:.0f} µs"
