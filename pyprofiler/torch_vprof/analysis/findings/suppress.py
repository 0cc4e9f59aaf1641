"""Sets aside the findings that a team has accepted."""

import io
import re
import tokenize
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import NamedTuple

from torch_vprof import torch_facts
from torch_vprof.analysis.findings.finding import Finding
from torch_vprof.analysis.findings.locations import Location
from torch_vprof.analysis.findings.merge import merge
from torch_vprof.analysis.findings.stacks import Stack, is_program, is_wrapper, runs
from torch_vprof.trace.model import Frame

_COMMENT = re.compile(r"#\s*vprof:\s*ignore\b")


class Rule(NamedTuple):
    """What suppresses findings: a pattern, the file and line of a comment, or the tolerance."""

    pattern: str | None = None
    file: str | None = None
    line: int | None = None
    tolerance: float | None = None


def split(
    findings: Iterable[Finding], patterns: Iterable[str] = (), tolerance: float = 0.0
) -> tuple[list[Finding], list[Finding]]:
    """Return those to report, and those that a comment, a pattern or the tolerance suppresses."""
    globs = tuple(patterns)
    kept: list[Finding] = []
    suppressed: list[Finding] = []
    for finding in findings:
        (suppressed if any(_rules(finding, globs, tolerance)) else kept).append(finding)
    return kept, suppressed


def by_rule(
    findings: Iterable[Finding], globs: tuple[str, ...], tolerance: float
) -> dict[Rule, list[Finding]]:
    """What each rule suppresses. A pattern that matches nothing is listed too."""
    hidden: dict[Rule, list[Finding]] = {Rule(glob): [] for glob in globs}
    for finding in findings:
        for rule in dict.fromkeys(_rules(finding, globs, tolerance)):
            hidden.setdefault(rule, []).append(finding)
    return {rule: merge(own) for rule, own in hidden.items()}


def is_ignored(finding: Finding, globs: tuple[str, ...]) -> bool:
    return any(_rules(finding, globs, 0))


def is_tolerated(finding: Finding, tolerance: float) -> bool:
    """The values are those of the worst occurrence. A change of unknown size is never tolerated."""
    relative = finding.example.evidence.values.relative
    return finding.kind == "silent" and tolerance > 0 and relative is not None and relative <= tolerance


def _rules(finding: Finding, globs: tuple[str, ...], tolerance: float) -> Iterator[Rule]:
    for location, other in ((finding.saved, finding.write), (finding.write, finding.saved)):
        for frame in (location.frame, location.own):
            if frame and _has_comment(frame.source):
                yield Rule(file=frame.file, line=frame.line)
        for frame in _responsible(location, other) if globs else ():
            yield from _matching(frame.file, frame.line, frame.qualname, globs)
    if is_tolerated(finding, tolerance):
        yield Rule(tolerance=tolerance)


def _responsible(location: Location, other: Location) -> Stack:
    """The frames that a pattern is tried on.

    A pattern for a trainer must not hide the bugs of the code that it runs. So the frames outside the user's
    own line do not count, nor those by which the trainer hands the user's call on to torch.
    """
    frames = tuple(frame for frame in location.callees if frame is location.shown or not is_wrapper(frame))
    called = next((frame for frame in frames[1:] if is_program(frame)), None)
    if location.own is None or called is None:
        return frames
    # A library's call that leads to both sides, such as a pipeline's `step`, chose their order itself.
    if location.own in other.stack and any(
        (frame.file, frame.qualname) == (called.file, called.qualname) for frame in other.stack
    ):
        return frames
    for index in range(frames.index(called), len(frames)):
        if _does_what_was_called(frames[index], called.function):
            return (frames[0], *frames[index:])
    return frames


def _does_what_was_called(frame: Frame, name: str) -> bool:
    """Tell whether the frame is torch's own version of the library's function of this name."""
    if runs(frame, torch_facts.OPTIMIZER_STEP_WRAPPER):
        return name in torch_facts.OPTIMIZER_STEP.functions
    if runs(frame, torch_facts.BACKWARD_CALL):
        return name.endswith(frame.function)  # Lightning's is `manual_backward`
    # Every model has a `forward`, and a library's model does more than hand the call on.
    return frame.origin == "torch" and frame.function == name and name not in ("forward", "__call__")


@lru_cache(maxsize=4096)
def _has_comment(source: tuple[str, ...]) -> bool:
    if not any(_COMMENT.search(line) for line in source):
        return False
    text = "\n".join(line.strip() for line in source)
    try:
        tokens = list(tokenize.generate_tokens(io.StringIO(text).readline))
    except (tokenize.TokenError, SyntaxError):
        return True  # part of a longer statement, so strings cannot be told from comments
    return any(token.type == tokenize.COMMENT and _COMMENT.search(token.string) for token in tokens)


@lru_cache(maxsize=1 << 14)
def _matching(file: str, line: int, qualname: str, globs: tuple[str, ...]) -> tuple[Rule, ...]:
    path = f"/{file.lstrip('/')}"

    def matches(glob: str) -> bool:
        tail = glob.removeprefix("./").rstrip("/")
        whole = tail if tail.startswith("/") else f"*/{tail}"
        return (
            fnmatchcase(path, whole)
            or fnmatchcase(path, f"{whole}/*")
            or fnmatchcase(f"{path}:{line}", whole)
            or fnmatchcase(f".{qualname}", f"*.{glob}")
        )

    return tuple(Rule(glob) for glob in globs if matches(glob))
