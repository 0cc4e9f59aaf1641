"""Chrome trace JSON for Perfetto: a process for each rank, and arrows from save to write to read."""

import json
from collections.abc import Iterator
from itertools import count
from typing import Any

from torch_vprof.analysis.findings.finding import Finding
from torch_vprof.analysis.job.job import Job, Member
from torch_vprof.reports.prose import wording
from torch_vprof.reports.prose.kinds import advise
from torch_vprof.reports.prose.life import Stage, life

Event = dict[str, Any]

_SHORTEST_SLICE_NS = 1000


def render(job: Job) -> str:
    origin = min((trace.start for trace in job.traces), default=0)
    numbers = {finding.key: number for number, finding in enumerate(job.findings, 1)}
    events = [event for rank in job.ranks for event in _process(rank)]
    # Each trace and each of its findings gets a track, so that slices never overlap.
    tracks = count(1)
    for member in job.members:
        offset = member.trace.start - origin
        events += _recording(member, next(tracks), offset)
        for finding in (finding for finding in member.findings if life(finding.example)):
            events += _finding(finding, numbers[finding.key], member.rank, next(tracks), offset)
    findings = {f"finding {number}": advise(finding) for number, finding in enumerate(job.findings, 1)}
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms", "otherData": findings}) + "\n"


def _process(rank: int) -> Iterator[Event]:
    yield {"ph": "M", "name": "process_name", "pid": rank, "tid": 0, "args": {"name": f"rank {rank}"}}
    yield {"ph": "M", "name": "process_sort_index", "pid": rank, "tid": 0, "args": {"sort_index": rank}}


def _track(rank: int, track: int, name: str) -> Event:
    return {"ph": "M", "name": "thread_name", "pid": rank, "tid": track, "args": {"name": name}}


def _recording(member: Member, track: int, offset: int) -> Iterator[Event]:
    trace = member.trace
    yield _track(
        member.rank, track, f"recording, restart {member.restart}" if member.restart else "recording"
    )
    yield {
        "ph": "X",
        "name": trace.status,
        "cat": "recording",
        "pid": member.rank,
        "tid": track,
        "ts": offset / 1000,
        "dur": trace.updated / 1000,
        "args": {"host": trace.identity.host, "steps": trace.steps, "events": trace.events},
    }


def _finding(finding: Finding, number: int, rank: int, track: int, offset: int) -> Iterator[Event]:
    yield _track(rank, track, f"finding {number}: {finding.kind}")
    stages = life(finding.example)
    starts = _starts(stages)
    # Moments have no duration. Slices get one that can be seen beside the arrows, short of the next slice.
    length = max((starts[-1] - starts[0]) // 20, _SHORTEST_SLICE_NS)
    for index, (stage, start) in enumerate(zip(stages, starts, strict=True)):
        last = index == len(stages) - 1
        duration = length if last else min(length, (starts[index + 1] - start) // 2)
        where = {"cat": finding.kind, "pid": rank, "tid": track, "ts": (offset + start) / 1000}
        frame = stage.location.shown
        name = f"{stage.label} {wording.file_and_line(frame) if frame else '(not seen)'}"
        yield {"ph": "X", "name": name, **where, "dur": duration / 1000, "args": _arguments(finding, stage)}
        phase = "f" if last else "t" if index else "s"
        if len(stages) > 1:  # an arrow needs two ends
            yield {"ph": phase, "name": f"finding {number}", "id": track, "bp": "e", **where}


def _starts(stages: list[Stage]) -> list[int]:
    """Times that rise strictly. A moment that was not seen is drawn right beside the next one."""
    starts: list[int] = []
    for index in range(len(stages)):
        time = next((later.moment.time for later in stages[index:] if later.moment.time is not None), 0)
        starts.append(max(time, starts[-1] + _SHORTEST_SLICE_NS) if starts else time)
    return starts


def _arguments(finding: Finding, stage: Stage) -> dict[str, Any]:
    moment = stage.moment
    arguments = {
        "cause": finding.cause,
        "step": finding.example.evidence.first_step,
        "operator": stage.operator,
        "version": moment.version,
        "module": moment.module,
        "device": moment.device,
        "stream": moment.stream,
        "source": "\n".join(stage.location.shown.source).strip() if stage.location.shown else None,
    }
    return {name: value for name, value in arguments.items() if value is not None}
