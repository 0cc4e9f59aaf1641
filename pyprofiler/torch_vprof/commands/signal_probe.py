"""A process that only reports the signals it gets, and so tells `vprof run` who else was sent one."""

import os
import select
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

# It inherits a full mask, so it misses nothing while it starts. It reports a signal as one byte, and answers
# its parent's SIGRTMAX with a zero. The highest signal is taken last, so the answer follows all the others.
_PROGRAM = b"""
import os, signal
parent = os.getppid()
while True:
    got = signal.sigwaitinfo(signal.valid_signals())
    if got.si_pid != parent:
        os.write(1, bytes([got.si_signo]))
    elif got.si_signo == signal.SIGRTMAX:
        os.write(1, bytes(1))
"""
_NUDGE_SECONDS = 0.2


class SignalProbe:
    """Start one with every signal blocked. `prepare` runs in the new process."""

    def __init__(self, command: list[str], prepare: Callable[[], None]) -> None:
        # `pkill -f` must hit a probe just when it hits the command. So the command's words are on its
        # command line, and nothing of ours is: neither the program nor the path of our environment.
        self._process = subprocess.Popen(
            [os.path.realpath(sys.executable), "-I", "-S", "-", *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            preexec_fn=prepare,
        )
        self.alive = True
        assert self._process.stdin is not None
        with suppress(BrokenPipeError), self._process.stdin as program:
            program.write(_renaming(Path(command[0]).name) + _PROGRAM)

    def fileno(self) -> int:
        assert self._process.stdout is not None
        return self._process.stdout.fileno()

    def reports(self) -> list[int]:
        """The signals that it has got since the last call. This waits until it has caught up."""
        heard = b""
        self._process.send_signal(signal.SIGRTMAX)
        while self.alive and 0 not in heard:
            if wait_to_read([self.fileno()], _NUDGE_SECONDS):
                chunk = os.read(self.fileno(), 4096)
                self.alive = bool(chunk)
                heard += chunk
            else:
                self._process.send_signal(signal.SIGCONT)  # a SIGSTOP may have hit it
        return [number for number in heard if number]

    def end(self) -> None:
        with self._process:
            self._process.kill()


def wait_to_read(descriptors: list[int], seconds: float | None) -> bool:
    # Not select, which fails in a process that has inherited a thousand descriptors.
    poll = select.poll()
    for fd in descriptors:
        poll.register(fd, select.POLLIN)
    return bool(poll.poll(None if seconds is None else max(0, seconds) * 1000))


def _renaming(name: str) -> bytes:
    """Code that takes the command's name, which is what `killall` and a plain `pkill` go by."""
    code = f"try: open('/proc/self/comm', 'wb', 0).write({os.fsencode(name)!r})\nexcept OSError: pass\n"
    return code.encode()
