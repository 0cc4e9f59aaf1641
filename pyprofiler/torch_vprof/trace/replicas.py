"""Decode the checks of replicas. A check's counts of writes are left for later: a healthy job needs none."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import chain, repeat

from torch_vprof.trace.format import Record
from torch_vprof.trace.model import ReplicaCheck, ReplicaLine, Replicas, ReplicaSample, ReplicaSet
from torch_vprof.trace.records import BadRecord, Records, count, items, optional, parse, required


def decode_replicas(records: Records, step_is_marks: bool) -> Replicas:
    sets = {number: _set(payload) for number, payload in records.of(Record.REPLICA_SET).items()}
    lines = {number: _line(payload, records) for number, payload in records.of(Record.REPLICA_LINE).items()}
    checks = []
    for payload in records.of(Record.REPLICA_CHECK).values():
        head, _, rest = payload.partition(b"\n")
        writes, _, hashes = rest.partition(b"\n")
        number, phase, numbers, steps, size, samples = _head(head)
        arrays = [hashes[at : at + size] for at in range(0, len(hashes), size)] if size > 0 else [b""]
        try:
            if len(arrays[-1]) != size:
                raise BadRecord
            decoded = tuple([ReplicaSample(*own, arrays[one], arrays[other]) for own, one, other in samples])
            checks.append(ReplicaCheck(sets[number], phase, *numbers, steps[step_is_marks], decoded, writes))
        except LookupError:
            raise BadRecord from None
    return Replicas(tuple(checks), lines)


def writes_of(check: ReplicaCheck) -> Iterator[tuple[int, int, list[int]]]:
    """The id of each line, the last round in which it wrote, and its writes so far to each parameter."""
    size = len(check.set.names)
    for line in items(parse(check.writes), "writes", dict):
        runs = items(line, "counts", int)
        if len(runs) % 2 or sum(map(abs, runs[1::2])) > size:
            raise BadRecord
        counts = list(chain.from_iterable(map(repeat, runs[::2], runs[1::2])))
        yield count(line, "line"), count(line, "round"), counts + [0] * (size - len(counts))


# Ranks write the same bytes for these two.
@lru_cache(maxsize=64)
def _set(payload: bytes) -> ReplicaSet:
    fields = parse(payload)
    names = {name: index for index, name in enumerate(dict.fromkeys(items(fields, "names", str)))}
    return ReplicaSet(
        optional(fields, "id", str), items(fields, "ranks", int), bool(fields.get("ddp")), names
    )


_Samples = list[tuple[tuple[bool, int], int, int]]


@lru_cache(maxsize=1024)
def _head(payload: bytes) -> tuple[int, str, tuple[int, int, int], tuple[int, int], int, _Samples]:
    fields = parse(payload)
    samples = [
        (
            (bool(each.get("optimizer")), count(each, "after")),
            count(each, "parameters"),
            count(each, "gradients"),
        )
        for each in items(fields, "samples", dict)
    ]
    if not samples:
        raise BadRecord
    numbers = count(fields, "collectives"), count(fields, "digest"), count(fields, "round")
    steps = count(fields, "pass"), count(fields, "marks")
    return (
        count(fields, "set"),
        required(fields, "phase", str),
        numbers,
        steps,
        4 * count(fields, "size"),
        samples,
    )


def _line(payload: bytes, records: Records) -> ReplicaLine:
    fields = parse(payload)
    return ReplicaLine(
        stack=records.stack(count(fields, "stack")),
        op=optional(fields, "op", str),
        gradient=bool(fields.get("gradient")),
        unreduced=bool(fields.get("unreduced")),
        forward=records.stack(count(fields, "forward")),
    )
