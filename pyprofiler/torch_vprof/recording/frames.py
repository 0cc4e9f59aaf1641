"""Describe one running instruction as a frame record of docs/format.md."""

import dis
import json
import os
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import islice, pairwise
from types import CodeType, FunctionType

import torch

from torch_vprof import torch_facts
from torch_vprof.recording import stored
from torch_vprof.recording.cells import cell_name
from torch_vprof.recording.file_work import Stalled
from torch_vprof.recording.graphs.lines import Line, Origin
from torch_vprof.recording.source import SOURCE_FILES, file_lines, qualified_name, source_file, source_lines
from torch_vprof.trace.format import GRAPH_BOUNDARY_FILE

# The values of SiteFlag in csrc/trace/symbols.h. They tell the recorder which lines to treat specially.
_REENTRANT_CHECKPOINT = 1
_IN_TORCH = 2
_CALLS_WAIT = 4
_APPLIES_FUNCTION = 8
_DISPATCH_HANDLER = 16
_IN_COMPILED_GRAPH = 32
_IN_CHECKPOINT = 64
_ANNOUNCES_WRITE = 128
# Those of FrameFlag.
_IN_OPTIMIZER = 256
_IN_DDP = 512
_WRAPS_IN_DDP = 1024

_RECENT_FUNCTIONS = 16
_MOST_LINES = 12
_LONGEST_LINE = 400
_LONGEST_NAME = 4096
_SUBSCRIPT_STORES = ("STORE_SUBSCR", "STORE_SLICE")
_NO_FALL_THROUGH = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE", "RETURN_", "RAISE_", "RERAISE")


def _folder(path: str) -> str:
    return os.path.join(os.path.realpath(path), "")


_OURS = _folder(os.path.dirname(os.path.dirname(__file__)))
_TORCH = _folder(os.path.dirname(torch.__file__))
_STDLIB = _folder(sysconfig.get_path("stdlib"))
# Read now, since what the recorder checks must not depend on a file system that may stall later.
with open(_TORCH + torch_facts.REENTRANT_CHECKPOINT_CALL.path, encoding="utf-8") as _source:
    _REENTRANT_LINES = {
        at for at, text in enumerate(_source, 1) if torch_facts.REENTRANT_CHECKPOINT_CALL.text in text
    }


class _Code:
    """What takes a pass over a whole function. A generated one may have thousands of lines that run."""

    def __init__(self, code: CodeType) -> None:
        self.code = code
        self.file = source_file(code)
        self.origin = origin_of_file(self.file)
        lines = source_lines(code) if self.origin in ("user", "library") else ()
        self.edited, self.lines = lines is None, lines or ()
        self.bytecode = code.co_code

    @cached_property
    def positions(self) -> list[tuple[int | None, int | None, int | None, int | None]]:
        """The lines and columns of each instruction."""
        if sys.version_info >= (3, 11):
            return list(self.code.co_positions())
        spans = self.code.co_lines()
        return [(line, None, None, None) for start, end, line in spans for _ in range(start, end, 2)]

    @cached_property
    def switches_grad_mode(self) -> bool:
        last = max((line or 0 for line, *_ in self.positions), default=0)
        text = "".join(self.lines[self.code.co_firstlineno - 1 : last])
        # A lambda or a comprehension may lie in a block of the function around it.
        return self.code.co_name.startswith("<") or any(
            each.text in text for each in torch_facts.GRAD_MODE_SWITCHES
        )

    @cached_property
    def instructions(self) -> list[dis.Instruction]:
        return list(dis.get_instructions(self.code))


_recent: dict[int, _Code] = {}  # by id, since equal code may come from another file


