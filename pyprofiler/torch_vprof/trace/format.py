"""The fixed structures and numbers of the format. docs/format.md defines each."""

import struct
from enum import IntEnum
from typing import NamedTuple

MAGIC = b"\x89VPROF\r\n"
VERSION = 2

HEADER = struct.Struct("<8sIIIIQQ20xI")
STATUS = struct.Struct("<14QIIiiI220s3QII")
STATUS_1 = struct.Struct("<14QIIiiI248sI")  # of version 1, whose reason fills the room of the last counts
STATUS_OFFSETS = (64, 448)
MAP_OFFSET = 1024
MAX_BLOCKS = 4096
BLOCK_SIZES = frozenset(1 << bits for bits in range(10, 25))
MAX_KEPT = 16 << 20  # the most bytes in the evidence section, and in the symbols section

RECORD_MAGIC = b"\xf5\x56"
RECORD = struct.Struct("<2sHIII")
MAX_PAYLOAD = 1 << 20
MAX_FRAMES = 1024
TALLY = struct.Struct("<4Q")
WORST_VALUES = struct.Struct("<Q3q3d")  # follows the tally, in all but the oldest traces
EFFECT = struct.Struct("<d")  # follows those, in newer traces
VALUES_STATES = {1: "disjoint", 2: "equal", 4: "changed"}

EVENT_SIZE = 48


class Section(IntEnum):
    EVIDENCE = 1
    SYMBOLS = 2
    RING = 3


class State(IntEnum):
    OPEN = 0
    COMPLETE = 1
    STOPPED = 2


class Record(IntEnum):
    IDENTITY = 1
    FRAME = 2
    STACK = 3
    EVIDENCE = 4
    TALLY = 5
    SITE = 6
    TENSOR = 7
    OPERATOR = 8
    DEVICE_STREAM = 9
    REPLICA_SET = 10
    REPLICA_LINE = 11
    REPLICA_CHECK = 12


class Kind(IntEnum):
    SAVE = 1
    WRITE = 2
    READ = 3
    OVERWRITE = 4
    BACKWARD = 5
    BACKWARD_END = 6


# The kind of an entry that is no event, but stands for some that were dropped.
GAP = 7


class Flag(IntEnum):
    STEP_IS_MARKS = 1
    FIRST_OF_STORAGE = 2
    HOOKED = 4
    BUMPED = 8
    NESTED = 16
    RAISED = 32


class Header(NamedTuple):
    magic: bytes
    version: int
    block_size: int
    max_blocks: int
    event_size: int
    capacity: int
    start: int
    crc: int


class StatusSlot(NamedTuple):
    """One of the two status slots."""

    generation: int
    events: int
    first_event: int
    evidence_bytes: int
    symbol_bytes: int
    passes: int
    marks: int
    time: int
    failed: int
    dropped_evidence: int
    dropped_symbols: int
    unchecked: int
    copies: int
    copied_bytes: int
    blocks: int
    map_crc: int
    rank: int
    world_size: int
    state: int
    reason: bytes
    saves: int | None  # these three are None in version 1
    writes: int | None
    audited_steps: int | None
    dropped_events: int
    crc: int


# The file of a frame that never ran. The frames after it are the lines that a compiled graph was made from.
GRAPH_BOUNDARY_FILE = "<compiled graph>"
