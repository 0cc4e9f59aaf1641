"""The source of running code: a file in any encoding, a cell, `python -c` or a pickled function.

A file may be edited while the job runs. Its text is taken on trust only if it is older than the process;
any other must compile to the code that is running.
"""

import io
import linecache
import os
import re
import stat
import sys
import time
import tokenize
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from traceback import walk_stack
from types import CodeType, ModuleType
from typing import Any, cast

from torch_vprof import torch_facts
from torch_vprof.recording import stored
from torch_vprof.recording.file_work import FileWork
from torch_vprof.trace.process import age_ns

_LARGEST_SOURCE = 16 << 20
_MOST_FILES = 256
_LONG_FILE = 500  # lines
_PICKLED = "<dynamic-code>"  # what cloudpickle puts in place of a file's name
_REWRITTEN = (
    "@pytest",
    torch_facts.DYNAMO_RESUME_PREFIX.text,
    *(prefix.text for prefix in torch_facts.DYNAMO_CALLEE_PREFIXES),
)
_OWN_COPY = "<torch_vprof>"
_QUIET = ("ignore", None, Warning, re.compile(_OWN_COPY), 0)
_PROCESS_BEGAN = time.time_ns() - age_ns()
_KEPT_START = re.compile(r"#(\s*vprof:\s*ignore\b)?|\w*")


@dataclass(frozen=True)
class _Text:
    lines: tuple[str, ...]
    changed_at: int = 0  # unlike the time of modification, this cannot be set back

    @cached_property
    def codes(self) -> frozenset[tuple[CodeType, object]]:
        """The key of each piece of code that it compiles to."""
        try:
            codes = [compile_quietly("".join(self.lines))] if self.lines else []
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return frozenset()
        for code in codes:
            codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        return frozenset(map(_key, codes))


SOURCE_FILES = FileWork()
# The first text that was read of each file, and the latest.
_texts: dict[str, tuple[_Text, _Text]] = {}


def source_file(code: CodeType) -> str:
    """Return the name of the code's file. For pickled code that is known only while the code runs."""
    if code.co_filename != _PICKLED:
        return code.co_filename
    # cloudpickle does carry the `__file__` of the function's module.
    file = _running_globals(code).get("__file__")
    if not isinstance(file, str):
        return _PICKLED
    # What exec() made, such as the methods of a dataclass, has the globals of a file that does not hold it.
    codes = [each for text in _versions(file) for each, _ in text.codes]
    return file if not codes or qualified_name(code) in map(qualified_name, codes) else _PICKLED


def qualified_name(code: CodeType) -> str:
    return getattr(code, "co_qualname", code.co_name)


def source_lines(code: CodeType) -> Sequence[str] | None:
    """Return all lines of the code's file: none where they cannot be had, and None where they were edited."""
    file = code.co_filename
    if file == "<string>":  # every exec() has the command's file name too
        return _without_strings(_command().lines) if _key(code) in _command().codes else ()
    if file == _PICKLED:  # the file may have been edited before this process began
        texts = _versions(source_file(code))
        return next((text.lines for text in texts if _key(code) in text.codes), ())
    return file_lines(file) if _is_rewritten(code) else _lines_that_ran(file, lambda: [code])


def file_lines(file: str) -> Sequence[str] | None:
    """The same by the file's name alone. The functions of its module stand for the code."""
    return _lines_that_ran(file, lambda: list(_functions_of(file)))


def remember_script() -> None:
    """Read the main script now, since its author may well edit it before its lines first run."""
    if type(file := stored.attribute(sys.modules.get("__main__"), "__file__")) is str:
        _versions(file)


def _lines_that_ran(file: str, running: Callable[[], list[CodeType]]) -> Sequence[str] | None:
    # Another function of a file that has been read needs no new look at it, unless it was loaded anew.
    # To tell that takes compiling, which for a long file is slower than the look.
    latest = _texts.get(file, (None, None))[1]
    if latest and (len(latest.lines) <= _LONG_FILE or latest.changed_at > _PROCESS_BEGAN):
        keys = set(map(_key, running()))
        if keys and keys <= latest.codes:
            return latest.lines
    # A cell's text is kept with no time of modification.
    entry = linecache.cache.get(file, ())
    texts = () if len(entry) == 4 and entry[1] is None else _versions(file)
    if not texts:
        return entry[2] if len(entry) == 4 else ()
    if texts[0].changed_at <= _PROCESS_BEGAN:
        return texts[0].lines
    keys = set(map(_key, running()))
    return next((text.lines for text in texts if keys and keys <= text.codes), None)


