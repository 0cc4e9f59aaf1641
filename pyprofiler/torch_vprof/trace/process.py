"""Tell whether the process that wrote a trace is still alive, and how old this one is."""

import os
import time
from pathlib import Path


def process_token(pid: int) -> str | None:
    """Name a live process in a way that a later one with the same pid cannot match."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{os.readlink('/proc/self/ns/pid')}/{_start_tick(pid)}"
    except (OSError, ValueError):
        return None


def age_ns() -> int:
    """How long this process has run at least. 0 where that is unknown."""
    try:
        began = (_start_tick("self") + 1) * 10**9 // os.sysconf("SC_CLK_TCK")
        return max(0, time.clock_gettime_ns(time.CLOCK_BOOTTIME) - began)
    except (OSError, ValueError):
        return 0


def _start_tick(pid: int | str) -> int:
    # The command name may hold spaces and parentheses, so count fields from its end.
    fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    if len(fields) < 20 or fields[0] in (b"Z", b"X"):
        raise ProcessLookupError(pid)
    return int(fields[19])
