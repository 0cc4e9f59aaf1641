"""Decode the records of the evidence section."""

import math
from functools import lru_cache
from itertools import product
from typing import Any

from torch_vprof.trace import format
from torch_vprof.trace.model import BlindSpot, Evidence, Gradients, Identity, Moment, TensorInfo, Values
from torch_vprof.trace.records import BadRecord, Json, Records, count, items, optional, parse, required

# In the order of Moment's fields. A large job has half a million moments, so one look-up checks each.
_MOMENT = {
    "stack": int,
    "module": str,
    "module_type": str,
    "op": str,
    "version": int,
    "device": str,
    "stream": int,
    "thread": int,
    "time": int,
}
_MOMENT_TYPES = frozenset(product(*((kind, type(None)) for kind in _MOMENT.values())))


def decode_identity(payload: bytes) -> Identity:
    fields = parse(payload)
    return Identity(
        rank=count(fields, "rank"),
        world_size=count(fields, "world_size") or 1,
        rank_source=optional(fields, "rank_source", str),
        host=optional(fields, "host", str),
        pid=optional(fields, "pid", int),
        process=optional(fields, "process", str),
        launcher_id=optional(fields, "launcher_id", str),
        run_id=optional(fields, "run_id", str),
        rendezvous=optional(fields, "rendezvous", str),
        attempt=count(fields, "attempt"),
        torch=optional(fields, "torch", str),
        python=optional(fields, "python", str),
        nan=bool(fields.get("nan")),
        deep=bool(fields.get("deep")),
        error=optional(fields, "error", str),
        audit=optional(fields, "audit", bool),
        command=optional(fields, "command", str),
        message=optional(fields, "message", str),
        error_place=optional(fields, "error_place", str),
        escaped=optional(fields, "escaped", str),
    )


def decode_blind_spot(payload: bytes, tally: bytes | None, records: Records) -> BlindSpot | None:
    """Give None for any other evidence record, as a rule without parsing it."""
    fields = parse(payload) if b'"blind_spot"' in payload else {}
    if fields.get("kind") != "blind_spot":
        return None
    occurrences = decode_tally(tally, False)[0] if tally and len(tally) >= format.TALLY.size else 1
    try:
        stacks = [_moment(optional(fields, key, dict) or {}, records).stack for key in ("saved", "write")]
    except BadRecord:  # unlike a finding, it is still true without its lines
        stacks = []
    return BlindSpot(required(fields, "reason", str), occurrences, *stacks)


def decode_evidence(payload: bytes, tally: bytes | None, records: Records, step_is_marks: bool) -> Evidence:
    """Join an evidence record with its stacks and its tally. With `step_is_marks`, steps count step marks."""
    fields = parse(payload)
    read_fields = optional(fields, "read", dict) or {}
    read = _moment(read_fields, records)
    first_step = count(read_fields, "marks" if step_is_marks else "pass")
    occurrences, last_step, last_time = 1, first_step, read.time or 0
    if tally is not None and len(tally) >= format.TALLY.size:
        occurrences, last_step, last_time = decode_tally(tally, step_is_marks)
    if tally is not None and len(tally) >= format.TALLY.size + format.WORST_VALUES.size:
        values = worst_values(tally[format.TALLY.size :])
    else:
        values = _values(optional(fields, "values", dict) or {})
    gradients = optional(fields, "gradients", dict)
    tensor = optional(fields, "tensor", dict)
    return Evidence(
        kind=required(fields, "kind", str),
        raised=bool(fields.get("raised")),
        node=optional(fields, "node", str),
        role=optional(fields, "role", str),
        needed=tuple(map(bool, optional(fields, "needed", list) or ())),
        tensor=None if tensor is None else decode_tensor(tensor),
        saved=_moment(optional(fields, "saved", dict) or {}, records),
        write=_moment(optional(fields, "write", dict) or {}, records),
        read=read,
        later=tuple([_moment(moment, records) for moment in items(fields, "later", dict)]),
        checkpoint=_optional_moment(fields, "checkpoint", records),
        hooked=bool(fields.get("hooked")),
        recomputed=bool(fields.get("recomputed")),
        approximate=bool(fields.get("approximate")),
        updated=bool(fields.get("updated")),
        values=values,
        count=occurrences,
        first_step=first_step,
        last_step=last_step,
        last_time=last_time,
        followed=fields.get("followed") is not False,
        reread=bool(fields.get("reread")),
        pinned=bool(fields.get("pinned")),
        training=optional(fields, "training", bool),
        gradients=None if gradients is None else _gradients(gradients),
        sampled=bool(fields.get("sampled")),
        refilled=bool(fields.get("refilled")),
        stashed=bool(fields.get("stashed")),
        traced=bool(fields.get("traced")),
        survived=bool(fields.get("survived")),
        used=bool(fields.get("used")),
        unexplained=bool(fields.get("unexplained")),
        unpacked=bool(fields.get("unpacked")),
        lent=bool(fields.get("lent")),
        cached=optional(fields, "cached", str),
        use=_optional_moment(fields, "use", records),
        strides=_shape(fields, "strides"),
        shift=optional(fields, "shift", int),
        update=_optional_moment(fields, "update", records),
        other=_optional_moment(fields, "twin", records),
        intact=_optional_moment(fields, "intact", records),
        noticed=_optional_moment(fields, "noticed", records),
        differs=optional(fields, "differs", str),
        holder=optional(fields, "holder", str),
        refused=optional(fields, "refused", str),
        attribute=optional(fields, "attribute", str),
        recomputed_shape=_shape(fields, "twin_shape"),
        repair_bytes=optional(fields, "repair_bytes", int),
        unrepaired=optional(fields, "unrepaired", str),
    )


