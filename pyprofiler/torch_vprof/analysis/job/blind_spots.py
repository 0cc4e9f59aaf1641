"""What the ranks of a job could not check, joined by reason."""

from collections.abc import Iterable
from typing import NamedTuple

from torch_vprof.analysis.findings.handlers import without_handlers
from torch_vprof.analysis.findings.locations import Location, locate
from torch_vprof.analysis.findings.stacks import Stack
from torch_vprof.trace.model import BlindSpot, Trace


class JobBlindSpot(NamedTuple):
    reason: str
    occurrences: int
    ranks: tuple[int, ...]
    location: Location  # where it first arose, on the lowest rank that knows
    write: Location  # of the change, for the reasons that are about one


def _located(stack: Stack) -> Location:
    return locate(without_handlers(stack))


def blind_spots(traces: Iterable[Trace]) -> list[JobBlindSpot]:
    """One for each reason, and for each pair of lines where the writer is known. The most frequent first."""
    groups: dict[object, list[tuple[int, BlindSpot]]] = {}
    for trace in traces:
        for spot in trace.blind_spots:
            lines = (_located(spot.stack).key, _located(spot.write_stack).key) if spot.write_stack else None
            groups.setdefault((spot.reason, lines), []).append((trace.identity.rank, spot))
    joined = [
        JobBlindSpot(
            spots[0][1].reason,
            sum(spot.count for _, spot in spots),
            tuple(sorted({rank for rank, _ in spots})),
            _located(next((spot.stack for _, spot in spots if spot.stack), ())),
            _located(spots[0][1].write_stack),
        )
        for spots in groups.values()
    ]
    return sorted(joined, key=lambda spot: (-spot.occurrences, spot.reason))
