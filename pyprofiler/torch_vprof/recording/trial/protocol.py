"""What `vprof fix` and the processes of its command tell each other.

Each process connects to a socket at its first backward pass, sends a `Pass` after each, and waits for a byte.
It exits if the socket closes instead. So it stops between two passes, never while it writes a checkpoint.
"""

import json
import os
from typing import NamedTuple

VARIABLE = "VPROF_TRIAL"


class Mode(NamedTuple):
    """The ways past what repair does not get a program past."""

    plain: bool = False  # call checkpointed functions directly, and clone every save
    lenient: bool = False  # let through the writes that autograd refuses
    retains: bool = False  # let no backward pass free its graph


class Plan(NamedTuple):
    socket: str
    edited: dict[str, str]  # a source's real path, and the file that is served in its place
    # Whether a process that is stopped runs its `finally` blocks. They remove its lock files, if those are
    # real, but may also upload a model that has trained for three steps.
    unwinds: bool
    mode: Mode

    def encode(self) -> str:
        return json.dumps(self)

    @staticmethod
    def of_this_run() -> "Plan | None":
        if encoded := os.environ.get(VARIABLE):
            socket, edited, unwinds, mode = json.loads(encoded)
            return Plan(socket, edited, unwinds, Mode(*mode))
        return None


class Digest(NamedTuple):
    """A few sums over a tensor, from which the norm of its difference from another can be estimated."""

    name: str  # empty for a loss, and for the gradient of a tensor that no module holds
    shape: tuple[int, ...]
    sums: bytes  # doubles


class Pass(NamedTuple):
    rank: int
    losses: tuple[Digest, ...]
    gradients: tuple[Digest, ...]  # none where the pass raised, or they could not be read
    allowed: int = 0  # how many lines have had a refused write let through so far
    # The name and shape of each leaf that the losses depend on, also through such a write.
    reached: tuple[tuple[str, tuple[int, ...]], ...] = ()
    reuses_graph: bool = False  # an earlier pass has run through some of its nodes
    state: tuple[Digest, ...] = ()  # the tensors that the program holds as the pass begins, under each name