def is_withdrawn(tally: bytes | None) -> bool:
    return tally is not None and len(tally) >= format.TALLY.size and format.TALLY.unpack_from(tally)[0] == 0


def decode_tally(tally: bytes, step_is_marks: bool) -> tuple[int, int, int]:
    """Give the occurrences, and the step and the time of the last."""
    occurrences, last_pass, last_marks, last_time = format.TALLY.unpack_from(tally)
    last_step = last_marks if step_is_marks else last_pass
    if (occurrences | last_step | last_time) >> 62:
        raise BadRecord
    return occurrences, last_step, last_time


def _moment(fields: Json, records: Records) -> Moment:
    values: tuple[Any, ...] = tuple(map(fields.get, _MOMENT))
    if tuple(map(type, values)) not in _MOMENT_TYPES:
        raise BadRecord
    return Moment(records.stack(values[0] or 0), *values[1:])


def _optional_moment(fields: Json, key: str, records: Records) -> Moment | None:
    moment = optional(fields, key, dict)
    return None if moment is None else _moment(moment, records)


def _shape(fields: Json, key: str) -> tuple[int, ...] | None:
    return None if fields.get(key) is None else items(fields, key, int)


def decode_tensor(fields: Json) -> TensorInfo:
    return TensorInfo(
        name=optional(fields, "name", str),
        owner=optional(fields, "owner", str),
        shape=_shape(fields, "shape"),
        dtype=optional(fields, "dtype", str),
        device=optional(fields, "device", str),
    )


def _real(fields: Json, key: str) -> float | None:
    # JSON writes 2.0 as 2 as readily, and Python's parser lets NaN through.
    number = fields.get(key)
    try:
        return float(number) if number is not None and math.isfinite(number) else None
    except (TypeError, OverflowError):
        raise BadRecord from None


def _values(fields: Json) -> Values:
    return Values(
        state=optional(fields, "state", str) or "unknown",
        changed=optional(fields, "changed", int),
        elements=optional(fields, "elements", int),
        largest=_real(fields, "largest"),
    )


# Values that were not compared, or did not change, have the same bytes in many records.
@lru_cache(maxsize=256)
def worst_values(data: bytes) -> Values:
    state, *numbers = format.WORST_VALUES.unpack_from(data)
    changed, elements, compared, largest, relative, magnitude = [
        number if 0 <= number < math.inf else None for number in numbers
    ]
    name = format.VALUES_STATES.get(state, "unknown")
    rest = data[format.WORST_VALUES.size :]
    (effect,) = format.EFFECT.unpack_from(rest) if len(rest) >= format.EFFECT.size else (-1,)
    sizes = largest, compared, relative, magnitude, math.inf in numbers
    return Values(name, changed, elements, *sizes, effect if effect >= 0 else None)


def _gradients(fields: Json) -> Gradients:
    return Gradients(
        loss_scale=_real(fields, "loss_scale"),
        half_precision=bool(fields.get("half_precision")),
        largest_input=_real(fields, "largest_input") or 0,
        infinite_input=bool(fields.get("infinite_input")),
        infinite_output=bool(fields.get("infinite_output")),
        leaf_attributes=items(fields, "leaf_attributes", str),
    )
