"""Touch files without ever waiting long for them: a network file system can stall for minutes."""

import _thread
import errno
import os
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

_T = TypeVar("_T")

# In rounds, each of which needs the GIL. So time in which another thread keeps that counts only once.
_ROUNDS, _SECONDS_IN_A_ROUND = 8, 0.25


class Stalled(OSError):
    def __init__(self) -> None:
        super().__init__(errno.ETIMEDOUT, "the file system does not answer")


class FileWork:
    """Make one for each kind of file, since they may lie on different file systems."""

    # Keeps the program's finalizers off the other thread. Until the recorder is loaded, no step waits for us,
    # and the work is done on the caller's thread.
    without_collection: ClassVar[Callable[[Callable[[], Any]], Any] | None] = None

    def __init__(self) -> None:
        self._overdue: tuple[int, _thread.LockType] | None = None  # a forked child has no such thread

    def run(self, work: Callable[[], _T]) -> _T:
        """Raise Stalled after two seconds, and at once while such work is still going on."""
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
        if not any(running.acquire(timeout=_SECONDS_IN_A_ROUND) for _ in range(_ROUNDS)):
            self._overdue = os.getpid(), running
            raise Stalled
        if errors:
            raise errors.pop()
        return results[0]
