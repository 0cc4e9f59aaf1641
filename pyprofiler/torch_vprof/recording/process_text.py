"""The words that a trace keeps of its process: the script, and the error that ended it.

People attach traces and reports to bug reports, and no filter can tell a secret from other text. So the
script's arguments are left out, and of an error's message only the phrases that we know as PyTorch's stay.
"""

import json
import multiprocessing
import pickle
import re
import shlex
import sys
from contextlib import suppress
from pathlib import Path
from traceback import walk_tb
from typing import NamedTuple

from torch_vprof import torch_facts
from torch_vprof.recording.frames import origin_of_file
from torch_vprof.recording.graphs.lines import Line, parse_trace
from torch_vprof.reports.prose.kinds import KINDS

# In bytes of JSON. A full trace has only 2 KiB left for the identities that come late.
_LONGEST_TYPE = 100
_LONGEST_TEXT = 200
_MOST_CAUSES = 16
# The traceback of a spawned rank's own error. Those of its causes, and any in a message, begin elsewhere.
_SPAWNED_TRACEBACK = re.compile(
    r"^Traceback \(most recent call last\):\n"
    r'(  File "[^\n]*/multiprocessing/spawn.py", [^\n]*\n(?: [^\n]*\n)*)'
    r"(?:[\w<>]+\.)*(\w+)(.*)",
    re.MULTILINE | re.DOTALL,
)
_PHRASES = (
    *dict.fromkeys(phrase for kind in KINDS.values() for phrase in kind.messages),
    *(phrase.text for phrase in torch_facts.OTHER_ERRORS),
    "out of memory",
)


class Error(NamedTuple):
    kind: str
    text: str
    stack: tuple[Line, ...]  # outermost first
    cause: "Error | None" = None  # a framework may raise an error of its own for PyTorch's

    def for_trace(self) -> dict[str, str | None]:
        """The fields of the trace's identity."""
        known = sorted((phrase for phrase in _PHRASES if phrase in self.text), key=self.text.find)
        users = [line for line in self.stack if origin_of_file(line.file) == "user"]
        places = [f"{line.file}:{line.number} in {line.function}" for line in (users or self.stack)[-1:]]
        return {
            "error": _shortened(self.kind, _LONGEST_TYPE),
            "message": _shortened(" ... ".join(known), _LONGEST_TEXT),
            "error_place": _shortened(places[0][::-1], _LONGEST_TEXT)[::-1] if places else None,
        }


def command() -> str | None:
    """The script's name, without its arguments."""
    script = str(next(iter(getattr(sys, "argv", ())), ""))
    main = sys.modules.get("__main__")
    if not script.endswith(".py") and script not in ("-", "-c"):  # the program may have shifted its arguments
        script = str(getattr(main, "__file__", None) or "")
    if module := getattr(getattr(main, "__spec__", None), "name", None):
        script = f"python -m {module.removesuffix('.__main__')}"
    elif script:
        script = f"python {script}" if script in ("-", "-c") else shlex.quote(script)
    return _shortened(script, _LONGEST_TEXT) or None


def fatal_error() -> Error | None:
    """The exception that is ending this process, if one is."""
    # An interactive session keeps its last error too, without having ended by it.
    if (kind := getattr(sys, "last_type", None)) and not hasattr(sys, "ps1"):
        return described(kind, getattr(sys, "last_value", None))
    # Up to Python 3.12.3, a child of multiprocessing runs its finalizers while its error is on its way.
    if multiprocessing.parent_process() is not None and isinstance(error := sys.exc_info()[1], Exception):
        return described(type(error), error)
    # torch.multiprocessing catches the exception, and leaves its traceback in a file for the parent.
    if arguments := spawn_arguments():
        with suppress(OSError, TypeError, EOFError, pickle.UnpicklingError):
            traceback = str(pickle.loads(Path(str(arguments[-1])).read_bytes()))
            last = _SPAWNED_TRACEBACK.search(traceback)
            return (
                Error(last[2], last[3], parse_trace(last[1]), Error("", traceback, ()))
                if last
                else Error("Exception", "", ())
            )
    return None


def described(kind: type, error: BaseException | None, causes: int = _MOST_CAUSES) -> Error:
    levels = walk_tb(None if error is None else error.__traceback__)
    stack = tuple(
        Line(frame.f_code.co_filename, line or 0, frame.f_code.co_name, "") for frame, line in levels
    )
    cause = None if error is None or causes == 0 else error.__cause__ or error.__context__
    behind = None if cause is None else described(type(cause), cause, causes - 1)
    return Error(kind.__name__, _text(error), stack, behind)


def spawn_arguments() -> tuple[object, ...]:
    """In a child of torch.multiprocessing: its function, its index, that function's arguments, and a file."""
    process = vars(multiprocessing.current_process())
    is_spawned = getattr(process.get("_target"), "__module__", None) == torch_facts.SPAWN_MODULE
    return tuple(process.get("_args", ())) if is_spawned else ()


def _text(error: BaseException | None) -> str:
    with suppress(Exception):  # `__str__` is the program's own code
        return "" if error is None else str(error)
    return ""


def _shortened(text: str, most: int) -> str:
    used = 0
    for index, character in enumerate(text):
        used += len(json.dumps(character)) - 2
        if used > most:
            return f"{text[:index]}..."
    return text
