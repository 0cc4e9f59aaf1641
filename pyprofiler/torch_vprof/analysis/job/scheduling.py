"""Apply one function to each trace, in this process, on this machine's cores or on a Dask cluster."""

import os
import signal
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
Progress = Callable[[int, int], None]  # done, total

# A scheduler for the command line only: a new Python process imports the main module again, which
# would rerun a user's script.
ALL_CORES = object()

_MOST_CORES = 8
_TRIAL_SECONDS = 0.04
_WORTH_CORES_SECONDS = 0.6
# A process idles after a short batch, since the threads that feed it must wait for this one's GIL.
# Ctrl-C waits for two batches, and the progress bar for one.
_BATCHES_PER_CORE = 32
_BATCH_SECONDS = 0.25
_CONNECT_SECONDS = 10
_WORKER_SECONDS = 120
# A trace's findings take about as long as the scheduler spends on a task, so tasks hold several.
_TASKS_PER_THREAD = 8


def map_traces(
    function: Callable[[Item], Result],
    items: Sequence[Item],
    scheduler: object = None,
    progress: Progress | None = None,
) -> list[Result]:
    """Give the results in the order of `items`. `scheduler` is `ALL_CORES`, or Dask's address or client."""
    results: list[Result] = []
    if scheduler is None:
        batches: Iterator[list[Result]] = ([function(item)] for item in items)
    elif scheduler is ALL_CORES:
        batches = _on_cores(function, items)
    else:
        batches = _on_dask(function, items, scheduler)
    for batch in batches:
        results += batch
        if progress is not None:
            progress(len(results), len(items))
    return results


def _on_cores(function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[list[Result]]:
    """Begin alone, and start processes only once the work that is left would repay them."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = min(cores, _MOST_CORES)
    done, start, may_spread = 0, time.monotonic(), cores > 1
    while done < len(items):
        spent = time.monotonic() - start
        left = spent / max(1, done) * (len(items) - done)
        if may_spread and done > 1 and spent > _TRIAL_SECONDS and left > _WORTH_CORES_SECONDS:
            may_spread = False
            size = min(len(items) // (_BATCHES_PER_CORE * cores), int(_BATCH_SECONDS * done / spent))
            for batch in _on_processes(function, items[done:], cores - 1, max(done, size)):
                done += len(batch)
                yield batch
        else:
            yield [function(items[done])]
            done += 1


def _on_processes(
    function: Callable[[Item], Result], items: Sequence[Item], count: int, size: int
) -> Iterator[list[Result]]:
    """Work beside `count` processes. End early if they cannot start or die: the caller does the rest."""
    from concurrent.futures import Future
    from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
    from multiprocessing import get_context

    with suppress(OSError, NotImplementedError, BrokenProcessPool):
        # Not fork: the progress bar has a thread. Ctrl-C is for the parent to handle.
        pool = ProcessPoolExecutor(
            count, get_context("spawn"), signal.signal, (signal.SIGINT, signal.SIG_IGN)
        )
        try:
            futures: deque[Future[list[Result]]] = deque()
            for at in range(0, len(items), size):
                batch = partial(_batch, function, items[at : at + size])
                # Each process has a batch in hand and one waiting. The others are done here, which
                # also uses the time that the processes take to start.
                if sum(not future.done() for future in futures) < 2 * count:
                    futures.append(pool.submit(batch))
                else:
                    futures.append(Future())
                    futures[-1].set_result(batch())
                while futures and futures[0].done():
                    yield futures.popleft().result()
            yield from (future.result() for future in futures)
        finally:
            pool.shutdown(cancel_futures=True)


def _on_dask(
    function: Callable[[Item], Result], items: Sequence[Item], scheduler: object
) -> Iterator[list[Result]]:
    with ExitStack() as stack:
        client = _connect(scheduler, stack)
        size = max(1, len(items) // (_TASKS_PER_THREAD * max(1, sum(client.nthreads().values()))))
        # The arguments go inside a `partial`, since Dask would search lists and tuples for tasks.
        # Not pure: the files of a running job change between calls.
        futures = [
            client.submit(partial(_batch, function, items[start : start + size]), pure=False)
            for start in range(0, len(items), size)
        ]
        for future in futures:
            try:
                yield future.result()
            except Exception as error:
                raise ConnectionError(
                    f"a Dask worker failed ({type(error).__name__}: {error}); every worker needs this "
                    "version of torch-vprof, and the traces at the same paths"
                ) from error
            future.release()


def _batch(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    return [function(item) for item in items]


def _connect(scheduler: object, stack: ExitStack) -> Any:
    # Dask's timeouts derive from asyncio's, which is an OSError only from Python 3.11 on.
    import asyncio

    try:
        import distributed
    except ImportError as error:
        raise ImportError(
            "a scheduler needs Dask: pip install 'dask[distributed]', the extra torch-vprof[dask]"
        ) from error
    connect: Any = distributed.Client
    client: Any = scheduler
    if not isinstance(scheduler, distributed.Client):
        # Made in two steps to have something to close: a client that failed to connect and is left to
        # the end of the process hangs there for twice its timeout.
        client = connect.__new__(connect)
        try:
            client.__init__(scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)
        except (OSError, asyncio.TimeoutError, ValueError, TypeError, RuntimeError) as error:
            with suppress(Exception):  # it may be half made
                client.close()
            raise ConnectionError(
                f"cannot reach a Dask scheduler at {scheduler!r} ({error}); "
                "give the address that `dask scheduler` prints, such as tcp://HOST:8786"
            ) from error
        stack.callback(client.close)
    try:
        client.wait_for_workers(1, timeout=_WORKER_SECONDS)
    except (OSError, asyncio.TimeoutError) as error:
        raise ConnectionError(
            f"the Dask scheduler got no worker in {_WORKER_SECONDS} s; start some with `dask worker ADDRESS`"
        ) from error
    return client
