"""What an executor runs, and what it promises."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

_WAIT_SECONDS = 0.5


class Task(Protocol):
    """Work that is pickled to each worker once."""

    def start(self) -> Callable[[Any], Any]:
        """Load what is needed, in the worker, and return the function to call on each unit."""


@dataclass(frozen=True)
class Paused:
    """Returned for a unit that needs a word from the parent before it can end.

    The parent gets `question`, in unit order. The unit's result is `resume(answer)`.
    """

    question: Any
    resume: Callable[[Any], Any]


class Outcome(NamedTuple):
    """How the unit that was submitted under `number` ended."""

    number: int
    result: Any = None
    error: Exception | None = None


class Pool(ABC):
    """Workers that have a task, for a caller that decides what to run next from what has ended.

    A worker holds one unit at a time, so no unit waits behind a slow one. A unit cannot pause.
    """

    @abstractmethod
    def has_room(self) -> bool:
        """Whether a worker is free."""

    @abstractmethod
    def submit(self, number: int, unit: Any) -> None:
        """Give `unit` to a free worker. No other running unit may have the same number."""

    @abstractmethod
    def wait(self, seconds: float) -> Outcome | None:
        """The next unit to end, or None if none does in that time.

        A worker's death is a `WorkerError` of the unit that it ran. Another worker takes its place.
        """


class Executor(ABC):
    workers: int
    # Only workers on the parent's machine may return `Paused`, or write to one file together.
    is_local: bool

    @abstractmethod
    def map(
        self, task: Task, units: Iterable[Any], *, answer: Callable[[Any], Any] | None = None
    ) -> Iterator[Any]:
        """Each unit's result, in order, with a bounded number of units in flight.

        An error, in a unit or from `units`, is raised in its turn, after all earlier results.
        """

    @abstractmethod
    def pool(self, task: Task) -> AbstractContextManager[Pool]:
        """Leaving the block stops the units that still run."""

    def map_unordered(self, task: Task, units: Iterable[Any]) -> Generator[Outcome, None, None]:
        """Each unit's outcome, numbered from 0, as soon as it ends. Closing it stops the other units."""
        numbered, running = enumerate(units), 0
        with self.pool(task) as pool:
            while True:
                while pool.has_room() and (following := next(numbered, None)):
                    pool.submit(*following)
                    running += 1
                if not running:
                    return
                if outcome := pool.wait(_WAIT_SECONDS):
                    running -= 1
                    yield outcome

    def count_workers(self) -> int:
        """`workers`, after a look at the cluster if there is one."""
        return self.workers

    def prepare(self, workers: int, module: str) -> None:  # noqa: B027
        """Start up to that many workers now, to import `module` while the parent gets its task ready."""

    @abstractmethod
    def close(self) -> None:
        """Stop all work now. A later `map` starts new workers."""

    def __enter__(self) -> "Executor":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
