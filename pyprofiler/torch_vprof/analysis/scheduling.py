"""Apply one function to each trace, in this process or on a Dask cluster."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
Progress = Callable[[int, int], None]  # done, total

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
    """Give the results in the order of `items`. `scheduler` is an address or a Dask client."""
    results: list[Result] = []
    batches = (
        ([function(item)] for item in items) if scheduler is None else _on_dask(function, items, scheduler)
    )
    for batch in batches:
        results += batch
        if progress is not None:
            progress(len(results), len(items))
    return results


def _on_dask(
    function: Callable[[Item], Result], items: Sequence[Item], scheduler: object
) -> Iterator[list[Result]]:
    with ExitStack() as stack:
        client = _connect(scheduler, stack)
        size = max(1, len(items) // (_TASKS_PER_THREAD * max(1, sum(client.nthreads().values()))))
        # Not pure: the files of a running job change between calls.
        futures = [
            client.submit(_Batch(function, items[start : start + size]), pure=False)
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


class _Batch:
    """Carries its arguments inside, since Dask would search lists and tuples for tasks."""

    def __init__(self, function: Callable[[Any], Any], items: Sequence[Any]) -> None:
        self.function = function
        self.items = items

    def __call__(self) -> list[Any]:
        return [self.function(item) for item in self.items]


def _connect(scheduler: object, stack: ExitStack) -> Any:
    try:
        import distributed
    except ImportError as error:
        raise ImportError("a scheduler needs Dask: pip install 'torch-vprof[dask]'") from error
    connect: Any = distributed.Client
    client: Any = scheduler
    if not isinstance(scheduler, distributed.Client):
        try:
            client = stack.enter_context(connect(scheduler, timeout=_CONNECT_SECONDS, set_as_default=False))
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            raise ConnectionError(
                f"cannot reach a Dask scheduler at {scheduler!r} ({error}); "
                "give the address that `dask scheduler` prints, such as tcp://HOST:8786"
            ) from error
    try:
        client.wait_for_workers(1, timeout=_WORKER_SECONDS)
    except OSError as error:
        raise ConnectionError(
            f"the Dask scheduler got no worker in {_WORKER_SECONDS} s; start some with `dask worker ADDRESS`"
        ) from error
    return client
