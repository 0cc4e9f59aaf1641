"""Tell whether the process that wrote a trace is still alive."""

import os
from pathlib import Path


def process_token(pid: int) -> str | None:
    """Name a live process in a way that a later one with the same pid cannot match."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        namespace = os.readlink("/proc/self/ns/pid")
        stat = Path(f"/proc/{pid}/stat").read_bytes()
    except (OSError, ValueError):
        return None
    # The command name may hold spaces and parentheses, so count fields from its end.
    fields = stat.rpartition(b")")[2].split()
    if len(fields) < 20 or fields[0] in (b"Z", b"X"):
        return None
    return f"{boot}/{namespace}/{int(fields[19])}"
