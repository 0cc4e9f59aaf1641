"""The JSON of `vprof analyze`, `vprof stats` and `vprof history`."""

import json
from typing import Any

from torch_vprof.analysis.job.blind_spots import JobBlindSpot, blind_spots
from torch_vprof.analysis.job.job import Job, Member
from torch_vprof.analysis.job.ranks import idle_ranks
from torch_vprof.reports.data.findings_json import finding_to_dict, stack_to_list

SCHEMA = 1


def render(job: Job) -> str:
    return dumps(job_to_dict(job))


def dumps(document: dict[str, Any]) -> str:
    # ASCII only, so that no name acts on a terminal and no encoding of the output matters.
    return json.dumps(document, indent=2, allow_nan=False).replace("\x7f", "\\u007f") + "\n"


def job_to_dict(job: Job) -> dict[str, Any]:
    return {
        "schema": SCHEMA,
        "ranks": [member_to_dict(member) for member in job.members],
        "missing_ranks": list(job.missing_ranks),
        "findings": [finding_to_dict(finding) for finding in job.findings],
        "blind_spots": [_blind_spot(spot) for spot in blind_spots(job.traces)],
        "world_size": job.world_size,
        "restarts": job.restarts,
        "first_failed_rank": job.first_failed_rank,
        "killed_ranks": list(job.killed_ranks),
        "outlier_ranks": list(job.outlier_ranks),
        "idle_ranks": list(idle_ranks(job.members)),
        "suppressed": len(job.suppressed),
        "suppressions": [
            {**rule._asdict(), "findings": [finding_to_dict(finding) for finding in findings]}
            for rule, findings in job.suppressions.items()
        ],
        "unchecked": job.unchecked,
        "dropped_evidence": job.dropped_evidence,
        **left_out(job),
    }


def left_out(job: Job) -> dict[str, Any]:
    return {
        "other_runs": [
            {"start": run.start, "ranks": list(run.ranks), "findings": run.findings, "paths": list(run.paths)}
            for run in job.other_runs
        ],
        "unreadable": [{"path": file.path, "error": file.error} for file in job.unreadable],
    }


def _blind_spot(spot: JobBlindSpot) -> dict[str, Any]:
    return {
        "reason": spot.reason,
        "count": spot.occurrences,
        "ranks": list(spot.ranks),
        "stack": stack_to_list(spot.location),
        "write_stack": stack_to_list(spot.write),
    }


def member_to_dict(member: Member) -> dict[str, Any]:
    trace = member.trace
    return {
        "rank": member.rank,
        "host": trace.identity.host,
        "status": trace.status,
        "steps": trace.steps,
        "events": trace.events,
        "overwritten": trace.overwritten,
        "findings": len(member.findings),
        "suppressed": len(member.suppressed),
        "reason": trace.reason,
        "error": trace.identity.error,
        "message": trace.identity.message or None,
        "error_place": trace.identity.error_place,
        "escaped": trace.identity.escaped,
        "restart": member.restart,
        "path": trace.path,
        "pid": trace.identity.pid,
        "start": trace.start,
        "torch": trace.identity.torch,
        "command": trace.identity.command,
        "saves": trace.saves,
        "writes": trace.writes,
        "audited_steps": trace.audited_steps,
        "replica_checks": member.replicas.checks,
        "unchecked": trace.unchecked,
        "copies": trace.copies,
        "copied_bytes": trace.copied_bytes,
        "dropped_evidence": trace.dropped_evidence,
        "dropped_events": trace.dropped_events,
        "dropped_symbols": trace.dropped_symbols,
    }
