"""Files before and after their fixes, and the unified diff between them."""

import difflib
import os
import re
from typing import NamedTuple


class Change(NamedTuple):
    path: str  # absolute, without links
    before: bytes
    after: bytes
    in_package: str | None = (
        None  # the path within its folder of packages, for a file of an installed library
    )

    def within(self, folder: str) -> str | None:
        """The path within the folder, for a file of the user's that lies there."""
        prefix = os.path.join(os.path.realpath(folder), "")
        return (
            self.path.removeprefix(prefix) if self.path.startswith(prefix) and not self.in_package else None
        )

    def diff(self, name: str) -> bytes:
        """It has no `diff --git` line, with which git would take names from the repository's root."""
        before, after = (re.findall(rb"[^\n]*\n|[^\n]+", data) for data in (self.before, self.after))
        lines = difflib.diff_bytes(difflib.unified_diff, before, after, _label("a", name), _label("b", name))
        return b"".join(
            line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines
        )

    def line_before(self, line: int) -> int:
        """Where a line of the new file stood in the old one. A new line counts as the one that follows it."""
        before, after = ([each.strip() for each in data.splitlines()] for data in (self.before, self.after))
        for _, start, end, new_start, new_end in difflib.SequenceMatcher(None, before, after).get_opcodes():
            if new_start < line <= new_end:
                return max(start + 1, end - (new_end - line))
        return line


def _label(side: str, name: str) -> bytes:
    label = os.fsencode(f"{side}/{name}")
    quoted = re.sub(rb'[\0-\x1f"\\\x7f]', lambda match: b"\\%03o" % match[0][0], label)
    return b'"%s"' % quoted if quoted != label else label + b"\t" * (b" " in label)
