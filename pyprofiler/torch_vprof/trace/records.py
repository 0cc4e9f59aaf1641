"""Split the evidence or the symbols section into its checksummed records."""

import json
import math
import struct
from collections import defaultdict
from collections.abc import Callable
from functools import cache, lru_cache
from inspect import Parameter, signature
from typing import Any, TypeVar, cast
from zlib import crc32

from torch_vprof.trace import format
from torch_vprof.trace.format import Record
from torch_vprof.trace.model import Frame

T = TypeVar("T")
Json = dict[str, Any]

# After a bad record we search for the next magic number, and each false match costs a checksum of up to
# 1 MiB. Without a bound on those bytes, a file of garbage would take hours.
_SEARCH_BUDGET = 64 << 20


class BadRecord(Exception):
    """A record is malformed, or refers to one that is lost."""


class Records:
    """The payloads of one section, by type and id, in the order of writing."""

    def __init__(self, data: bytes) -> None:
        self.intact = True
        self._payloads: defaultdict[int, dict[int, bytes]] = defaultdict(dict)
        self._stacks: dict[int, tuple[Frame, ...]] = {0: ()}
        self._split(data)

    def of(self, kind: Record) -> dict[int, bytes]:
        return self._payloads[kind]

    def stack(self, number: int) -> tuple[Frame, ...]:
        """Give a whole stack or none: one with a frame missing would blame another line."""
        if number not in self._stacks:
            frames = self._payloads[Record.FRAME]
            try:
                payload = self._payloads[Record.STACK][number]
                ids = struct.unpack(f"<{min(len(payload) // 4, format.MAX_FRAMES)}I", payload)
                self._stacks[number] = _stack(tuple([frames[frame] for frame in ids]))
            except (KeyError, struct.error):
                raise BadRecord from None
        return self._stacks[number]

    def _split(self, data: bytes) -> None:
        position = wasted = 0
        disputed = set()
        end, head, unpack = len(data), format.RECORD.size, format.RECORD.unpack_from
        while 0 <= position <= end - head and wasted < _SEARCH_BUDGET:
            magic, kind, number, length, crc = unpack(data, position)
            body = position + head
            if magic == format.RECORD_MAGIC and length <= format.MAX_PAYLOAD and body + length <= end:
                payload = data[body : body + length]
                if crc32(payload, crc32(data[position : body - 4])) == crc:
                    payloads = self._payloads[kind]
                    if number in payloads and kind in (Record.FRAME, Record.STACK):
                        disputed.add((kind, number))
                    payloads[number] = payload
                    position = body + length
                    continue
                wasted += length
            self.intact = False
            wasted += 256
            position = data.find(format.RECORD_MAGIC, position + 1)
        for kind, number in disputed:
            del self._payloads[kind][number]
        if disputed or position != len(data):
            self.intact = False


def parse(payload: bytes) -> Json:
    try:
        fields = json.loads(payload.decode(errors="surrogateescape"))
    except (ValueError, RecursionError):
        raise BadRecord from None
    if type(fields) is not dict:
        raise BadRecord
    return fields


def optional(fields: Json, key: str, kind: type[T]) -> T | None:
    value = fields.get(key)
    if value is None or type(value) is kind:
        return value
    raise BadRecord


def required(fields: Json, key: str, kind: type[T]) -> T:
    value = optional(fields, key, kind)
    if value is None:
        raise BadRecord
    return value


def items(fields: Json, key: str, kind: type[T]) -> tuple[T, ...]:
    values = optional(fields, key, list) or ()
    for value in values:
        if type(value) is not kind:
            raise BadRecord
    return tuple(values)


def count(fields: Json, key: str) -> int:
    """Read a number that must fit in a table's column; null is 0."""
    value = optional(fields, key, int) or 0
    if abs(value) >= 1 << 62:
        raise BadRecord
    return value


def real(fields: Json, key: str) -> float | None:
    # JSON writes 2.0 as 2 as readily, and Python's parser lets NaN through.
    number = fields.get(key)
    try:
        return float(number) if number is not None and math.isfinite(number) else None
    except (TypeError, OverflowError):
        raise BadRecord from None


def shape(fields: Json, key: str) -> tuple[int, ...] | None:
    return None if fields.get(key) is None else items(fields, key, int)


_READERS: dict[object, Callable[[Json, str], object]] = {
    str: lambda fields, key: required(fields, key, str),
    str | None: lambda fields, key: optional(fields, key, str),
    bool: lambda fields, key: bool(fields.get(key)),
    bool | None: lambda fields, key: optional(fields, key, bool),
    int: count,
    int | None: lambda fields, key: optional(fields, key, int),
    float: lambda fields, key: real(fields, key) or 0,
    float | None: real,
    tuple[str, ...]: lambda fields, key: items(fields, key, str),
    tuple[bool, ...]: lambda fields, key: tuple(map(bool, optional(fields, key, list) or ())),
    tuple[int, ...] | None: shape,
}


def decode(kind: type[T], fields: Json, /, **given: object) -> T:
    """Make a dataclass or a named tuple. A field that is not given is read by its name and its annotation."""
    values = []
    for name, read, default in _readers(cast(type, kind)):
        if name in given:
            values.append(given[name])
        else:  # most keys are absent from most records, and a default costs no call
            values.append(read(fields, name) if name in fields or default is Parameter.empty else default)
    return kind(*values)


@cache
def _readers(kind: type) -> list[tuple[str, Any, object]]:
    hints, parameters = kind.__annotations__, signature(kind).parameters
    return [(name, _READERS.get(hints[name]), each.default) for name, each in parameters.items()]


# The ranks of a job run the same code, so they share stacks and frames instead of parsing each anew.
@lru_cache(maxsize=2048)
def _stack(payloads: tuple[bytes, ...]) -> tuple[Frame, ...]:
    return tuple(map(_frame, payloads))


@lru_cache(maxsize=8192)
def _frame(payload: bytes) -> Frame:
    fields = parse(payload)
    return decode(Frame, fields, qualname=optional(fields, "qualname", str) or fields.get("function"))
