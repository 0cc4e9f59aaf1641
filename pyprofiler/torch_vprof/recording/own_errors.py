"""Report the recorder's own trouble, and keep its errors out of the program."""

import functools
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from traceback import walk_tb

from torch_vprof.recording import stdio
from torch_vprof.recording.finding_error import FindingError

_OWN_MODULES = ("torch_vprof", "torch")


def warn(message: str) -> None:
    """Write to standard error. Python's warnings could be filtered into errors, and stop training."""
    with suppress(OSError):
        if stdio.has_stderr():
            os.write(2, f"torch_vprof: {message}\n".encode(errors="backslashreplace"))


warn_once = functools.cache(warn)


@contextmanager
def shielded() -> Iterator[None]:
    """Turn an error of ours into a warning. One from the program's signal handler is the program's to get."""
    try:
        yield
    except FindingError:
        raise
    except Exception as error:
        handlers = (signal.getsignal(number) for number in signal.valid_signals())
        theirs = {getattr(handler, "__code__", None) for handler in handlers}
        for frame, _ in walk_tb(error.__traceback__):
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            if frame.f_code in theirs or package not in (*_OWN_MODULES, *sys.stdlib_module_names):
                raise
        warn_once(f"training goes on, but may be unrecorded, after {error!r}. Please report this.")
