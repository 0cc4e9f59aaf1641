"""What a trace's status and evidence say, as plain values. docs/format.md defines each field.

`records.decode` reads a plain field from the JSON key of the same name, so renaming one changes the format.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Status = Literal["complete", "running", "interrupted", "stopped", "damaged"]


class TraceError(Exception):
    """A trace cannot be read. The message names the file and the cause."""


class _Plain:
    """Pickles faster than a dataclass with slots does. Workers send a few dozen of these for each rank."""

    __slots__: tuple[str, ...] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple([getattr(self, name) for name in self.__slots__])


@dataclass(frozen=True, slots=True)
class Frame(_Plain):
    file: str
    line: int
    function: str
    qualname: str
    origin: str
    source: tuple[str, ...] = ()
    end_line: int | None = None
    column: int | None = None
    end_column: int | None = None
    subscript: bool = False
    takes_inplace: bool = False
    grad_switched: bool = False
    edited: bool = False  # the file no longer holds what ran, so there is no source


# A large job has hundreds of thousands of each of these three, and tuples are the quickest to make and hash.
class Moment(NamedTuple):
    """A save, a write or a backward call. The stack is empty where it was not seen."""

    stack: tuple[Frame, ...] = ()
    module: str | None = None
    module_type: str | None = None
    op: str | None = None
    version: int | None = None
    device: str | None = None
    stream: int | None = None
    thread: int | None = None
    time: int | None = None


class TensorInfo(NamedTuple):
    name: str | None
    owner: str | None
    shape: tuple[int, ...] | None
    dtype: str | None
    device: str | None


class Values(NamedTuple):
    state: str = "unknown"
    changed: int | None = None
    elements: int | None = None
    largest: float | None = None
    # Older traces have none of these.
    compared: int | None = None  # less than `elements` where only a part of the save was copied
    relative: float | None = None
    magnitude: float | None = None  # the largest saved value among the changed elements
    unbounded: bool = False  # the change is infinite, or a NaN, or the saved values were all 0
    effect: float | None = None  # the largest that a replay measured; it may be infinite


@dataclass(frozen=True, slots=True)
class Gradients(_Plain):
    """What surrounded a NaN."""

    loss_scale: float | None
    half_precision: bool
    largest_input: float
    infinite_input: bool
    infinite_output: bool
    leaf_attributes: tuple[str, ...]


class ReplicaSet(NamedTuple):
    id: str | None
    ranks: tuple[int, ...]
    ddp: bool
    names: dict[str, int]  # each parameter's position in the hashes and in the counts of writes


class ReplicaLine(NamedTuple):
    stack: tuple[Frame, ...]
    op: str | None
    gradient: bool
    unreduced: bool
    forward: tuple[Frame, ...]


class ReplicaSample(NamedTuple):
    optimizer: bool
    after: int
    parameters: bytes
    gradients: bytes


class ReplicaCheck(NamedTuple):
    set: ReplicaSet
    phase: str
    collectives: int
    digest: int
    round: int
    step: int
    samples: tuple[ReplicaSample, ...]
    writes: bytes  # for `replicas.writes_of`


class Replicas(NamedTuple):
    checks: tuple[ReplicaCheck, ...] = ()
    lines: Mapping[int, ReplicaLine] = {}


class Drift(NamedTuple):
    """What only a `replica_drift` has. No trace holds one: it comes of comparing several."""

    last_agreed: int | None  # the step
    group: tuple[int, ...]
    parameters: int
    certain: bool  # of the line
    uneven: str | None  # the finding's ranks alone have "made" or "skipped" the write
    ddp: bool
    other_reductions: bool  # the pass before the write had some
    at_end: bool  # the first comparison that differed came after the last step


@dataclass(frozen=True, slots=True)
class Evidence(_Plain):
    """An evidence record joined with its tally."""

    kind: str
    raised: bool
    node: str | None
    role: str | None
    needed: tuple[bool, ...]
    tensor: TensorInfo | None
    saved: Moment
    write: Moment
    read: Moment
    later: tuple[Moment, ...]
    checkpoint: Moment | None
    hooked: bool
    recomputed: bool
    approximate: bool
    updated: bool
    values: Values
    count: int
    first_step: int
    last_step: int
    last_time: int
    followed: bool = True
    reread: bool = False
    pinned: bool = False
    training: bool | None = None
    gradients: Gradients | None = None
    sampled: bool = False
    refilled: bool = False
    stashed: bool = False
    traced: bool = False
    survived: bool = False
    used: bool = False
    unexplained: bool = False
    unpacked: bool = False
    lent: bool = False
    cached: str | None = None  # the operator whose result a selective checkpoint kept
    use: Moment | None = None  # of a view whose base had been written
    strides: tuple[int, ...] | None = None
    shift: int | None = None
    drift: Drift | None = None
    update: Moment | None = None
    other: Moment | None = None  # the recomputed save, or the other call that gave DDP a gradient
    intact: Moment | None = None
    noticed: Moment | None = None
    differs: str | None = None
    holder: str | None = None
    refused: str | None = None
    attribute: str | None = None
    recomputed_shape: tuple[int, ...] | None = None
    # With `repair`, one of these is set: the size of the copy that backward read, or why it read none.
    repair_bytes: int | None = None
    unrepaired: str | None = None


@dataclass(frozen=True, slots=True)
class BlindSpot(_Plain):
    """Something that the recorder could not check. The stack is where it first arose, and may be empty."""

    reason: str
    count: int
    stack: tuple[Frame, ...] = ()
    write_stack: tuple[Frame, ...] = ()  # where it is about a change whose writer was seen


@dataclass(frozen=True, slots=True)
class Identity(_Plain):
    rank: int = 0
    world_size: int = 1
    rank_source: str | None = None
    host: str | None = None
    pid: int | None = None
    process: str | None = None
    launcher_id: str | None = None
    run_id: str | None = None
    rendezvous: str | None = None
    attempt: int = 0
    torch: str | None = None
    python: str | None = None
    nan: bool = False
    deep: bool = False
    error: str | None = None
    audit: bool | None = None
    command: str | None = None
    message: str | None = None  # those words of the error's that are known to be PyTorch's
    error_place: str | None = None
    escaped: str | None = None  # the type and place of an error that left `record()` in a child process


@dataclass(frozen=True, slots=True)
class Trace(_Plain):
    """One file without its ring. `start` is Unix time; the other times count from it. All in ns."""

    path: str
    identity: Identity
    status: Status
    reason: str | None  # why it is stopped or damaged
    start: int
    updated: int
    failed: int | None
    steps: int
    events: int
    overwritten: int
    dropped_evidence: int
    dropped_symbols: int
    unchecked: int
    copies: int
    copied_bytes: int
    evidence: tuple[Evidence, ...]
    passes: int
    saves: int | None  # format 1 lacks these three
    writes: int | None
    audited_steps: int | None
    blind_spots: tuple[BlindSpot, ...]  # one for each reason, or for each pair of lines where it has two
    dropped_events: int = 0
    replicas: Replicas = field(default=Replicas(), compare=False, repr=False)
