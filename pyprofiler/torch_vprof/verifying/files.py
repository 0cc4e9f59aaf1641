"""The program's source files: reading them, editing them in memory, and writing them on request."""

import glob
import os
import shutil
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from itertools import product
from pathlib import Path

from torch_vprof.analysis.fixes.edits import Edits, Source
from torch_vprof.analysis.fixes.patch import Change
from torch_vprof.analysis.fixes.project import Project
from torch_vprof.trace.model import Frame
from torch_vprof.verifying.confining import CannotVerify
from torch_vprof.verifying.installed import path_in_package
from torch_vprof.verifying.running import Command

Edited = Mapping[str, bytes]  # by real path


class Files:
    """Make this before the first run. A file that changes from then on is refused."""

    def __init__(self, command: Command) -> None:
        self.unreadable: dict[str, str] = {}  # with the reason
        self._copies = command.copy_of("/")
        self._began = time.time_ns()
        self._originals: dict[str, bytes] = {}
        self._in_package: dict[str, str | None] = {}
        self._parsed: dict[tuple[str, bytes], Source] = {}
        self._project = Project({})

    def survey(self, frames: Iterable[Frame]) -> None:
        """Read the files around the program, whose code may use an edited function in another way."""
        folders = {os.getcwd(), *(os.path.dirname(self.path(frame)) for frame in frames)}
        patterns = product(map(glob.escape, folders), ("*.py", "*/*.py", "*/*/*.py"))
        paths = {os.path.realpath(path) for parts in patterns for path in glob.glob(os.path.join(*parts))}
        texts = {}
        for path in sorted(paths):
            with suppress(OSError):
                if os.path.isfile(path) and not path_in_package(path):
                    texts[path] = Path(path).read_text(errors="replace")
        self._project = Project(texts)

    def path(self, frame: Frame) -> str:
        is_copy = frame.file.startswith(self._copies)
        return frame.file[len(self._copies) - 1 :] if is_copy else os.path.realpath(frame.file)

    def is_installed(self, frame: Frame) -> bool:
        """An installer may link site-packages to a cache of its own, so the real path alone does not tell."""
        path = self.path(frame)
        self._in_package[path] = (
            self._in_package.get(path) or path_in_package(frame.file) or path_in_package(path)
        )
        return self._in_package[path] is not None

    def read(self, frame: Frame, edited: Edited) -> Source | None:
        path = self.path(frame)
        if path in self.unreadable or (not frame.source and os.path.exists(path)):
            return None
        try:
            source = self._source(path, edited)
        except (OSError, SyntaxError, ValueError) as error:
            reason = "it is not a file" if isinstance(error, FileNotFoundError) else str(error)
            self.unreadable[path] = reason
            return None
        if not source.holds(frame):
            raise _changed(path)
        return source

    def _source(self, path: str, edited: Edited) -> Source:
        if path not in self._originals:
            data = Path(path).read_bytes()
            if self._began < os.stat(path).st_mtime_ns <= time.time_ns():
                raise _changed(path)
            self._originals[path] = data
        key = path, edited.get(path, self._originals[path])
        if key not in self._parsed:
            self._parsed[key] = Source.decode(*key)
            self._parsed[key].project = self._project
        return self._parsed[key]

    def with_edits(self, edited: Edited, edits: Edits) -> Edited | None:
        """None where the edits overlap, or give no valid Python."""
        result = dict(edited)
        try:
            for path in {edit.file for edit in edits}:
                source = self._source(path, edited)
                result[path] = source.edited(e for e in edits if e.file == path).encode(source.encoding)
                self._source(path, result)
        except (SyntaxError, ValueError):
            return None
        return result

    def original_place(self, path: str, line: int, edited: Edited) -> tuple[str, int]:
        return path, self._change(path, edited).line_before(line) if path in edited else line

    def _change(self, path: str, edited: Edited) -> Change:
        return Change(path, self._originals[path], edited[path], self._in_package.get(path))

    def changes(self, edited: Edited, since: Edited) -> list[Change]:
        changes = [self._change(path, edited) for path in sorted(edited)]
        _refuse_changed(changes)
        changes = [each._replace(before=since.get(each.path, each.before)) for each in changes]
        return [each for each in changes if each.before != each.after]


def write(changes: Sequence[Change]) -> None:
    """Replace each file in one step, and none until all new ones have been written."""
    with ExitStack() as stack:
        ready = {}
        for change in changes:
            with open(change.path, "r+b"):  # a rename would also replace a file that is read-only
                folder, name = os.path.split(change.path)
            scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix=".vprof-", dir=folder))
            new = ready[change.path] = Path(scratch, name)
            new.write_bytes(change.after)
            status = os.stat(change.path)
            with suppress(OSError):  # root in a container would otherwise take the file from its owner
                os.chown(new, status.st_uid, status.st_gid)
            shutil.copymode(change.path, new)
        _refuse_changed(changes)
        for path, new in ready.items():
            new.replace(path)


def _refuse_changed(changes: Sequence[Change]) -> None:
    for change in changes:
        if not os.path.isfile(change.path) or Path(change.path).read_bytes() != change.before:
            raise _changed(change.path)


def _changed(path: str) -> CannotVerify:
    return CannotVerify(f"{path} has changed since it was recorded; run `vprof fix` again")
