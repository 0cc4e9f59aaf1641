"""How counts, ranks, modules and lines are written in every format that people read."""

import math
import os
import re
from collections.abc import Iterable, Sequence
from datetime import datetime, timezone

from torch_vprof import torch_facts
from torch_vprof.analysis.findings.finding import Finding
from torch_vprof.analysis.job.ranks import format_spans
from torch_vprof.trace.model import Frame

_NAMES_SHOWN = 4
_RANGES_SHOWN = 32


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def times(count: int) -> str:
    return "once" if count == 1 else f"{count:,} times"


def first_few(names: Sequence[str], most: int) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def utc(unix_ns: int) -> str:
    return datetime.fromtimestamp(unix_ns // 10**9, timezone.utc).strftime("%Y-%m-%d %H:%M:%S UTC")


def name_ranks(ranks: Iterable[int]) -> str:
    """`rank 3`, or `ranks 0-616, 618-1023`."""
    distinct = set(ranks)
    ranges = format_spans(distinct)
    more = f" and more ({len(distinct):,} in all)" if len(ranges) > _RANGES_SHOWN else ""
    return f"rank{'' if len(distinct) == 1 else 's'} {', '.join(ranges[:_RANGES_SHOWN])}{more}"


def fold_names(names: Iterable[str]) -> str:
    """Write `blocks.0` to `blocks.11` as `blocks.{0..11}`."""
    groups: dict[tuple[str, str] | str, set[int]] = {}
    for name in names:
        match = re.fullmatch(r"(|.*?\.)(0|[1-9][0-9]{0,8})(|\..*)", name)
        if match:
            groups.setdefault((match[1], match[3]), set()).add(int(match[2]))
        else:
            groups.setdefault(name, set())
    folded = []
    for key, numbers in groups.items():
        ranges = ",".join(format_spans(numbers, ".."))
        middle = ranges if len(numbers) == 1 else f"{{{ranges}}}"
        folded.append(key if isinstance(key, str) else key[0] + middle + key[1])
    return first_few(folded, _NAMES_SHOWN)


def name_modules(names: tuple[str, ...]) -> str:
    """The layers of a bare `Sequential` are called `0` and `1`, which would not read as names."""
    if not all(name.isdigit() for name in names):
        return fold_names(names)
    return f"module{'' if len(names) == 1 else 's'} {fold_names(names)}"


def file_and_line(frame: Frame) -> str:
    """`model.py:31`: relative to the working folder or to site-packages, where it lies in one."""
    file = frame.file
    if frame.origin != "user":
        file = re.sub(r"^.*/((site|dist)-packages|lib/python3\.\w+)/", "", file)
    try:
        folder = os.getcwd()
    except OSError:  # it has been deleted
        return f"{file}:{frame.line}"
    return f"{file.removeprefix(folder + os.sep)}:{frame.line}"


def function_name(frame: Frame) -> str:
    name = (frame.qualname or frame.function).rpartition("<locals>.")[2]
    return re.sub(rf"{torch_facts.DYNAMO_RESUME_PREFIX.text}_(\w+?)_at_[0-9]+$", r"\1", name)


def how_wrong(effect: float) -> str:
    if effect == math.inf:
        return "wrong without bound"
    return f"{100 * effect:,.0f}% wrong" if effect >= 0.1 else f"{100 * effect:.2g}% wrong"


def scope(finding: Finding, modules: bool = True) -> str:
    """`gradient 17% wrong, ranks 0-7, step 0, 24 times, in blocks.{0..11}`."""
    first, last, count = finding.first_step, finding.last_step, finding.count
    parts = [
        name_ranks(finding.ranks),
        f"step {first}" if first == last else f"steps {first}-{last}",
        "at least " * finding.sampled + times(count),
    ]
    if modules and finding.saved_modules:
        parts.append(f"in {name_modules(finding.saved_modules)}")
    if finding.effect is not None:
        parts.insert(0, f"gradient {how_wrong(finding.effect)}{' if not repaired' * finding.repaired}")
    return ", ".join(parts)
