"""What IPython knows of a notebook's cells. Nothing here imports it."""

import sys
from typing import Any, TypeVar

_T = TypeVar("_T")

_last_uses: dict[tuple[str, str], tuple[int, Any]] = {}


def cell_name(file: str) -> str | None:
    """`Cell In[3]`, as in IPython's own tracebacks, for the made-up file name of a cell's code."""
    # IPython 7 cannot tell.
    name_of = getattr(getattr(_shell(), "compile", None), "format_code_name", None)
    words = name_of(file) if name_of else None
    return " ".join(words) if words else None


def succeed(use: str, path: str, value: _T) -> _T | None:
    """Note that the running cell makes this use of a path. If an earlier cell did so last, give its value."""
    if (shell := _shell()) is None:
        return None
    cell, earlier = _last_uses.get((use, path), (None, None))
    _last_uses[use, path] = shell.execution_count, value
    return None if cell == shell.execution_count else earlier


def _shell() -> Any:
    kind = getattr(sys.modules.get("IPython.core.interactiveshell"), "InteractiveShell", None)
    return kind.instance() if kind and kind.initialized() else None
