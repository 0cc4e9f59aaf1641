"""Touch files without ever waiting long for them: a network file system can stall for minutes."""

import _thread
import errno
import os
import time
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

_T = TypeVar("_T")

# A wait goes in rounds that each need the GIL, so time in which another thread keeps that counts only once.
_SECONDS_IN_A_ROUND = 0.1
# The first round of a wait is free. All others come out of one store, which grows back by 1% of the time.
_MOST_ROUNDS, _SECONDS_FOR_A_NEW_ROUND = 20, 10.0


class Stalled(OSError):
    def __init__(self) -> None:
        super().__init__(errno.ETIMEDOUT, "the file system does not answer")


class FileWork:
    """Make one for each kind of file, since they may lie on different file systems."""

    # Keeps the program's finalizers off the other thread. Until the recorder is loaded, no step waits for us,
    # and the work is done on the caller's thread.
    without_collection: ClassVar[Callable[[Callable[[], Any]], Any] | None] = None
    _refilled_at: ClassVar[float] = 0.0

    def __init__(self) -> None:
        self._overdue: tuple[int, _thread.LockType] | None = None  # a forked child has no such thread

    def run(self, work: Callable[[], _T]) -> _T:
        """Raise Stalled after two seconds or less, and at once while such work is still going on."""
        if self._overdue and self._overdue[0] == os.getpid() and self._overdue[1].locked():
            raise Stalled
        if FileWork.without_collection is None:
            return work()
        result: _T = FileWork.without_collection(lambda: self._run_on_a_thread(work))
        return result

    def _run_on_a_thread(self, work: Callable[[], _T]) -> _T:
        results: list[_T] = []
        errors: list[Exception] = []
        running = _thread.allocate_lock()

        def attempt() -> None:
            try:
                results.append(work())
            except Exception as error:
                errors.append(error)
            finally:
                running.release()

        running.acquire()
        try:
            # Unlike a threading.Thread, this is not listed, traced or waited for at exit.
            _thread.start_new_thread(attempt, ())
        except RuntimeError:  # the interpreter is exiting, or the process may have no more threads
            attempt()
        while not running.acquire(timeout=_SECONDS_IN_A_ROUND):
            now = time.monotonic()
            if FileWork._refilled_at - now > _MOST_ROUNDS * _SECONDS_FOR_A_NEW_ROUND:
                self._overdue = os.getpid(), running
                raise Stalled
            FileWork._refilled_at = max(FileWork._refilled_at, now) + _SECONDS_FOR_A_NEW_ROUND
        if errors:
            raise errors.pop()
        return results[0]
