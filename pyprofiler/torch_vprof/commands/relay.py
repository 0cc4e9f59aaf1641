"""Run a command so that signals treat it as they would with no process in between.

The command stays in our process group, so the terminal and the shell reach it directly. A signal that reaches
us may therefore have reached it too, and nothing in the signal says so. Two probes tell: one in our group
gets what is sent to the group, and one outside gets what is sent to every process. The rest is passed on.
"""

import ctypes
import os
import resource
import signal
import socket
import struct
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from typing import NamedTuple, NoReturn

from torch_vprof.commands.signal_probe import SignalProbe, wait_to_read
from torch_vprof.recording import stdio

# How far apart the copies of a signal that is sent to one process after another may lie. A signal to us alone
# is late by as much.
_SWEEP_SECONDS = 0.5
# `timeout` signals its child and then at once its group. The kernel would have merged the two.
_MERGE_SECONDS = 0.05
_CATCHABLE = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
_STOPS = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
_INTERRUPTS = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM}
_SIGNALFD_RECORD = struct.Struct("I4xiI112x")  # number, code, sender
_PR_SET_PDEATHSIG = 1
_LIBC = ctypes.CDLL(None, use_errno=True)


class CannotRun(OSError):
    """The command never started."""


class _Signal(NamedTuple):
    number: int
    time: float
    sender: int = 0


def stand_in_for(command: list[str], environment: dict[str, str], afterwards: Callable[[], int]) -> NoReturn:
    """Run the command, call `afterwards`, and end this process as the command ended.

    Where the command succeeded, what `afterwards` returns is the exit status.
    """
    if sys.platform != "linux":  # nothing is recorded there, but the command must still run
        try:
            os.execvpe(command[0], command, environment)
        except OSError as error:
            raise CannotRun(error.errno, error.strerror) from error
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _CATCHABLE)
    ignored: set[int] = {number for number in _CATCHABLE if signal.getsignal(number) == signal.SIG_IGN}
    # Python has ignored these two for itself, and nothing is left to say what it had inherited.
    ignored -= {signal.SIGPIPE, signal.SIGXFSZ}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # ignoring it would discard the exit status
    with ExitStack() as stack:
        with stdio.reserved():
            relay = _start(command, environment, mask, ignored, stack)
        status = relay.wait()
    _allow_interrupts(_INTERRUPTS - ignored - mask, status)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTSTP} - mask)
    own_status = afterwards()
    _exit_as(status or own_status)


def _start(
    command: list[str], environment: dict[str, str], mask: Iterable[int], ignored: set[int], stack: ExitStack
) -> "_Relay":
    # The command's process exists before the probes, so it has got whatever they get. It waits at the gate
    # until they exist too, so none of its handlers can meet a signal that they have missed.
    gate, far_side = socket.socketpair()
    parent = os.getpid()
    if (pid := os.fork()) == 0:
        try:
            gate.close()
            _die_with(parent)
            if far_side.recv(1):
                for number in _CATCHABLE:
                    signal.signal(number, signal.SIG_IGN if number in ignored else signal.SIG_DFL)
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
                os.execvpe(command[0], command, environment)
        except OSError as error:
            far_side.send(bytes([error.errno or 0]))
        finally:
            os._exit(126)
    far_side.close()

    def leave_group() -> None:
        _die_with(parent)
        os.setpgid(0, 0)

    with gate:
        inside = SignalProbe(command, lambda: _die_with(parent))
        stack.callback(inside.end)
        outside = SignalProbe(command, leave_group)
        stack.callback(outside.end)
        signals = _signal_descriptor()
        stack.callback(os.close, signals)
        failure = b""
        with suppress(ConnectionError):  # it has been killed already
            gate.send(b"!")
            failure = gate.recv(1)
    if failure:
        os.waitpid(pid, 0)
        raise CannotRun(failure[0], os.strerror(failure[0]))
    return _Relay(pid, signals, inside, outside)


def _die_with(parent: int) -> None:
    """SIGKILL cannot be passed on, and whoever sends it to us means the command."""
    _LIBC.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        os._exit(1)


def _signal_descriptor() -> int:
    # Not signal.sigtimedwait: when a stop outlasts its timeout, that returns a signal which nobody sent.
    every_signal = ctypes.create_string_buffer(128)
    _LIBC.sigfillset(every_signal)
    fd: int = _LIBC.signalfd(-1, every_signal, os.O_CLOEXEC | os.O_NONBLOCK)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


