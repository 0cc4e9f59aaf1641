"""Read and check the ring of events, a piece at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torch_vprof.trace import format
from torch_vprof.trace.container import Container, open_container
from torch_vprof.trace.format import Flag, Kind, Section, State
from torch_vprof.trace.model import Trace, TraceError
from torch_vprof.trace.reader import is_alive
from torch_vprof.trace.records import Records
from torch_vprof.trace.symbols import Symbols, decode_symbols

Array = NDArray[Any]

EVENT = np.dtype(
    [
        ("time", "<i8"),
        ("value", "<i8"),
        ("site", "<u4"),
        ("aux", "<u4"),
        ("tensor", "<u4"),
        ("storage", "<u4"),
        ("version", "<u4"),
        ("step", "<u4"),
        ("op", "<u2"),
        ("device_stream", "<u2"),
        ("kind", "u1"),
        ("flags", "u1"),
        ("check", "<u2"),
    ]
)

# A piece stays in the processor's cache while its fields are picked out one by one.
_PIECE = 16384
_TURNS = 65535


@dataclass(frozen=True, slots=True)
class Coverage:
    """How much of one trace's run its ring still holds."""

    rank: int
    path: str
    events: int
    overwritten: int
    damaged: int
    symbols_lost: bool  # some events have no line, module or name
    first_step: int | None
    last_step: int | None
    dropped: int = 0  # while the file system stalled

    @property
    def partial(self) -> bool:
        return bool(self.overwritten or self.damaged or self.dropped)


@contextmanager
def open_ring(trace: Trace) -> Iterator["Ring"]:
    """Open the ring as it is now, which for a running job is later than `trace`."""
    alive = is_alive(trace.identity)
    with open_container(trace.path) as container:
        if container.header.start != trace.start:
            raise TraceError(f"{trace.path}: a later run has replaced this trace; analyse it again")
        yield Ring(trace, container, alive)


class Ring:
    def __init__(self, trace: Trace, container: Container, alive: bool) -> None:
        self.trace = trace
        self._container = container
        self._alive = alive
        self._overwritten = container.oldest_event
        self._steps: tuple[int, int] | None = None
        self._stored = container.available(Section.RING) // format.EVENT_SIZE
        self.symbols_section = container.read_kept(Section.SYMBOLS)
        self.limit = min(self._stored, container.status.events - container.oldest_event)
        self.damaged = 0
        self.last_gap = -1  # the number of the latest event that could not be read

    @cached_property
    def symbols(self) -> Symbols:
        return decode_symbols(self.symbols_section)

    def pieces(self) -> Iterator[tuple[Array, Array]]:
        """Yield the numbers and the sound events, oldest first. Each piece reuses the last one's memory."""
        container = self._container
        number, end, capacity = container.oldest_event, container.status.events, container.header.capacity
        buffer = np.empty(min(_PIECE, self.limit) * format.EVENT_SIZE, np.uint8)
        while number < end:
            turn, index = divmod(number, capacity)
            wanted = min(end - number, capacity - index)
            count = max(0, min(wanted, _PIECE, self._stored - index))
            view = buffer[: count * format.EVENT_SIZE].data
            count = container.read_into(Section.RING, index * format.EVENT_SIZE, view) // format.EVENT_SIZE
            if not count:
                self.damaged += wanted
                number += wanted
                self.last_gap = number - 1
                continue
            numbers, events = self._sound(number, turn, buffer[: count * format.EVENT_SIZE])
            number += count
            if len(events):
                if container.status.marks:
                    events["step"] *= events["flags"] & Flag.STEP_IS_MARKS.value
                steps = events["step"]
                self._steps = (self._steps[0] if self._steps else int(steps[0]), int(steps[-1]))
                yield numbers, events

    def coverage(self) -> Coverage:
        """Describe what `pieces` has yielded."""
        status = self._container.status
        first_step, last_step = self._steps or (None, None)
        return Coverage(
            rank=self.trace.identity.rank,
            path=self.trace.path,
            events=status.events,
            overwritten=self._overwritten,
            damaged=self.damaged,
            symbols_lost=bool(status.dropped_symbols) or not self.symbols.intact,
            first_step=first_step,
            last_step=last_step,
            dropped=status.dropped_events,
        )

    def _sound(self, first: int, turn: int, data: Array) -> tuple[Array, Array]:
        events = data.view(EVENT)
        numbers = np.arange(first, first + len(events))
        checks = _checks(data)
        keep = checks == 1 + turn % _TURNS
        if not keep.all():
            bad = np.flatnonzero(~keep)
            self.last_gap = first + int(bad[-1])
            overwritten = self._overtaken(first, turn, checks, bad)
            self._overwritten += overwritten
            self.damaged += len(bad) - overwritten
        if len(gaps := np.flatnonzero(keep & (events["kind"] == format.GAP))):
            self.last_gap = max(self.last_gap, first + int(gaps[-1]))
        keep &= events["kind"] - np.uint8(1) < len(Kind)
        return (numbers, events) if keep.all() else (numbers[keep], events[keep])

    def _overtaken(self, first: int, turn: int, checks: Array, bad: Array) -> int:
        """Count the events that fail their check because they were overwritten, which is not damage.

        The writer stores events before the status that counts them. So the slots that the status gives as the
        oldest may already hold events of the ring's next turn.
        """
        if self._alive:
            return len(bad)
        if first != self._overwritten or (
            self._container.status.state == State.COMPLETE and not self._container.stale
        ):
            return 0
        # The writer is dead, so only a run of the oldest events can be of the next turn. The event after that
        # run may be half written, if the kill came in the middle of it.
        later = checks == 1 + (turn + 1) % _TURNS
        run = len(later) if later.all() else int(later.argmin())
        return run + int(first + run > self._container.oldest_event and run in bad)


def _checks(data: Array) -> Array:
    words = data.view("<u8").reshape(-1, format.EVENT_SIZE // 8)
    folded = words[:, 0] ^ words[:, 1]
    for column in range(2, words.shape[1]):
        folded ^= words[:, column]
    folded ^= folded >> np.uint64(32)
    folded ^= folded >> np.uint64(16)
    return np.asarray(folded, np.uint16)


def ring_damage(trace: Trace) -> str | None:
    """Check the parts of a file that `read_trace` leaves unread."""
    with open_ring(trace) as ring:
        for _ in ring.pieces():
            pass
    if ring.damaged:
        return f"{ring.damaged:,} of its events are damaged"
    return None if _is_intact(ring.symbols_section) else "the names of some of its events are damaged"


@lru_cache(maxsize=8)  # ranks that run the same code differ in little but their device's index
def _is_intact(section: bytes) -> bool:
    """By the checksums. Decoding the names would take longer than the rest of a small trace's analysis."""
    return Records(section).intact