def describe(code: CodeType, offset: int) -> tuple[str, int]:
    """Return the frame's JSON, which is empty for a frame of our own, and its flags."""
    known = _recent.pop(id(code), None) or _Code(code)
    _recent[id(code)] = known
    for old in list(_recent)[:-_RECENT_FUNCTIONS]:
        _recent.pop(old, None)
    if known.origin is None:
        return "", 0
    line, end_line, column, end_column = next(
        iter(known.positions[offset // 2 : offset // 2 + 1]), (None,) * 4
    )
    line = code.co_firstlineno if line is None else line
    lines = known.lines if line > 0 else ()
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    frame = {
        **_place(known.file, line, code.co_name, known.origin),
        "qualname": qualified_name(code)[:_LONGEST_NAME],
        "end_line": end_line,
        "column": column,
        "end_column": end_column,
        "source": [_shortened(text) for text in lines[line - 1 : end_line or line][:_MOST_LINES]],
        "subscript": _assigns_to_subscript(known.bytecode, offset),
        "takes_inplace": torch_facts.INPLACE_ARGUMENT.text in arguments,
        "grad_switched": known.switches_grad_mode and _in_grad_mode_block(lines, line),
        **({"edited": True} if known.edited else {}),
    }
    flags = _IN_TORCH | _flags(code, line) if known.origin == "torch" else 0
    waits = torch_facts.WORK_WAIT.text in code.co_names and _calls_wait(known.instructions, offset)
    waits |= known.origin == "torch" and torch_facts.FUNCTIONAL_WAIT.holds(known.file, code.co_name)
    flags |= _CALLS_WAIT if waits else 0
    flags |= _DISPATCH_HANDLER if code.co_name == torch_facts.DISPATCH_HANDLER.text else 0
    return json.dumps(frame, separators=(",", ":")), flags


def describe_line(line: Line, operation: Origin, innermost: bool) -> str:
    """The same for a line that a compiled graph was made from, which has no running code."""
    origin = origin_of_file(line.file)
    if origin is None:
        return ""
    lines = file_lines(line.file) if origin in ("user", "library") else ()
    edited, lines = lines is None, lines or ()
    source = lines[line.number - 1 : line.number]
    column = end_column = None
    if line.marked and source and source[0].strip() == line.text:
        column, end_column = (source[0].index(line.text) + offset for offset in line.marked)
    frame = {
        **_place(line.file, line.number, line.function, origin),
        "end_line": None if column is None else line.number,
        "column": column,
        "end_column": end_column,
        "source": [_shortened(text) for text in source],
        "subscript": innermost and operation.subscript,
        "takes_inplace": innermost and operation.inplace_flag,
        "grad_switched": (innermost and operation.grad_switched) or _in_grad_mode_block(lines, line.number),
        **({"edited": True} if edited else {}),
    }
    return json.dumps(frame, separators=(",", ":"))


def forward_code(layer: type) -> CodeType | None:
    forward = stored.attribute(layer, "forward")
    return forward.__code__ if type(forward) is FunctionType else None


def describe_layer(layer: type, operation: Origin) -> str:
    """Dynamo leaves the frames of torch's own layers out. This stands for them, and is empty for others."""
    code = forward_code(layer)
    if code is None or not torch_facts.LAYERS.holds(code.co_filename, code.co_name):
        return ""
    place = _place(code.co_filename, code.co_firstlineno, code.co_name, "torch")
    return json.dumps({**place, "takes_inplace": operation.inplace_flag}, separators=(",", ":"))


def _place(file: str, line: int, function: str, origin: str) -> dict[str, object]:
    file, name = (cell_name(file) or file)[:_LONGEST_NAME], function[:_LONGEST_NAME]
    return {"file": file, "line": line, "function": name, "qualname": name, "origin": origin}


# Stands between the frames that ran a compiled graph and the lines that the graph was made from.
GRAPH_BOUNDARY = json.dumps(_place(GRAPH_BOUNDARY_FILE, 0, "<graph>", "torch"))


def _shortened(text: str) -> str:
    return text.rstrip("\r\n")[:_LONGEST_LINE]


def _in_grad_mode_block(lines: Sequence[str], line: int) -> bool:
    """Tell whether the line lies in a `with torch.no_grad():` or the like, within its own function."""
    indent = _LONGEST_LINE
    for text in reversed(lines[:line]):
        code = text.lstrip()
        if not code or code.startswith(("#", ")")) or len(text) - len(code) >= indent:
            continue
        if code.startswith("with ") and any(switch.text in code for switch in torch_facts.GRAD_MODE_SWITCHES):
            return True
        indent = len(text) - len(code)
        if not indent or code.startswith("def "):
            break
    return False


@lru_cache(maxsize=4096)
def origin_of_file(file: str) -> str | None:
    if file.startswith("<"):
        return "stdlib" if file.startswith("<frozen ") else "user"
    try:
        path = SOURCE_FILES.run(lambda: os.path.realpath(file))
    except Stalled:
        path = file
    except (OSError, ValueError):
        return "user"
    if path.startswith(_OURS):
        return None
    if path.startswith(_TORCH) or file.startswith(os.path.dirname(torch.__file__) + os.sep):
        return "torch"
    if {"site-packages", "dist-packages"} & {*path.split(os.sep), *file.split(os.sep)}:
        return "library"
    return "stdlib" if path.startswith(_STDLIB) else "user"


def _flags(code: CodeType, line: int) -> int:
    where = code.co_filename, code.co_name
    if torch_facts.CHECKPOINT.holds(*where):
        return _IN_CHECKPOINT | (_REENTRANT_CHECKPOINT if line in _REENTRANT_LINES else 0)
    if torch_facts.OPTIMIZER_STEP.holds(*where) or torch_facts.OPTIMIZER_STEP_WRAPPER.holds(*where):
        return _IN_OPTIMIZER
    if torch_facts.DDP.holds(*where):
        return _WRAPS_IN_DDP if torch_facts.DDP_CONSTRUCTOR.holds(*where) else _IN_DDP
    if torch_facts.CUSTOM_FUNCTION_APPLY.holds(*where):
        return _APPLIES_FUNCTION
    if any(call.holds(*where) for call in torch_facts.VERSION_INCREMENTS):
        return _ANNOUNCES_WRITE
    return _IN_COMPILED_GRAPH if any(runtime.holds(*where) for runtime in torch_facts.GRAPH_RUNTIMES) else 0


def _calls_wait(instructions: list[dis.Instruction], offset: int) -> bool:
    """Tell whether the running instruction calls a method named `wait`.

    An asynchronous collective may move its output's version only inside `work.wait()`. The recorder then
    blames the line that started the collective, so it has to know which lines merely wait.
    """
    running = sum(instruction.offset <= offset for instruction in instructions) - 1
    if instructions[running].opname == "PRECALL":  # Python 3.11 may make the call from here
        running += 1
    return any(
        running in _calls_of(instructions, index)
        for index, load in enumerate(instructions[:running])
        if load.opname in ("LOAD_ATTR", "LOAD_METHOD") and load.argval == torch_facts.WORK_WAIT.text
    )


def _calls_of(instructions: list[dis.Instruction], load: int) -> Iterator[int]:
    """Find the instructions that call the attribute loaded at index `load`, if it is called at once.

    Any code may lie between the two, to compute the arguments. So this follows the depth of the value stack,
    counted from the attribute's owner, to the first call whose result takes the owner's place. There can be
    several, because the compiler may copy the call into each arm of a conditional argument.
    """
    # In Python 3.11 and 3.12, a callee that is not loaded as a method has a NULL under it, which goes too.
    null_below = (3, 11) <= sys.version_info < (3, 13) and _stack_effect(instructions[load]) == 0
    depth_at = {instructions[load].offset: 0}
    for index, (instruction, following) in enumerate(pairwise(instructions[load:]), load):
        if (before := depth_at.get(instruction.offset, -1)) < 0:
            continue
        after = before + _stack_effect(instruction)
        if instruction.opname.startswith("CALL") and after <= 0:
            if after == (-1 if null_below else 0):
                yield index
            continue
        if instruction.opcode in dis.hasjrel + dis.hasjabs:
            depth_at[instruction.argval] = before + _stack_effect(instruction, jumps=True)
        if not instruction.opname.startswith(_NO_FALL_THROUGH):
            depth_at[following.offset] = after


def _stack_effect(instruction: dis.Instruction, jumps: bool = False) -> int:
    return dis.stack_effect(instruction.opcode, instruction.arg, jump=jumps)


def _instructions_from(bytecode: bytes, offset: int) -> Iterator[str]:
    # While a Python function is being called, the offset may point into the call's inline cache.
    while 0 < offset < len(bytecode) and dis.opname[bytecode[offset]] == "CACHE":
        offset -= 2
    return (name for name in (dis.opname[byte] for byte in bytecode[offset::2]) if name != "CACHE")


def _assigns_to_subscript(bytecode: bytes, offset: int) -> bool:
    running, *following = [*islice(_instructions_from(bytecode, offset), 5), ""]
    if running == "BINARY_OP" or running.startswith("INPLACE_"):
        # In `x[i] += y` the result is moved under x and i, and then stored.
        moves = [name.startswith(("SWAP", "ROT_")) for name in following].index(False)
        return moves > 0 and following[moves] in _SUBSCRIPT_STORES
    return running in _SUBSCRIPT_STORES
