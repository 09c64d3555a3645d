"""Runs units on threads, for work that releases the GIL. Unlike processes, they start at once."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from indexed.executors.base import Executor, Task
from indexed.executors.cpus import worker_count
from indexed.executors.local import IN_FLIGHT_PER_WORKER


class ThreadExecutor(Executor):
    """All threads call the one function that the task starts. A unit cannot pause."""

    is_local = False

    def __init__(self, workers: int | None = None) -> None:
        self.workers = worker_count(workers)

    def map(
        self, task: Task, units: Iterable[Any], *, answer: Callable[[Any], Any] | None = None
    ) -> Iterator[Any]:
        run, pool = task.start(), ThreadPoolExecutor(self.workers)
        pending: deque[Future[Any]] = deque()
        try:
            for unit in units:
                pending.append(pool.submit(run, unit))
                if len(pending) >= self.workers * IN_FLIGHT_PER_WORKER:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)

    def close(self) -> None:
        """No thread outlives its `map`."""