def _versions(file: str) -> tuple[_Text, ...]:
    """The latest text first. That of a file which is gone, or out of reach for now, is the last one read."""
    with suppress(OSError, ValueError, SyntaxError, LookupError):
        SOURCE_FILES.run(lambda: _read(file))
    return _texts.get(file, ())[::-1]


def _read(file: str) -> None:
    status, known = os.stat(file), _texts.get(file)
    changed_at = max(status.st_ctime_ns, _moved_at(file))
    is_known = known is not None and known[1].changed_at == changed_at
    if not is_known and stat.S_ISREG(status.st_mode) and status.st_size <= _LARGEST_SOURCE:
        with tokenize.open(file) as stream:
            text = _Text(tuple(stream), max(changed_at, os.fstat(stream.fileno()).st_ctime_ns))
        if len(_texts) >= _MOST_FILES:
            _texts.pop(list(_texts)[_MOST_FILES // 2], None)  # the script and the newest stay
        _texts[file] = known[0] if known else text, text


def _moved_at(file: str) -> int:
    """When a link or a folder last changed so that this path may lead to another file."""
    path = Path(file).absolute()
    parts = map(os.lstat, (path, *path.parents))
    # A new entry sets both times of a folder, and its own move only this one.
    moves = (each for each in parts if stat.S_ISLNK(each.st_mode) or each.st_ctime_ns != each.st_mtime_ns)
    return max((each.st_ctime_ns for each in moves), default=0)


def _functions_of(file: str) -> Iterator[CodeType]:
    for module in list(sys.modules.values()):
        if type(module) is not ModuleType or vars(module).get("__file__") != file:
            continue
        values = list(vars(module).values())
        for kind in [value for value in values if issubclass(type(value), type)]:
            values += vars(type)["__dict__"].__get__(kind).values()
        codes = (function.__code__ for function in map(stored.function, values) if function)
        yield from (code for code in codes if code.co_filename == file and not _is_rewritten(code))


def _is_rewritten(code: CodeType) -> bool:
    """Code that Dynamo or pytest has made is not what its file compiles to."""
    return any(name.startswith(_REWRITTEN) for name in (code.co_name, *code.co_names))


def _running_globals(code: CodeType) -> dict[str, object]:
    frames = (frame for top in sys._current_frames().values() for frame, _ in walk_stack(top))
    return next((frame.f_globals for frame in frames if frame.f_code is code), {})


@cache
def _command() -> _Text:
    options = sys.orig_argv
    text = next(
        (options[at + 1] for at in range(len(options) - 1) if re.fullmatch(r"-\w*c", options[at])), ""
    )
    return _Text(tuple(io.StringIO(text, newline=None)))


def _without_strings(lines: Sequence[str]) -> list[str]:
    """A shell may have put a secret into the text of `python -c`. Each byte keeps its column."""
    hidden = [list(line) for line in lines]
    for token in tokenize.generate_tokens(iter(lines).__next__):
        kind = tokenize.tok_name[token.type]
        if kind in ("STRING", "COMMENT") or kind.endswith("_MIDDLE"):
            (first_row, column), (last_row, end) = token.start, token.end
            kept = None if kind.endswith("_MIDDLE") else _KEPT_START.match(token.string)
            column += kept.end() if kept else 0
            for row in range(first_row - 1, last_row):
                part = slice(column if row == first_row - 1 else 0, end if row == last_row - 1 else None)
                hidden[row][part] = map(_starred, hidden[row][part])
    return ["".join(line) for line in hidden]


def _starred(character: str) -> str:
    return character if character in "\"'\n" else "*" * len(character.encode(errors="replace"))


def compile_quietly(text: str, flags: int = 0) -> Any:
    """The program has had this text's warnings. `catch_warnings` would make it show its own once more."""
    filters = cast(list[object], warnings.filters)
    filters.insert(0, _QUIET)
    try:
        return compile(text, _OWN_COPY, "exec", flags, dont_inherit=True)
    finally:
        with suppress(ValueError):
            filters.remove(_QUIET)


def _key(code: CodeType) -> tuple[CodeType, object]:
    return code, tuple(code.co_lines())  # in Python 3.10, equal code may lie on other lines
