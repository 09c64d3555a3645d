"""Runs units in the calling thread, as a worker does that has a whole job to itself."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from indexed.executors.base import Executor, Outcome, Paused, Pool, Task


class _InlinePool(Pool):
    def __init__(self, run: Callable[[Any], Any], workers: int) -> None:
        self._run, self._workers = run, workers
        self._waiting: deque[tuple[int, Any]] = deque()

    def has_room(self) -> bool:
        return len(self._waiting) < self._workers

    def submit(self, number: int, unit: Any) -> None:
        self._waiting.append((number, unit))

    def wait(self, seconds: float) -> Outcome | None:
        number, unit = self._waiting.popleft()
        try:
            return Outcome(number, self._run(unit))
        except Exception as error:
            return Outcome(number, error=error)


class InlineExecutor(Executor):
    is_local = True
    workers = 1

    def map(
        self, task: Task, units: Iterable[Any], *, answer: Callable[[Any], Any] | None = None
    ) -> Iterator[Any]:
        for result in map(task.start(), units):
            yield result.resume(answer(result.question)) if answer and isinstance(result, Paused) else result

    @contextmanager
    def pool(self, task: Task) -> Iterator[Pool]:
        yield _InlinePool(task.start(), self.workers)

    def close(self) -> None:
        """Nothing runs between two calls."""
