"""Decode the records of the evidence section."""

import math
from functools import lru_cache
from itertools import product
from typing import Any

from torch_vprof.trace import format
from torch_vprof.trace.model import BlindSpot, Evidence, Gradients, Identity, Moment, TensorInfo, Values
from torch_vprof.trace.records import BadRecord, Json, Records, count, decode, items, optional, parse, shape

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
    return decode(Identity, fields, world_size=count(fields, "world_size") or 1)


def decode_blind_spot(payload: bytes, tally: bytes | None, records: Records) -> BlindSpot | None:
    """Give None for any other evidence record, as a rule without parsing it."""
    fields = parse(payload) if b'"blind_spot"' in payload else {}
    if fields.get("kind") != "blind_spot":
        return None
    occurrences = decode_tally(tally, False)[0] if tally and len(tally) >= format.TALLY.size else 1
    try:
        saved, write = (_moment(optional(fields, key, dict), records).stack for key in ("saved", "write"))
    except BadRecord:  # unlike a finding, it is still true without its lines
        saved = write = ()
    return decode(BlindSpot, fields, count=occurrences, stack=saved, write_stack=write)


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
        first = optional(fields, "values", dict) or {}
        values = decode(Values, first, state=optional(first, "state", str) or "unknown")
    gradients = optional(fields, "gradients", dict)
    tensor = optional(fields, "tensor", dict)
    return decode(
        Evidence,
        fields,
        tensor=None if tensor is None else decode(TensorInfo, tensor),
        gradients=None if gradients is None else decode(Gradients, gradients),
        saved=_moment(optional(fields, "saved", dict), records),
        write=_moment(optional(fields, "write", dict), records),
        read=read,
        later=tuple([_moment(moment, records) for moment in items(fields, "later", dict)]),
        checkpoint=_optional_moment(fields, "checkpoint", records),
        use=_optional_moment(fields, "use", records),
        update=_optional_moment(fields, "update", records),
        other=_optional_moment(fields, "twin", records),
        intact=_optional_moment(fields, "intact", records),
        noticed=_optional_moment(fields, "noticed", records),
        recomputed_shape=shape(fields, "twin_shape"),
        followed=fields.get("followed") is not False,
        drift=None,
        values=values,
        count=occurrences,
        first_step=first_step,
        last_step=last_step,
        last_time=last_time,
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


def _moment(fields: Json | None, records: Records) -> Moment:
    values: tuple[Any, ...] = tuple(map((fields or {}).get, _MOMENT))
    if tuple(map(type, values)) not in _MOMENT_TYPES:
        raise BadRecord
    return Moment(records.stack(values[0] or 0), *values[1:])


def _optional_moment(fields: Json, key: str, records: Records) -> Moment | None:
    moment = optional(fields, key, dict)
    return None if moment is None else _moment(moment, records)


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