class _Relay:
    def __init__(self, pid: int, signals: int, inside: SignalProbe, outside: SignalProbe) -> None:
        self._pid = pid
        self._signals = signals
        self._inside = inside
        self._outside = outside
        self._held: list[_Signal] = []  # what we have got, until it is known who else has
        self._seen: dict[SignalProbe, list[_Signal]] = {inside: [], outside: []}
        self._stop: int | None = None  # the signal by which the job has been asked to stop

    def wait(self) -> int:
        """Relay signals until the command ends. Its status is negative if a signal ended it."""
        while True:
            # Taken first: all that was sent before this moment is known below, however slowly we run.
            now = time.monotonic()
            for probe, seen in self._seen.items():
                seen += [_Signal(number, time.monotonic()) for number in probe.reports()]
            for received in self._received():
                self._hold(received)
            ended, status = os.waitpid(self._pid, os.WNOHANG)
            if ended:
                return os.waitstatus_to_exitcode(status)
            while self._held and self._held[0].time + _SWEEP_SECONDS <= now:
                self._pass_on(self._held.pop(0).number)
            self._forget_sightings(before=now - _SWEEP_SECONDS)
            self._stop_with_command()
            self._sleep()

    def _received(self) -> Iterator[_Signal]:
        with suppress(BlockingIOError):
            while True:
                number, code, sender = _SIGNALFD_RECORD.unpack(os.read(self._signals, _SIGNALFD_RECORD.size))
                if number != signal.SIGCHLD or code <= 0:  # else the kernel speaks of a child of ours
                    yield _Signal(number, time.monotonic(), sender)

    def _hold(self, new: _Signal) -> None:
        if new.number in _STOPS or new.number == signal.SIGCONT:
            # As among pending signals, each of these cancels its opposite.
            self._stop = new.number if new.number in _STOPS else None
            opposite = {signal.SIGCONT} if self._stop else _STOPS
            self._held = [held for held in self._held if held.number not in opposite]
            for seen in self._seen.values():
                seen[:] = [one for one in seen if one.number not in opposite]
        if new.number >= signal.SIGRTMIN or not any(
            (held.number, held.sender) == (new.number, new.sender) and new.time - held.time < _MERGE_SECONDS
            for held in self._held
        ):
            self._held.append(new)

    def _pass_on(self, number: int) -> None:
        to_group, to_all = self._take(self._inside, number), self._take(self._outside, number)
        with suppress(PermissionError):  # the command may have become another user
            group = os.getpgid(self._pid)
            if to_all or (to_group and group == os.getpgrp()):
                return
            # A command that has made a group of its own, as `timeout` does, would have led ours without us.
            (os.killpg if to_group and group == self._pid else os.kill)(self._pid, number)

    def _take(self, probe: SignalProbe, number: int) -> bool:
        """Use up one sighting of this signal, if there is one."""
        seen = self._seen[probe]
        found = next((one for one in seen if one.number == number), None)
        if found:
            seen.remove(found)
        return found is not None

    def _forget_sightings(self, before: float) -> None:
        """What was sent to the others and never to us must not cancel a later signal."""
        awaited = {held.number for held in self._held}
        for seen in self._seen.values():
            seen[:] = [one for one in seen if one.time > before or one.number in awaited]

    def _stop_with_command(self) -> None:
        """The shell watches us, and takes the terminal back when we stop.

        We do not follow a stop that was sent to the command alone, since nobody would continue us.
        """
        if self._stop is None or not self._command_is_stopped() or signal.SIGCONT in signal.sigpending():
            return
        number, self._stop = self._stop, None
        signal.signal(number, signal.SIG_DFL)
        # Raised while blocked, so that a later SIGCONT cancels it. An earlier one shows in the command.
        signal.raise_signal(number)
        if not self._command_is_stopped():
            signal.sigtimedwait({number}, 0)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
        signal.pthread_sigmask(signal.SIG_BLOCK, {number})

    def _command_is_stopped(self) -> bool:
        state = os.waitid(os.P_PID, self._pid, os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return state is not None and state.si_code == os.CLD_STOPPED

    def _sleep(self) -> None:
        waiting = self._held or [one for seen in self._seen.values() for one in seen]
        timeout = min(one.time for one in waiting) + _SWEEP_SECONDS - time.monotonic() if waiting else None
        wait_to_read([self._signals, *(probe.fileno() for probe in self._seen if probe.alive)], timeout)


def _allow_interrupts(numbers: set[signal.Signals], status: int) -> None:
    """Let Ctrl-C and the like cut our own work short. They never alter the exit status."""
    # Our copy of the signal that ended the command may be yet to come.
    settled = time.monotonic() + _SWEEP_SECONDS

    def interrupt(*_: object) -> None:
        if time.monotonic() > settled:
            _exit_as(status)

    for number in numbers:
        signal.signal(number, interrupt)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)


def _exit_as(status: int) -> NoReturn:
    signal.pthread_sigmask(signal.SIG_BLOCK, _CATCHABLE)
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the command's core is the one to keep
        if -status in _CATCHABLE:
            signal.signal(-status, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {-status})
        os.kill(os.getpid(), -status)
    sys.exit(128 - status if status < 0 else status)
