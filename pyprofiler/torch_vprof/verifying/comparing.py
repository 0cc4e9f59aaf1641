"""How far what one backward pass gives is from what another gives."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from operator import itemgetter
from typing import NamedTuple

import numpy

from torch_vprof.recording.trial.protocol import Digest, Pass

# A gradient that is 0 in theory, like that of a bias before batch norm, is all rounding. So each tensor's
# error is set against its own norm plus this share of the norm of all.
_SHARE_OF_ALL = 0.01


class Difference(NamedTuple):
    name: str
    shape: tuple[int, ...]
    error: float  # the norm of the difference
    norm: float  # of the tensor in the reference run


def distance(reference: Pass, other: Pass) -> float:
    """The largest relative error of a loss or a gradient. Infinite where one pass lacks a tensor."""
    groups = [differences(reference.losses, other.losses), differences(reference.gradients, other.gradients)]
    if reference.allowed:  # its gradients are unknown, and its losses may be too
        if not (other.gradients or other.allowed):
            return math.inf
        # Equal losses do not show that an edit has cut a leaf off, or has put a result in a leaf's place.
        if Counter(reference.reached) - Counter(other.reached) or other.reuses_graph > reference.reuses_graph:
            return math.inf
        groups = groups[: bool(reference.losses)]
    return max((error for group in groups for error in relative_errors(group)), default=0.0)


def state_errors(reference: Pass, other: Pass) -> dict[str, float]:
    """The relative error of each tensor that both runs hold under one name."""
    names = {each.name for each in reference.state} & {each.name for each in other.state}
    group = differences(
        *([each for each in noted.state if each.name in names] for noted in (reference, other))
    )
    # The median, since a data set in memory would dwarf all else.
    floor = _SHARE_OF_ALL * statistics.median([each.norm for each in group] or [0])
    return dict(
        sorted(((each.name, ratio(each.error, each.norm + floor)) for each in group), key=itemgetter(1))
    )


def has_gradient(noted: Pass) -> bool:
    """Two runs that give nothing but NaNs are equal whatever an edit does."""
    return any(numpy.isfinite(numpy.frombuffer(each.sums)).any() for each in noted.gradients)


def relative_errors(group: Sequence[Difference]) -> list[float]:
    floor = _SHARE_OF_ALL * math.hypot(*(each.norm for each in group))
    return [ratio(each.error, each.norm + floor) for each in group]


def ratio(error: float, norm: float) -> float:
    return error and (error / norm if 0 < norm < math.inf else math.inf)


def differences(reference: Sequence[Digest], other: Sequence[Digest]) -> list[Difference]:
    expected, got = _by_identity(reference), _by_identity(other)
    return [Difference(*key[:2], *_norms(expected.get(key), got.get(key))) for key in expected | got]


def _by_identity(digests: Sequence[Digest]) -> dict[tuple[str, tuple[int, ...], int], bytes]:
    """Tensors of one name and shape, as in two copies of a model, go by their order in the graph."""
    seen: Counter[tuple[str, tuple[int, ...]]] = Counter()
    found = {}
    for name, shape, sums in digests:
        found[name, shape, seen[name, shape]] = sums
        seen[name, shape] += 1
    return found


def _norms(true: bytes | None, got: bytes | None) -> tuple[float, float]:
    if true is None or got is None or len(true) != len(got):
        return math.inf, 0.0
    expected, actual = numpy.frombuffer(true), numpy.frombuffer(got)
    finite = numpy.isfinite(expected)  # a loss scaler overflows on purpose
    if (finite != numpy.isfinite(actual)).any():
        return math.inf, math.hypot(*expected[finite])
    return math.hypot(*(actual[finite] - expected[finite])), math.hypot(*expected[finite])
