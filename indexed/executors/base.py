"""What an executor runs, and what it promises."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol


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

    def prepare(self, workers: int, module: str) -> None:  # noqa: B027
        """Start up to that many workers now, to import `module` while the parent gets its task ready."""

    @abstractmethod
    def close(self) -> None:
        """Stop all work now. A later `map` starts new workers."""

    def __enter__(self) -> "Executor":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
