"""Wraps and shortens text to fit a terminal's columns."""

import re
from collections.abc import Iterable

from torch_vprof.reports.prose.excerpt import Line
from torch_vprof.reports.prose.safe import cell_width, terminal_text

WIDTH = 80
_ELLIPSIS = "..."
_JOINTS = "/._-"


def wrap(text: str, width: int = WIDTH) -> list[str]:
    return fill(words(text, width), width)


def words(text: str, width: int) -> list[str]:
    """Split at spaces, but keep code in backticks whole if it fits on a line."""
    found = re.findall(r"(?:`[^`]*`|\S)+", terminal_text(text))
    return [part for word in found for part in (word.split() if cell_width(word) > width else [word])]


def fill(pieces: Iterable[str], width: int, first_width: int | None = None) -> list[str]:
    """Join the pieces with spaces into lines of at most `width` columns."""
    lines = [""]
    room = first_width or width
    for piece in pieces:
        joined = f"{lines[-1]} {piece}" if lines[-1] else piece
        if cell_width(joined) <= room:
            lines[-1] = joined
            continue
        room = width
        if not lines[-1] and len(lines) == 1 and first_width is None:
            lines.pop()
        lines.extend(_chop(piece, width))
    return lines


def _chop(word: str, width: int) -> list[str]:
    """Break a path or a name that is wider than a line."""
    parts = []
    while cell_width(word) > width:
        part = head(word, width)
        part = part[: _last_joint(part)]
        parts.append(part)
        word = word[len(part) :]
    return [*parts, word]


def _last_joint(text: str) -> int:
    """The place after the last of the strongest separators, or else the end."""
    return next((text.rindex(joint) + 1 for joint in _JOINTS if joint in text[1:]), len(text))


def head(text: str, width: int) -> str:
    used = 0
    for index, character in enumerate(text):
        used += cell_width(character)
        if used > width:
            return text[:index]
    return text


def keep_start(text: str, width: int) -> str:
    if cell_width(text) <= width:
        return text
    return head(text, width - len(_ELLIPSIS)) + _ELLIPSIS if width >= len(_ELLIPSIS) else ""


def keep_end(text: str, width: int) -> str:
    return keep_start(text[::-1], width)[::-1]


def shorten_name(name: str, width: int) -> str:
    """Keep the last parts of a path or a name, each of them whole."""
    end = keep_end(name, width)
    return end if end == name else re.sub(r"(?<=^\.\.\.)(?:[^/]*(?=/)|[^.]*\.(?!py:)|[^_]*(?=_))", "", end)


def fit_source(line: Line, width: int) -> Line:
    """Shorten a source line, giving up the highlighted expression last."""
    room = width - (len(_ELLIPSIS) if line.after else 0)
    before = keep_end(line.before, max(room - cell_width(line.highlighted), width // 4))
    highlighted = keep_start(line.highlighted, width - cell_width(before))
    after = (
        keep_start(line.after, width - cell_width(before + highlighted))
        if highlighted == line.highlighted
        else ""
    )
    return Line(line.number, before, highlighted, after)
