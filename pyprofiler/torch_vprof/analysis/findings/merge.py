"""Joins findings of one kind at one pair of locations, within a trace or across traces."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache

from torch_vprof.analysis.findings.causes import CAUSES
from torch_vprof.analysis.findings.example import Example
from torch_vprof.analysis.findings.finding import Finding, Onset, Repairs, Share
from torch_vprof.trace.model import TensorInfo, Values

_CAUSE_ORDER: dict[str | None, int] = {cause: index for index, cause in enumerate(CAUSES)}
# The most harmful occurrence becomes the example. Otherwise the advice could call a write harmless although
# it changed values at another step or on another rank.
_HARM_ORDER = {"changed": 0, "equal": 2, "disjoint": 3}


def merge(findings: Iterable[Finding]) -> list[Finding]:
    """Those at which PyTorch raised come first, then the earliest; but silent ones go by their effect.

    The order of the input is irrelevant.
    """
    groups: dict[object, list[Finding]] = {}
    for finding in findings:
        groups.setdefault(finding.key, []).append(finding)
    merged = _without_explained(_with_writers_named([_join(group) for group in groups.values()]))
    merged.sort(key=lambda finding: (not finding.raised, finding.first_step, finding.key))
    silent = [finding for finding in merged if finding.kind == "silent"]
    worst_first = iter(sorted(silent, key=lambda finding: -(finding.effect or 0)))
    return [next(worst_first) if finding.kind == "silent" else finding for finding in merged]


def _with_writers_named(findings: list[Finding]) -> list[Finding]:
    """A change is first seen without its writer, which a search or a copy names when it comes again."""
    named = sorted((finding for finding in findings if finding.write.stack), key=lambda finding: finding.key)
    groups = {finding.key: [finding] for finding in named}
    for unnamed in (finding for finding in findings if not finding.write.stack):
        same = next((finding for finding in named if _is_same_change(unnamed, finding)), unnamed)
        groups.setdefault(same.key, []).append(unnamed)
    return [_join(group) for group in groups.values()]


def _is_same_change(unnamed: Finding, named: Finding) -> bool:
    one, other = unnamed.example.evidence, named.example.evidence
    return (
        one.kind in ("silent", "shared_gradient")
        and (one.kind, one.node, unnamed.saved.key) == (other.kind, other.node, named.saved.key)
        and (other.traced or other.refilled or not one.followed)
    )


def _without_explained(findings: list[Finding]) -> list[Finding]:
    """A checkpoint recomputes something else whenever one of its saves has changed, which says more.

    A change that was repaired explains nothing.
    """
    silent = [finding for finding in findings if finding.kind == "silent" and not finding.repaired]
    return [
        finding
        for finding in findings
        if finding.kind != "recompute_mismatch"
        or finding.raised
        or not any(_is_inside(other, finding) for other in silent)
    ]


def _is_inside(silent: Finding, mismatch: Finding) -> bool:
    if silent.example.evidence.hooked and mismatch.example.evidence.unexplained:
        return False  # the changed save came later in the forward than the first difference
    checkpoint = silent.example.evidence.checkpoint
    frames = (*silent.saved.stack, *(checkpoint.stack if checkpoint else ()))
    return mismatch.write.shown in frames and set(mismatch.ranks) <= set(silent.ranks)


def _join(group: list[Finding]) -> Finding:
    if len(group) == 1:
        return group[0]
    values = [finding.example.evidence.values for finding in group]
    shares = _join_shares(share for finding in group for share in finding.shares)
    tensors = (tensor for finding in group for tensor in finding.tensors)
    first_steps = [finding.first_step for finding in group]
    return joined(
        group, with_worst(min(group, key=_preference).example, values), shares, tensors, first_steps
    )


def joined(
    group: Sequence[Finding],
    example: Example,
    shares: tuple[Share, ...],
    tensors: Iterable[TensorInfo],
    first_steps: Sequence[int],
) -> Finding:
    return Finding(
        example=example,
        shares=shares,
        tensors=sorted_tensors(tensors),
        saved_modules=_sorted_names(frozenset(name for finding in group for name in finding.saved_modules)),
        write_modules=_sorted_names(frozenset(name for finding in group for name in finding.write_modules)),
        raised=any(finding.raised for finding in group),
        repairs=Repairs.joined({finding.repairs for finding in group}),
        earliest=_earliest(group, first_steps),
    )


def _earliest(findings: Sequence[Finding], first_steps: Sequence[int]) -> Onset:
    """Within the first step, the first by name. A change whose writer was named later gets that writer."""
    step = min(first_steps)
    first = min(
        (finding for finding, own in zip(findings, first_steps, strict=True) if own == step),
        key=lambda finding: _onset_order(finding.onset),
    )
    if first.write.stack:
        return first.onset
    named = min((each.onset for each in findings if each.write.stack), key=_onset_order, default=first.onset)
    return first.onset._replace(cause=named.cause, write_op=named.write_op)


@lru_cache(maxsize=1 << 14)
def _onset_order(onset: Onset) -> list[tuple[bool, tuple[str, str]]]:
    return [(name is None, _natural(name or "")) for name in onset]


def with_worst(example: Example, values: Sequence[Values]) -> Example:
    """The worst change and the worst effect may each be those of another occurrence."""
    own = example.evidence.values
    effect = max((each.effect for each in values if each.effect is not None), default=None)
    worst = min((own, *values), key=harm)._replace(effect=effect)
    return example if worst == own else example._replace(evidence=replace(example.evidence, values=worst))


def harm(values: Values) -> tuple[float, ...]:
    """The worst sorts first."""
    relative = math.inf if values.unbounded else values.relative or 0
    return _HARM_ORDER.get(values.state, 1), -relative, -(values.largest or 0), -(values.changed or 0)


def _preference(finding: Finding) -> tuple[float, ...]:
    evidence = finding.example.evidence
    place = preference(finding, harm(evidence.values), evidence.first_step, evidence.read.time or 0)
    return *place, evidence.saved.time or 0


def preference(finding: Finding, harm: tuple[float, ...], first_step: int, time: int) -> tuple[float, ...]:
    """The best example sorts first. The numbers come apart, since alike records differ only in those."""
    example = finding.example
    evidence = example.evidence
    return (
        _CAUSE_ORDER.get(example.cause, 0),
        evidence.noticed is None,
        *harm,
        not evidence.updated,  # one stale parameter is enough to rule out retain_graph
        evidence.approximate,
        not evidence.raised,
        first_step,
        example.rank,
        time,
    )


def _join_shares(shares: Iterable[Share]) -> tuple[Share, ...]:
    by_rank: dict[int, Share] = {}
    for share in shares:
        if known := by_rank.get(share.rank):
            steps = min(known.first_step, share.first_step), max(known.last_step, share.last_step)
            share = Share(share.rank, known.occurrences + share.occurrences, *steps)
        by_rank[share.rank] = share
    return tuple(sorted(by_rank.values()))


def sorted_tensors(tensors: Iterable[TensorInfo]) -> tuple[TensorInfo, ...]:
    return tuple(sorted(set(tensors), key=_tensor_order))


# Ranks share the tuple, which also makes it cheap to send from a worker.
@lru_cache(maxsize=256)
def _sorted_names(names: frozenset[str]) -> tuple[str, ...]:
    return tuple(sorted(names, key=_natural))


@lru_cache(maxsize=1 << 14)
def _natural(name: str) -> tuple[str, str]:
    """Puts `blocks.2` before `blocks.10`."""
    return re.sub(r"[0-9]+", lambda number: number[0].zfill(12), name), name


def _tensor_order(tensor: TensorInfo) -> tuple[object, ...]:
    return (
        _natural(tensor.name or ""),
        tensor.shape or (),
        tensor.dtype or "",
        tensor.device or "",
        tensor.owner or "",
    )
