"""Runs units on threads, for work that releases the GIL. Unlike processes, they start at once."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from queue import Empty, SimpleQueue
from typing import Any

from indexed.executors.base import Executor, Outcome, Pool, Task
from indexed.executors.cpus import worker_count
from indexed.executors.local import IN_FLIGHT_PER_WORKER


class _ThreadPool(Pool):
    def __init__(self, run: Callable[[Any], Any], threads: ThreadPoolExecutor, workers: int) -> None:
        self._run, self._threads, self._free = run, threads, workers
        self._ended: SimpleQueue[tuple[int, Future[Any]]] = SimpleQueue()

    def has_room(self) -> bool:
        return self._free > 0

    def submit(self, number: int, unit: Any) -> None:
        self._free -= 1
        future = self._threads.submit(self._run, unit)
        future.add_done_callback(lambda _: self._ended.put((number, future)))

    def wait(self, seconds: float) -> Outcome | None:
        try:
            number, future = self._ended.get(timeout=seconds)
        except Empty:
            return None
        self._free += 1
        if isinstance(error := future.exception(), Exception):
            return Outcome(number, error=error)
        return Outcome(number, future.result())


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

    @contextmanager
    def pool(self, task: Task) -> Iterator[Pool]:
        """A thread cannot be stopped, so leaving the block waits for it."""
        with ThreadPoolExecutor(self.workers) as threads:
            yield _ThreadPool(task.start(), threads, self.workers)

    def close(self) -> None:
        """No thread outlives its `map`."""
