"""Split an evidence record into what ranks share, which is decoded once, and the numbers that are its own.

No two ranks write the same bytes: times, threads, devices, streams, versions, steps, shapes and the sizes of
changes all differ. None of those decides whether a record is a fault, what its cause is, or which lines it
names. They are cut out, and all that is left must be equal byte for byte, so a new field keeps records apart
until it is listed here. A record that is not laid out as the recorder does it is decoded whole.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple

from torch_vprof.trace import format
from torch_vprof.trace.evidence import decode_evidence, decode_tally, worst_values
from torch_vprof.trace.format import Record
from torch_vprof.trace.model import Evidence, TensorInfo, Values
from torch_vprof.trace.records import BadRecord, Records, decode, parse

REMEMBERED_PATTERNS = 1 << 13

# These match only what the decoder accepts, so cutting cannot hide a malformed record.
_NUMBER = rb"[1-9][0-9]{0,17}|0"
_PARTS = {b"number": _NUMBER, b"optional": _NUMBER + rb"|null"}
_RECORD = re.compile(
    rb'(\{[^{]*"tensor":)(\{[^}]*\}|null)'
    rb'(,"saved":[^}]*\},"write":[^}]*\},"read":[^}]*"time":(%(number)s)),'
    rb'"pass":(%(number)s),"marks":(%(number)s)(\}.*),'
    rb'"values":\{"state":"[a-z]+","changed":(?:%(optional)s),"elements":(?:%(optional)s),'
    rb'"largest":(?:[0-9](?:\.[0-9]+)?(?:e[-+][0-9]+)?|null)\}(,".*|)\}' % _PARTS,
    re.DOTALL,
)
# A null time is left in, since it tells that the moment was not seen.
_MOMENT = re.compile(
    rb'"version":(?:%(optional)s),"thread":(?:%(optional)s),"device":(?:"[a-z0-9:]*"|null),'
    rb'"stream":(?:%(optional)s),"time":(?:%(number)s)\}' % _PARTS
)
_FULL_TALLY = format.TALLY.size + format.WORST_VALUES.size


@dataclass(frozen=True, slots=True, eq=False)
class Pattern:
    """Evidence whose numbers mean nothing. Records that differ only in theirs get the same object."""

    evidence: Evidence


class RecordSummary(NamedTuple):
    """As much of one record as it takes to count it, and to tell whether it is the one to show."""

    pattern: Pattern
    tensor: TensorInfo | None
    values: Values
    occurrences: int
    first_step: int
    last_step: int
    read_time: int
    decode: Callable[[], Evidence]


_patterns: dict[object, Pattern] = {}


def summarizer(records: Records, step_is_marks: bool) -> Callable[[bytes, bytes | None], RecordSummary]:
    """Give a function of a record and its tally, which raises `BadRecord` where `decode_evidence` does."""
    # Each trace numbers its own stacks, so equal ids mean the same only under equal tables.
    stacks = _token(tuple(records.of(Record.FRAME).items()), tuple(records.of(Record.STACK).items()))

    def summarize(payload: bytes, tally: bytes | None) -> RecordSummary:
        in_full = partial(decode_evidence, payload, tally, records, step_is_marks)
        match = _RECORD.fullmatch(payload)
        if match is None or tally is None or len(tally) < _FULL_TALLY:
            return _whole(in_full())
        head, tensor_json, moments, time, passes, marks, rest, tail = match.groups()
        shared = _MOMENT.sub(b'"time":0}', moments + rest + tail)
        values = worst_values(tally[format.TALLY.size :])
        try:
            tensor, named = _tensor(tensor_json)
            key = stacks, head, named, shared, values.state
            pattern = _patterns.get(key)
            if pattern is None:
                if len(_patterns) >= REMEMBERED_PATTERNS:
                    _patterns.clear()
                blank = b"%s%s%s}" % (head, tensor_json, shared)
                pattern = _patterns[key] = Pattern(decode_evidence(blank, tally, records, False))
        except BadRecord:
            return _whole(in_full())
        occurrences, last_step, _ = decode_tally(tally, step_is_marks)
        first_step = int(marks if step_is_marks else passes)
        return RecordSummary(pattern, tensor, values, occurrences, first_step, last_step, int(time), in_full)

    return summarize


def _whole(evidence: Evidence) -> RecordSummary:
    numbers = evidence.count, evidence.first_step, evidence.last_step, evidence.read.time or 0
    return RecordSummary(Pattern(evidence), evidence.tensor, evidence.values, *numbers, lambda: evidence)


@lru_cache(maxsize=64)
def _token(*tables: object) -> object:
    """Stand for the tables in a key, where they would be hashed for each record."""
    return object()


@lru_cache(maxsize=REMEMBERED_PATTERNS)
def _tensor(payload: bytes) -> tuple[TensorInfo | None, object]:
    """Give the tensor, and the part of it that belongs to the pattern."""
    if payload == b"null":
        return None, None
    tensor = decode(TensorInfo, parse(payload))
    return tensor, (tensor.name, tensor.owner, tensor.dtype)
