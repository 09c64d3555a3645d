"""Runs units on worker processes of this machine."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from indexed.executors.base import Executor, Outcome, Pool, Task
from indexed.executors.cpus import worker_count
from indexed.executors.process import WorkerProcess

# A worker holds one unit in reserve, so that it never waits for the parent.
_QUEUED_PER_WORKER = 2
# Finished units wait for slower, earlier ones. This bounds the memory that they hold.
IN_FLIGHT_PER_WORKER = 4

Event = tuple[WorkerProcess | None, str, int, Any]


def feed(units: Iterable[Any], permits: SimpleQueue[bool], events: SimpleQueue[Event]) -> None:
    """Plan units on a thread, since that may decompress, download or wait for a pipe."""
    number = 0
    try:
        for unit in units:
            events.put((None, "unit", number, unit))
            number += 1
            if not permits.get():
                return
        events.put((None, "end", number, None))
    except Exception as error:
        events.put((None, "error", number, error))


class _LocalPool(Pool):
    def __init__(
        self,
        workers: int,
        free_process: Callable[[list[WorkerProcess]], WorkerProcess],
        processes: list[WorkerProcess],
        events: SimpleQueue[Event],
    ) -> None:
        self._workers, self._free_process = workers, free_process
        self._processes, self._events = processes, events
        self.running: dict[int, WorkerProcess] = {}

    def has_room(self) -> bool:
        return len(self.running) < self._workers

    def submit(self, number: int, unit: Any) -> None:
        self.running[number] = self._free_process(list(self.running.values()))
        self.running[number].post("unit", number, unit)

    def wait(self, seconds: float) -> Outcome | None:
        try:
            sender, kind, number, value = self._events.get(timeout=seconds)
        except Empty:
            return None
        if sender is None or sender not in self._processes:
            return None  # The last word of a worker that was removed below.
        if kind == "fatal":
            self._processes.remove(sender)
            sender.kill()
            number = next((each for each, process in self.running.items() if process is sender), number)
        if self.running.pop(number, None) is None:
            return None  # It died while idle, so nothing is lost.
        return Outcome(number, value) if kind == "result" else Outcome(number, error=value)


class LocalExecutor(Executor):
    is_local = True

    def __init__(self, workers: int | None = None) -> None:
        self.workers = worker_count(workers)
        self._processes: list[WorkerProcess] = []
        self._events: SimpleQueue[Event] = SimpleQueue()
        if _started_early:
            early = _started_early.pop()
            self._processes, self._events, early._processes = early._processes, early._events, []

    def map(
        self, task: Task, units: Iterable[Any], *, answer: Callable[[Any], Any] | None = None
    ) -> Iterator[Any]:
        pickled_task = self._post_task(task)
        permits: SimpleQueue[bool] = SimpleQueue()
        for _ in range(self.workers * IN_FLIGHT_PER_WORKER - 1):
            permits.put(True)
        threading.Thread(target=feed, args=(units, permits, self._events), daemon=True).start()
        try:
            for result in self._results(pickled_task, answer):
                yield result
                permits.put(True)
        except BaseException:
            self.close()
            raise
        finally:
            permits.put(False)

    @contextmanager
    def pool(self, task: Task) -> Iterator[Pool]:
        pickled_task = self._post_task(task)
        free_process = partial(self._least_busy, pickled_task=pickled_task)
        pool = _LocalPool(self.workers, free_process, self._processes, self._events)
        try:
            yield pool
        except BaseException:
            self.close()
            raise
        if pool.running:
            self.close()

    def prepare(self, workers: int, module: str) -> None:
        while len(self._processes) < min(workers, self.workers):
            self._start_process().post("import", -1, module)

    def close(self) -> None:
        # A worker takes a while to give back its memory, so all do that at once.
        for process in self._processes:
            process.begin_to_kill()
        while self._processes:
            self._processes.pop().kill()
        self._events = SimpleQueue()

    def _post_task(self, task: Task) -> bytes:
        import cloudpickle  # Unlike pickle, it carries functions defined in the user's script.

        pickled_task: bytes = cloudpickle.dumps(task)
        for process in self._processes:
            process.post("task", -1, pickled_task)
        return pickled_task

    def _results(self, pickled_task: bytes, answer: Callable[[Any], Any] | None) -> Iterator[Any]:
        waiting: list[tuple[int, Any]] = []
        running: dict[int, WorkerProcess] = {}
        questions: dict[int, tuple[WorkerProcess, Any]] = {}
        outcomes: dict[int, tuple[str, Any]] = {}
        next_question = next_outcome = 0
        while True:
            sender, kind, number, value = self._events.get()
            if sender is not None and sender not in self._processes:
                continue  # An earlier pool has replaced that worker.
            if kind == "fatal":
                raise value
            running.pop(number, None)
            if kind == "unit":
                waiting.append((number, value))
            elif kind == "question" and sender:
                questions[number] = (sender, value)
            else:
                outcomes[number] = (kind, value)

            while answer and next_question in questions:
                asker, question = questions.pop(next_question)
                asker.post("answer", next_question, answer(question))
                next_question += 1
            while waiting and (process := self._free_process(list(running.values()), pickled_task)):
                number, unit = waiting.pop(0)
                running[number] = process
                process.post("unit", number, unit)
            while next_outcome in outcomes:
                kind, value = outcomes.pop(next_outcome)
                if kind == "end":
                    return
                if kind == "error":
                    raise value
                yield value
                next_outcome += 1

    def _free_process(self, busy: list[WorkerProcess], pickled_task: bytes) -> WorkerProcess | None:
        best = self._least_busy(busy, pickled_task)
        return best if busy.count(best) < _QUEUED_PER_WORKER else None

    def _least_busy(self, busy: list[WorkerProcess], pickled_task: bytes) -> WorkerProcess:
        """A worker is started only when needed, so small jobs stay cheap."""
        best = min(self._processes, key=busy.count, default=None)
        if best is None or (best in busy and len(self._processes) < self.workers):
            best = self._start_process()
            best.post("task", -1, pickled_task)
        return best

    def _start_process(self) -> WorkerProcess:
        events = self._events
        self._processes.append(WorkerProcess(lambda *event: events.put(event)))
        return self._processes[-1]


_started_early: list[LocalExecutor] = []


@contextmanager
def early_worker(module: str) -> Iterator[None]:
    """Start a worker for the next `LocalExecutor`, so that it imports `module` while the parent loads."""
    executor = LocalExecutor(1)
    with executor:
        executor.prepare(1, module)
        started = executor._processes[0]
        _started_early.append(executor)
        try:
            yield
        finally:
            _started_early.clear()
            started.kill()  # Its new owner may have failed before it could close.
