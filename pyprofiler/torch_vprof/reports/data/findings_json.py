"""A finding as the JSON report holds it."""

import sys
from typing import Any

from torch_vprof.analysis.findings.finding import Finding
from torch_vprof.analysis.findings.locations import Location, locate
from torch_vprof.reports.prose.kinds import advise, first_remedy
from torch_vprof.trace.model import Drift, Moment, TensorInfo


def finding_to_dict(finding: Finding) -> dict[str, Any]:
    example = finding.example
    evidence = example.evidence
    values = evidence.values
    return {
        "kind": finding.kind,
        "cause": finding.cause,
        "effect": None if finding.effect is None else min(finding.effect, sys.float_info.max),
        "ranks": list(finding.ranks),
        "count": finding.count,
        "sampled": finding.sampled,
        "first_step": finding.first_step,
        "last_step": finding.last_step,
        "raised": finding.raised,
        "repaired": finding.repaired,
        "repair_bytes": finding.repairs.largest_copy,
        "unrepaired": list(finding.repairs.unrepaired),
        "tensors": [_tensor(tensor) for tensor in finding.tensors],
        "saved": {
            "node": evidence.node,
            "role": evidence.role,
            "approximate": evidence.approximate,
            "modules": list(finding.saved_modules),
            **_side(evidence.saved, example.saved),
        },
        "write": {
            "op": evidence.write.op,
            "modules": list(finding.write_modules),
            **_side(evidence.write, example.write),
        },
        "read": _side(evidence.read, example.read),
        "use": _side(evidence.use, locate(evidence.use.stack)) if evidence.use else None,
        "values": {
            "state": values.state,
            "changed": values.changed,
            "elements": values.compared or values.elements,
            "largest": values.largest,
            "relative": values.relative,
        },
        "between": (
            [_side(moment, locate(moment.stack)) for moment in (evidence.intact, evidence.noticed)]
            if evidence.intact and evidence.noticed
            else None
        ),
        "twin": _side(other, locate(other.stack)) if (other := evidence.other) and other.stack else None,
        "replicas": _replicas(evidence.drift) if evidence.drift else None,
        "different_streams": example.streams is not None,
        "advice": advise(finding),
        "fix": _fix(finding),
    }


def _fix(finding: Finding) -> dict[str, Any] | None:
    remedy = first_remedy(finding)
    edits = [
        {"file": file, "start": list(start), "end": list(end), "replacement": replacement}
        for file, start, end, replacement in remedy.edits
    ]
    return {"reason": f"{remedy.action}. {remedy.why}", "edits": edits} if edits else None


def _replicas(drift: Drift) -> dict[str, Any]:
    return {
        "ranks": list(drift.group),
        "last_agreed_step": drift.last_agreed,
        "line_is_certain": drift.certain,
    }


def _tensor(tensor: TensorInfo) -> dict[str, Any]:
    shape = None if tensor.shape is None else list(tensor.shape)
    return {"name": tensor.name, "shape": shape, "dtype": tensor.dtype, "device": tensor.device}


def _side(moment: Moment, location: Location) -> dict[str, Any]:
    return {
        "version": moment.version,
        "device": moment.device,
        "stream": moment.stream,
        "compiled": location.compiled,
        "stack": stack_to_list(location),
    }


def stack_to_list(location: Location) -> list[dict[str, Any]]:
    return [{"file": frame.file, "line": frame.line, "function": frame.function} for frame in location.stack]
