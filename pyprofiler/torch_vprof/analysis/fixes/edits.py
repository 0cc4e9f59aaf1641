"""Edits, and the source that they change. They go by exact positions, so all else stays as it is."""

import ast
import io
import re
import tokenize
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from torch_vprof.analysis.fixes.project import Project
from torch_vprof.trace.model import Frame

Position = tuple[int, int]  # a line from 1, and the characters before it in that line

# `str.splitlines` also splits at form feeds and the like, which Python's parser does not.
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_LAST_EXCERPT_LINE = 1 << 20


class Edit(NamedTuple):
    file: str
    start: Position
    end: Position
    replacement: str


Edits = tuple[Edit, ...]


class Source:
    """Python text with its syntax tree. Raises `SyntaxError` or `ValueError` if it has none."""

    def __init__(self, file: str, text: str, encoding: str = "utf-8", is_whole: bool = True) -> None:
        self.file = file
        self.is_whole = is_whole
        self.encoding = encoding
        self.project = Project({})  # the files around it, where they are known
        self.lines: list[str] = _LINE.findall(text)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self.tree = ast.parse(text)
        self._parents = {child: node for node in ast.walk(self.tree) for child in ast.iter_child_nodes(node)}

    @classmethod
    def decode(cls, file: str, data: bytes) -> "Source":
        encoding, _ = tokenize.detect_encoding(io.BytesIO(data).readline)
        text = data.decode(encoding)
        if text.encode(encoding) != data:
            raise ValueError(f"its bytes would not survive being written again as {encoding}")
        return cls(file, text, encoding)

    @staticmethod
    @lru_cache(maxsize=64)
    def recorded(frame: Frame) -> "Source | None":
        """The lines that a trace holds of a frame, at their places in the file, if they parse alone."""
        if len(frame.source) != (frame.end_line or frame.line) - frame.line + 1 or not frame.source:
            return None
        header = ["if True:"] if frame.source[0][:1].isspace() else []
        if not len(header) < frame.line <= _LAST_EXCERPT_LINE:
            return None
        lines = [*[""] * (frame.line - 1 - len(header)), *header, *frame.source, ""]
        try:
            return Source(frame.file, "\n".join(lines), is_whole=False)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return None

    def holds(self, frame: Frame) -> bool:
        """Tell whether the frame's lines are still as they were recorded."""
        now = [line.rstrip("\r\n") for line in self.lines[frame.line - 1 :][: len(frame.source)]]
        return len(now) == len(frame.source) > 0 and all(map(str.startswith, now, frame.source))

    def running(self, frame: Frame) -> ast.expr | ast.stmt | None:
        """The expression that the frame was running, or the statement where that is all that is known."""

        def fits(node: ast.expr | ast.stmt) -> bool:
            if frame.column is None:
                return isinstance(node, ast.stmt) and node.lineno <= frame.line <= (node.end_lineno or 0)
            ends_alike = (node.end_lineno, node.end_col_offset) == (frame.end_line, frame.end_column)
            # In a chain of calls over several lines, a frame starts at its own method's name.
            return ends_alike and (node.lineno, node.col_offset) <= (frame.line, frame.column)

        found = [node for node in ast.walk(self.tree) if isinstance(node, ast.expr | ast.stmt) and fits(node)]
        return found[-1] if found else None

    def operations(self, frame: Frame) -> list[ast.expr | ast.stmt]:
        """What the frame may have been running. With no columns, that is each operation on its line."""
        node = self.running(frame)
        if node is None or frame.column is not None:
            return [node] if node else []
        found = [
            each
            for each in ast.walk(node)
            if isinstance(each, ast.Call | ast.BinOp | ast.Subscript | ast.AugAssign)
            and each.lineno <= frame.line <= (each.end_lineno or 0)
        ]
        # In the order in which they run: of two that end together, the inner one starts later.
        return sorted(found, key=lambda each: (self.end(each), -each.lineno, -each.col_offset))

    def parent(self, node: ast.AST) -> ast.AST | None:
        return self._parents.get(node)

    def outwards(self, node: ast.AST | None) -> Iterator[ast.AST]:
        while node is not None:
            yield node
            node = self.parent(node)

    def statement(self, node: ast.AST) -> ast.stmt:
        return next(each for each in self.outwards(node) if isinstance(each, ast.stmt))

    def start(self, node: ast.expr | ast.stmt | ast.keyword) -> Position:
        return self._position(node.lineno, node.col_offset)

    def end(self, node: ast.expr | ast.stmt | ast.keyword) -> Position:
        return self._position(node.end_lineno or 0, node.end_col_offset or 0)

    def _position(self, line: int, utf8_bytes: int) -> Position:
        return line, len(self.lines[line - 1].encode()[:utf8_bytes].decode())

    def between(self, start: Position, end: Position) -> str:
        return "".join(self.lines)[self._offset(start) : self._offset(end)]

    def text(self, node: ast.expr | ast.stmt) -> str:
        return self.between(self.start(node), self.end(node))

    def _offset(self, position: Position) -> int:
        return sum(map(len, self.lines[: position[0] - 1])) + position[1]

    def replace(self, node: ast.expr | ast.stmt, text: str) -> Edit:
        return Edit(self.file, self.start(node), self.end(node), text)

    def insert(self, position: Position, text: str) -> Edit:
        return Edit(self.file, position, position, text)

    def indentation(self, statement: ast.stmt) -> str | None:
        """None unless the statement starts its line."""
        line, column = self.start(statement)
        before = self.lines[line - 1][:column]
        return None if before.strip() else before

    def line_before(self, statement: ast.stmt, text: str) -> Edit:
        ends = (re.search(r"\r\n?|\n", line) for line in self.lines[max(0, statement.lineno - 2) :])
        newline = next((end[0] for end in ends if end), "\n")
        return self.insert((statement.lineno, 0), f"{self.indentation(statement) or ''}{text}{newline}")

    def edited(self, edits: Iterable[Edit]) -> str:
        """Raises `ValueError` where edits overlap. Insertions at one place keep their order."""
        text, pieces, done = "".join(self.lines), [], 0
        for edit in sorted(dict.fromkeys(edits), key=lambda edit: (edit.start, edit.end)):
            if self._offset(edit.start) < done:
                raise ValueError("two edits overlap")
            pieces += [text[done : self._offset(edit.start)], edit.replacement]
            done = self._offset(edit.end)
        return "".join([*pieces, text[done:]])


Reader = Callable[[Frame], Source | None]  # gives None for a file that must not be edited


def running(frame: Frame | None, read: Reader) -> Iterator[tuple[Source, ast.AST]]:
    """What the frame was running, if that can be edited."""
    if frame and (source := read(frame)) and (node := source.running(frame)):
        yield source, node
