"""Runs units on a Ray cluster. A unit whose node is lost runs again, so it must be safe to repeat."""

import logging
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from queue import SimpleQueue
from typing import Any

import numpy as np

from indexed.errors import MissingDependencyError, WorkerError
from indexed.executors.base import Executor, Outcome, Pool, Task
from indexed.executors.cpus import worker_count
from indexed.executors.local import IN_FLIGHT_PER_WORKER, Event, feed
from indexed.executors.process import SINGLE_THREADED
from indexed.executors.ray_connection import connect
from indexed.executors.ray_worker import run_unit

log = logging.getLogger(__name__)

# Long enough for an autoscaler to bring up a node.
NO_CPU_SECONDS = 300.0
_RETRIES = 5
_POLL_SECONDS = 0.02
_SURVEY_SECONDS = 1.0
_CANCEL_SECONDS = 10.0


class _Capacity:
    """Follows the cluster's size, as nodes come and go."""

    def __init__(self, asked: int | None) -> None:
        self._asked = asked
        self._surveyed = -_SURVEY_SECONDS
        self._starved_since: float | None = None
        self.workers = 1
        self.is_capped = False

    def survey(self, *, is_stalled: bool) -> None:
        import ray

        now = time.monotonic()
        if now - self._surveyed < _SURVEY_SECONDS:
            return
        self._surveyed = now
        cpus = int(ray.cluster_resources().get("CPU", 0))
        self.workers = max(min(cpus, self._asked or cpus), 1)
        self.is_capped = self.workers < cpus
        if cpus or not is_stalled:
            self._starved_since = None
        elif self._starved_since is None:
            self._starved_since = now
            log.info("The Ray cluster has no CPUs. Waiting up to %g s for a node.", NO_CPU_SECONDS)
        elif now - self._starved_since > NO_CPU_SECONDS:
            raise WorkerError(
                f"the Ray cluster has had no CPUs for {NO_CPU_SECONDS:g} s; "
                "add a node with `ray start --address`, and repeat the command"
            )


def _failure(error: Exception) -> WorkerError:
    return WorkerError(f"Ray could not finish a unit of work: {error}")


class _RayPool(Pool):
    def __init__(self, submit: Callable[[Any], Any], capacity: _Capacity) -> None:
        self._submit, self._capacity = submit, capacity
        self.running: dict[Any, int] = {}
        capacity.survey(is_stalled=False)

    def has_room(self) -> bool:
        return len(self.running) < self._capacity.workers

    def submit(self, number: int, unit: Any) -> None:
        self.running[self._submit(unit)] = number

    def wait(self, seconds: float) -> Outcome | None:
        import ray

        ended, _ = ray.wait(list(self.running), timeout=seconds)
        self._capacity.survey(is_stalled=not ended)
        if not ended:
            return None
        number = self.running.pop(ended[0])
        try:
            kind, value = ray.get(ended[0])
        except ray.exceptions.RayError as error:
            return Outcome(number, error=_failure(error))
        return Outcome(number, error=value) if kind == "error" else Outcome(number, value)


class RayExecutor(Executor):
    is_local = False

    def __init__(self, workers: int | None = None, *, address: str | None = None) -> None:
        if find_spec("ray") is None:
            raise MissingDependencyError.of("ray", "`executor='ray'`")
        # This machine's CPUs are no limit here. `map` corrects the number once it sees the cluster.
        self.workers = workers if workers and workers > 0 else worker_count(workers)
        self._asked, self._address = workers, address
        self._owns_connection = False
        self._submitted: deque[Any] = deque()

    def map(
        self, task: Task, units: Iterable[Any], *, answer: Callable[[Any], Any] | None = None
    ) -> Iterator[Any]:
        permits: SimpleQueue[bool] = SimpleQueue()
        planned: SimpleQueue[Event] = SimpleQueue()
        with self._submitting(task) as submit:
            threading.Thread(target=feed, args=(units, permits, planned), daemon=True).start()
            try:
                yield from self._results(submit, planned, permits)
            finally:
                permits.put(False)

    @contextmanager
    def pool(self, task: Task) -> Iterator[Pool]:
        with self._submitting(task) as submit:
            pool = _RayPool(submit, _Capacity(self._asked))
            try:
                yield pool
            finally:
                self._submitted += pool.running

    def count_workers(self) -> int:
        self._owns_connection |= connect(self._address, self._asked)
        capacity = _Capacity(self._asked)
        capacity.survey(is_stalled=False)
        self.workers = capacity.workers
        return self.workers

    def close(self) -> None:
        self._cancel()
        if self._owns_connection:
            import ray

            self._owns_connection = False
            ray.shutdown()

    @contextmanager
    def _submitting(self, task: Task) -> Iterator[Callable[[Any], Any]]:
        import cloudpickle
        import ray

        self.count_workers()
        # As an array it is mapped, not copied, for each unit.
        pickled_task = ray.put(np.frombuffer(cloudpickle.dumps(task), np.uint8))
        options = {"num_cpus": 1, "max_retries": _RETRIES, "runtime_env": {"env_vars": SINGLE_THREADED}}
        try:
            yield partial(ray.remote(**options)(run_unit).remote, uuid.uuid4().hex, pickled_task)
        except ray.exceptions.RayError as error:
            raise _failure(error) from None
        finally:
            self._cancel()

    def _results(
        self, submit: Callable[[Any], Any], planned: SimpleQueue[Event], permits: SimpleQueue[bool]
    ) -> Iterator[Any]:
        import ray

        capacity, submitted = _Capacity(self._asked), self._submitted
        running: list[Any] = []
        in_flight = 1  # The planner makes its first unit without a permit.
        has_ended, planning_error, is_stalled = False, None, False
        while submitted or not has_ended:
            capacity.survey(is_stalled=is_stalled)
            self.workers = capacity.workers
            while in_flight < self.workers * IN_FLIGHT_PER_WORKER:
                permits.put(True)
                in_flight += 1
            # Ray starts whatever it has CPUs for, so fewer workers means holding units back.
            is_full = capacity.is_capped and len(running) >= self.workers
            if not has_ended and not is_full and not (submitted and planned.empty()):
                _, kind, _, value = planned.get()
                if kind == "unit":
                    submitted.append(submit(value))
                    running += [submitted[-1]] * capacity.is_capped
                else:
                    has_ended, planning_error = True, value
                continue
            if is_full:
                running = ray.wait(running, timeout=_POLL_SECONDS, fetch_local=False)[1]
            is_stalled = (
                bool(submitted) and not (ray.wait([submitted[0]], timeout=0 if is_full else _POLL_SECONDS)[0])
            )
            if submitted and not is_stalled:
                kind, value = ray.get(submitted.popleft())
                if kind == "error":
                    raise value
                yield value
                in_flight -= 1
        if planning_error:
            raise planning_error

    def _cancel(self) -> None:
        """Wait for the units to end, since the caller may next remove the folder that they write to."""
        if self._submitted:
            import ray

            units = list(self._submitted)
            self._submitted.clear()
            for unit in units:
                ray.cancel(unit, force=True)
            ray.wait(units, num_returns=len(units), timeout=_CANCEL_SECONDS, fetch_local=False)
