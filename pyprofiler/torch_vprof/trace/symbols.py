"""Decode what the ids in the ring stand for."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar

from torch_vprof.trace import format
from torch_vprof.trace.format import Record
from torch_vprof.trace.model import Frame
from torch_vprof.trace.records import BadRecord, Json, Records, count, decode, parse, required

T = TypeVar("T")

# Ids become indexes into arrays, so a corrupt one could ask for gigabytes. They count up from 1, and a
# section cannot hold more records than this.
_MAX_ID = format.MAX_KEPT // format.RECORD.size


class Site(NamedTuple):
    stack: tuple[Frame, ...]
    module: str | None


class NamedTensor(NamedTuple):
    name: str | None  # a Parameter that no module holds has none
    model: str | None


class DeviceStream(NamedTuple):
    device: str | None
    stream: int | None


@dataclass(frozen=True, slots=True)
class Symbols:
    sites: dict[int, Site]
    tensors: dict[int, NamedTensor]
    operators: dict[int, str]
    device_streams: dict[int, DeviceStream]
    intact: bool


def decode_symbols(data: bytes) -> Symbols:
    records = Records(data)

    def table(kind: Record, read: Callable[[Json], T]) -> dict[int, T]:
        decoded = {}
        for number, payload in records.of(kind).items():
            try:
                if not 0 < number <= _MAX_ID:
                    raise BadRecord
                decoded[number] = read(parse(payload))
            except BadRecord:
                records.intact = False
        return decoded

    def site(fields: Json) -> Site:
        return decode(Site, fields, stack=records.stack(count(fields, "stack")))

    device_streams = table(Record.DEVICE_STREAM, partial(decode, DeviceStream))
    return Symbols(
        sites=table(Record.SITE, site),
        tensors=table(Record.TENSOR, partial(decode, NamedTensor)),
        operators=table(Record.OPERATOR, lambda fields: required(fields, "name", str)),
        device_streams={0: DeviceStream("cpu", None), **device_streams},
        intact=records.intact,
    )
